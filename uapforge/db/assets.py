"""Named models, datasets and perturbations, and the stored blobs behind the names.

A blob's row is written before its file and removed after it, so no crash leaves a file that nothing knows of.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, Row

from uapforge.datasets.choices import Choices
from uapforge.db import projects
from uapforge.db.database import Now, upsert
from uapforge.db.tables import blobs, earlier_names, gate_pins, names, pins
from uapforge.errors import ConflictError, LimitError, NotFoundError, sample_of
from uapforge.files.stored import StoredFile
from uapforge.schemas.bodies import Asset
from uapforge.schemas.fields import AssetKind

_ABANDONED_AFTER_SECONDS = 6 * 3600
_named = sa.select(names, blobs.c.sha256, blobs.c.size, blobs.c.summary).join(blobs)
_earlier = sa.select(earlier_names, blobs.c.sha256, blobs.c.size, blobs.c.summary).join(blobs)
_READER_VERSION = 2
"""Raise it when the same upload would be read or checked otherwise, so that sending it again has that effect."""


def _reading(choices: Choices) -> str:
    return choices.after(str(_READER_VERSION))


def _is(table: sa.Table, project: str, kind: AssetKind, name: str) -> sa.ColumnElement[bool]:
    return sa.and_(table.c.project == project, table.c.kind == kind, table.c.name == name)


def find(connection: Connection, project: str, kind: AssetKind, name: str) -> Row[Any] | None:
    return connection.execute(_named.where(_is(names, project, kind, name))).first()


def _current(connection: Connection, project: str, kind: AssetKind, name: str) -> Row[Any]:
    if not (row := find(connection, project, kind, name)):
        raise NotFoundError(f"there is no {kind} named {name!r}")
    return row


def _versions(connection: Connection, project: str, kind: AssetKind, name: str) -> list[Row[Any]]:
    """Newest first."""
    earlier = _earlier.where(_is(earlier_names, project, kind, name)).order_by(earlier_names.c.version.desc())
    return [_current(connection, project, kind, name), *connection.execute(earlier)]


def _version(connection: Connection, project: str, kind: AssetKind, name: str, version: int) -> Row[Any]:
    if not (found := [row for row in _versions(connection, project, kind, name) if row.version == version]):
        raise NotFoundError(f"the {kind} {name!r} has no version {version}")
    return found[0]


def get(connection: Connection, project: str, kind: AssetKind, name: str) -> Asset:
    return Asset(**_current(connection, project, kind, name)._mapping)


def made_by_job(connection: Connection, project: str, name: str) -> StoredFile:
    """A hardening job's model. An upload is never handed out again."""
    if "job" not in (row := _current(connection, project, "model", name)).summary:
        raise ConflictError(f"the model {name!r} was uploaded; only one that a job made can be downloaded")
    return stored_file(connection, row.key)


def versions(connection: Connection, project: str, kind: AssetKind, name: str) -> list[Asset]:
    return [Asset(**row._mapping) for row in _versions(connection, project, kind, name)]


def list_all(connection: Connection, project: str, kind: AssetKind) -> list[Asset]:
    rows = connection.execute(_named.where(names.c.project == project, names.c.kind == kind).order_by(names.c.name))
    return [Asset(**row._mapping) for row in rows]


def all_versions(connection: Connection, project: str, kind: AssetKind) -> list[Asset]:
    """Of every name, oldest first."""
    queries = (query.where(blobs.c.project == project, blobs.c.kind == kind) for query in (_earlier, _named))
    found = [Asset(**row._mapping) for query in queries for row in connection.execute(query)]
    return sorted(found, key=lambda asset: asset.version)


def is_stored(connection: Connection, key: str) -> bool:
    return bool(connection.scalar(sa.select(blobs.c.ready).where(blobs.c.key == key)))


def check_room(connection: Connection, project: str, size: int, quota: int) -> None:
    used = connection.scalar(sa.select(sa.func.sum(blobs.c.size)).where(blobs.c.project == project)) or 0
    if used + size > quota:
        raise LimitError(
            f"the project may store {quota:,} bytes, and this would pass that; delete uploads or earlier versions"
        )


def stored_file(connection: Connection, key: str) -> StoredFile:
    row = connection.execute(sa.select(blobs.c.size, blobs.c.stored_sha256).where(blobs.c.key == key)).one()
    return StoredFile(key, row.size, row.stored_sha256)


def with_content(
    connection: Connection, project: str, kind: AssetKind, sha256: str, choices: Choices | None
) -> StoredFile | None:
    """What the project has of that upload, as today's reader reads it with `choices`.

    With None, as it was read without any choice, by whichever reader.
    """
    same = sa.and_(blobs.c.project == project, blobs.c.kind == kind, blobs.c.sha256 == sha256, blobs.c.ready)
    read_so = blobs.c.reading == _reading(choices) if choices else ~blobs.c.reading.contains("#")
    columns, order = blobs.c["key", "size", "stored_sha256"], (blobs.c.reading.desc(), blobs.c.created_at)
    row = connection.execute(sa.select(*columns).where(same, read_so).order_by(*order)).first()
    return StoredFile(*row) if row else None


def name_existing(connection: Connection, project: str, kind: AssetKind, name: str, file: StoredFile) -> Asset | None:
    """None if it has been deleted meanwhile. Records its size and hash, as it may have been stored anew."""
    projects.lock(connection, project)
    update = blobs.update().where(blobs.c.key == file.key, blobs.c.ready)
    kept = connection.execute(update.values(size=file.size, stored_sha256=file.sha256)).rowcount
    return _point(connection, project, kind, name, file.key) if kept else None


def restore(connection: Connection, project: str, kind: AssetKind, name: str, version: int) -> Asset:
    projects.lock(connection, project)
    return _point(connection, project, kind, name, _version(connection, project, kind, name, version).key)


def _point(connection: Connection, project: str, kind: AssetKind, name: str, key: str) -> Asset:
    """What the name meant until now stays, as an earlier version."""
    before = find(connection, project, kind, name)
    if before and before.key == key:
        return Asset(**before._mapping)
    if before:
        connection.execute(earlier_names.insert().values({c.name: getattr(before, c.name) for c in earlier_names.c}))
    version = before.version + 1 if before else 1
    upsert(connection, names, project=project, kind=kind, name=name, key=key, version=version, created_at=Now())
    return get(connection, project, kind, name)


def reserve(
    connection: Connection,
    project: str,
    kind: AssetKind,
    sha256: str,
    choices: Choices,
    file: StoredFile,
    summary: dict[str, Any],
    quota: int,
) -> None:
    """Before a new blob's file is stored."""
    projects.lock(connection, project)
    check_room(connection, project, file.size, quota)
    row = {"project": project, "kind": kind, "sha256": sha256, "reading": _reading(choices), "summary": summary}
    stored = {"key": file.key, "size": file.size, "stored_sha256": file.sha256}
    connection.execute(blobs.insert().values(ready=False, created_at=Now(), **row, **stored))


def name_reserved(connection: Connection, project: str, kind: AssetKind, name: str, key: str) -> Asset:
    """Once its file is stored."""
    projects.lock(connection, project)
    connection.execute(blobs.update().where(blobs.c.key == key).values(ready=True))
    return _point(connection, project, kind, name, key)


def abandon(connection: Connection, key: str) -> None:
    """It leaves the quota at once, though its row stays for as long as the file store is down."""
    connection.execute(blobs.update().where(blobs.c.key == key).values(ready=False, created_at=0, size=0))


def delete(connection: Connection, project: str, kind: AssetKind, name: str) -> None:
    """With all its versions. A job that has pinned an earlier one keeps its bytes until it ends."""
    projects.lock(connection, project)
    refuse_if_pinned(connection, _current(connection, project, kind, name).key, f"the {kind} {name!r}")
    for table in (names, earlier_names):
        connection.execute(table.delete().where(_is(table, project, kind, name)))


def delete_version(connection: Connection, project: str, kind: AssetKind, name: str, version: int) -> None:
    projects.lock(connection, project)
    _version(connection, project, kind, name, version)
    which = sa.and_(_is(earlier_names, project, kind, name), earlier_names.c.version == version)
    if not connection.execute(earlier_names.delete().where(which)).rowcount:
        raise ConflictError(f"version {version} is what {name!r} means now; restore another first, or delete the name")


def is_pinned(key: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    """Whether an unfinished job or gate needs the blob or job in that column."""
    return sa.or_(*(sa.exists().where(table.c.needs == key).correlate_except(table) for table in (pins, gate_pins)))


def refuse_if_pinned(connection: Connection, key: str, what: str) -> None:
    for kind, table in (("gate", gate_pins), ("job", pins)):
        if needing := connection.scalars(sa.select(table.c[f"{kind}_id"]).where(table.c.needs == key)).all():
            raise ConflictError(
                f"{what} is needed by the unfinished {kind} {sample_of(needing, 3)}; wait, or cancel first"
            )


def condemn_unused(connection: Connection) -> list[str]:
    """The keys whose files can go: those with no name and no job, and those that never became ready."""
    unused = sa.and_(
        blobs.c.ready,
        blobs.c.key.not_in(sa.select(names.c.key)),
        blobs.c.key.not_in(sa.select(earlier_names.c.key)),
        ~is_pinned(blobs.c.key),
    )
    for project in connection.scalars(sa.select(blobs.c.project).where(unused).distinct().order_by("project")).all():
        projects.lock(connection, project)
        connection.execute(blobs.update().where(blobs.c.project == project, unused).values(ready=False, created_at=0))
    stale = blobs.c.created_at < Now() - _ABANDONED_AFTER_SECONDS
    return list(connection.scalars(sa.select(blobs.c.key).where(~blobs.c.ready, stale)))


def forget(connection: Connection, key: str) -> None:
    connection.execute(blobs.delete().where(blobs.c.key == key))
