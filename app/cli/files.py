"""The files that commands write. They show where people fish, so only their owner may read them."""

from pathlib import Path

from app.errors import ConfigurationError


def require_writable(path: Path) -> None:
    """Call before the work, so that an invalid `path` fails early."""
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigurationError(f"{path} cannot be written. Name a file in an existing directory.")


def write_private_file(path: Path, content: bytes) -> None:
    path.touch(mode=0o600)
    if path.is_file():
        path.chmod(0o600)
    path.write_bytes(content)
