"""Copies an embedded home while its server runs."""

import shutil
from pathlib import Path

from uapforge.db.database import Database
from uapforge.errors import InputError
from uapforge.settings import Settings


def back_up(settings: Settings, folder: Path) -> None:
    """`folder` is then a home of its own, without the broker and the cache, which are rebuilt."""
    if settings.database_url or settings.storage_url:
        raise InputError("this copies an embedded home; back up Postgres with pg_dump, and then copy the file store")
    if not (settings.home / "uapforge.db").exists():
        raise InputError(f"{settings.home} holds no database; set UAPFORGE_HOME")
    folder.mkdir(parents=True, mode=0o700)
    with Database(settings).reading() as connection:
        connection.exec_driver_sql("VACUUM INTO ?", (str(folder / "uapforge.db"),))
    # After the database, so that every file it names is there. A stored file never changes.
    if (store := settings.home / "store").exists():
        shutil.copytree(store, folder / "store")
    if (token := settings.home / "token").exists():
        shutil.copy(token, folder)
