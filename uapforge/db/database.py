"""Connections, the clock and the migrations, with all that differs between SQLite and Postgres."""

import contextlib
import fcntl
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pydantic_core
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from sqlalchemy import Connection
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles

from uapforge.settings import Settings

log = logging.getLogger(__name__)
UNAVAILABLE = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError, sa.exc.TimeoutError)
"""The database is down, full or busy, and the same call may work later."""
_MIGRATION_LOCK = 0x756170


class Now(sa.FunctionElement[float]):
    """Seconds since the epoch on the database's clock, so that workers' clocks need not agree."""

    type = sa.Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _postgres_now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


def database_url(settings: Settings) -> sa.URL:
    if not settings.database_url:
        return sa.URL.create("sqlite", database=str(settings.made_home() / "uapforge.db"))
    url = sa.make_url(settings.database_url)
    return url.set(drivername="postgresql+psycopg") if url.drivername in ("postgres", "postgresql") else url


class Database:
    def __init__(self, settings: Settings) -> None:
        url = database_url(settings)
        self.is_sqlite = url.get_backend_name() == "sqlite"
        # A frozen worker must not keep its row locks for longer than it would keep its lease.
        idle = f"-c idle_in_transaction_session_timeout={int(max(5, settings.lease_seconds) * 1000)}"
        arguments = {"timeout": 30} if self.is_sqlite else {"connect_timeout": 3, "options": idle}
        options = {"connect_args": arguments, "pool_size": 8, "json_deserializer": pydantic_core.from_json}
        self.engine = sa.create_engine(url, pool_pre_ping=not self.is_sqlite, **options)
        # Polling is most of the load, so a read is one round trip: no ping, BEGIN or ROLLBACK.
        self._reader = sa.create_engine(url, isolation_level="AUTOCOMMIT", skip_autocommit_rollback=True, **options)
        self._one_writer = threading.Lock() if self.is_sqlite else contextlib.nullcontext()
        if self.is_sqlite:
            sa.event.listen(self.engine, "connect", _configure_sqlite)

    def disconnect(self) -> None:
        self.engine.dispose()
        self._reader.dispose()

    @contextlib.contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._reader.connect() as connection:
            yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction. On SQLite it takes the write lock first, as upgrading a read lock cannot wait."""
        with self._one_writer, self.engine.begin() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def migrate(self) -> None:
        """Safe when many processes start at once."""
        if self.is_sqlite:
            # Switching to WAL fails at once if the file is busy, whatever the timeout.
            with Path(f"{self.engine.url.database}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                with self.reading() as connection:
                    connection.exec_driver_sql("PRAGMA auto_vacuum=FULL")  # deleting a job gives its bytes back
                    connection.exec_driver_sql("PRAGMA journal_mode=WAL")
        with self.writing() as connection:
            if not self.is_sqlite:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", "uapforge:migrations")
            command.upgrade(config, "head")


def patiently[T](action: Callable[[], T], give_up: Callable[[], bool] = lambda: False) -> T | None:
    """Waits out a database that is down, full or not yet started."""
    for tries in itertools.count():
        try:
            return action()
        except UNAVAILABLE as error:
            if tries % 20 == 0:
                log.warning("waiting for the database: %s", getattr(error, "orig", error))
            if give_up():
                break
            time.sleep(0.5)
    return None


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # `writing` begins transactions itself
    connection.execute("PRAGMA foreign_keys=ON")


def upsert(connection: Connection, table: sa.Table, **values: Any) -> None:
    keys = table.primary_key.columns
    insert = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table).values(values)
    changes = {name: insert.excluded[name] for name in values if name not in keys}
    connection.execute(insert.on_conflict_do_update(index_elements=list(keys), set_=changes))
