"""The restore command."""

from pathlib import Path
from typing import Annotated

import anyio
import typer

from app.cli.options import YesOption, create_typer
from app.cli.output import format_display_time, print_text, require_confirmation
from app.domain.times import format_iso
from app.settings import load_settings
from app.storage.backup import Backup, restore_backup, verify_backup
from app.storage.base import Store
from app.storage.factory import open_store
from app.transport.deadline import Clock

cli = create_typer()


@cli.command()
def run_restore_command(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A file that `backup` wrote.")],
    skip_confirmation: YesOption = False,
) -> None:
    """Restore the store from a backup. The service can keep running.

    The store is the one that STATE_DIR or REDIS_URL selects, whichever the backup came from.
    """
    store = open_store(load_settings())
    backup = verify_backup(path)
    created_at = format_display_time(format_iso(backup.created_at))
    print_text(f"{path} is a backup from {created_at}. Journal entries: {backup.entry_count:,}.")
    if not skip_confirmation:
        print_text(
            f"It replaces the overrides, blocked changes and run records in {store.description}. "
            "Journal entries and EdgeTech tokens that are there now are kept."
        )
        require_confirmation("Restore it?")
    added_count = anyio.run(_restore_store, store, backup)
    print_text(f"Restored {store.description}. Journal entries added: {added_count:,}.")
    print_text(f"The journal records a gap from {created_at} until now.")


async def _restore_store(store: Store, backup: Backup) -> int:
    try:
        return await restore_backup(store, backup, Clock().now())
    finally:
        await store.close()
