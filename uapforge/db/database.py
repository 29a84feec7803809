"""Connections, the clock and the migrations, with all that differs between SQLite and Postgres."""

import contextlib
import fcntl
import functools
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic_core
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles

from uapforge import outages
from uapforge.errors import InputError, OutageError
from uapforge.settings import Settings

_OLDEST_SQLITE = (3, 35)
"""The first with `UPDATE … RETURNING`."""
_POSTGRES_OPTIONS = {"connect_timeout": "3", "keepalives_idle": "10", "tcp_user_timeout": "30000"}
"""So that a host that has gone silent is an error, and not a wait without end."""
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
    try:
        url = sa.make_url(settings.database_url or "sqlite://")
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("unknown")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg", query=_POSTGRES_OPTIONS | dict(url.query))
    if url.get_backend_name() != "sqlite":
        raise InputError("UAPFORGE_DATABASE_URL must be like postgresql://user:password@host/name or sqlite:///file")
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise InputError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and uapforge needs 3.35 or later; "
            "use a newer build of Python, or Postgres through UAPFORGE_DATABASE_URL"
        )
    return url if settings.database_url else url.set(database=str(settings.made_home() / "uapforge.db"))


class Database:
    """Its methods raise `OutageError` while it is down, full or busy.

    Nothing outlasts a transaction, neither a setting nor a prepared statement, so PgBouncer may pool by transaction.
    """

    def __init__(self, settings: Settings) -> None:
        url = database_url(settings)
        self.is_sqlite = url.get_backend_name() == "sqlite"
        # A frozen worker must not keep its row locks for longer than it would keep its lease.
        idle = f"SET LOCAL idle_in_transaction_session_timeout = {int(max(5, settings.lease_seconds) * 1000)}"
        # SQLite takes the write lock first, as upgrading a read lock cannot wait.
        self._begin = "BEGIN IMMEDIATE" if self.is_sqlite else idle
        arguments = {"timeout": 30} if self.is_sqlite else {"prepare_threshold": None}
        options: dict[str, Any] = {"connect_args": arguments, "pool_size": 8, "max_overflow": 24}
        options["json_deserializer"] = pydantic_core.from_json
        self.engine = sa.create_engine(url, pool_pre_ping=not self.is_sqlite, **options)
        # Polling is most of the load, so a read is one round trip: no ping, BEGIN or ROLLBACK.
        self._reader = sa.create_engine(url, isolation_level="AUTOCOMMIT", skip_autocommit_rollback=True, **options)
        self._one_writer = threading.Lock() if self.is_sqlite else contextlib.nullcontext()
        if self.is_sqlite:
            sa.event.listen(self.engine, "connect", _configure_sqlite)
            sa.event.listen(self._reader, "connect", _lower_any_letter)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Connection]:
        with outages.of("the database"), self._reader.connect() as connection:
            yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction."""
        with outages.of("the database"), self._one_writer, self.engine.begin() as connection:
            connection.exec_driver_sql(self._begin)
            yield connection

    def open(self, patience: float = 0) -> None:
        """Waits so many seconds for it, and migrates it. Safe when many processes start at once."""
        try:
            outages.patiently(self._migrate, patience)
        except OutageError as error:
            raise OutageError(outages.with_cause(error)) from None
        except sa.exc.DBAPIError as error:
            raise InputError(f"the database cannot be used: {str(error.orig).strip().splitlines()[0]}") from None
        except CommandError as error:
            raise InputError(f"the database is from a later release ({error}); upgrade uapforge") from None

    def _migrate(self) -> None:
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


@functools.cache
def database_at(home: Path, url: str | None) -> Database:
    """For a child of the API, which is handed one call after another."""
    return Database(Settings(home=home, database_url=url))


def _lower_any_letter(connection: Any, _: object) -> None:
    connection.create_function("lower", 1, str.lower, deterministic=True)  # SQLite's own knows only ASCII


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # `writing` begins transactions itself
    connection.execute("PRAGMA foreign_keys=ON")


def upsert(connection: Connection, table: sa.Table, **values: Any) -> None:
    keys = table.primary_key.columns
    insert = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table).values(values)
    changes = {name: insert.excluded[name] for name in values if name not in keys}
    connection.execute(insert.on_conflict_do_update(index_elements=list(keys), set_=changes))
