"""The backup command."""

from pathlib import Path
from typing import Annotated

import anyio
import typer

from app.cli.files import require_writable
from app.cli.options import create_typer
from app.cli.output import print_text
from app.settings import load_settings
from app.storage.backup import create_backup
from app.storage.factory import open_store
from app.transport.deadline import Clock

cli = create_typer()


@cli.command()
def run_backup_command(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="The backup file to write.")],
) -> None:
    """Write the whole store to one file. The service can keep running.

    The store is the one that STATE_DIR or REDIS_URL selects. The file holds tokens and positions,
    so only its owner can read it.
    """
    require_writable(path)
    anyio.run(_back_up_store, path)


async def _back_up_store(path: Path) -> None:
    store = open_store(load_settings())
    try:
        backup = await create_backup(store, path, Clock().now())
    finally:
        await store.close()
    print_text(f"Backed up {store.description} to {path}")
    print_text(f"Values: {len(backup.values):,}. Journal entries: {backup.entry_count:,}.")
