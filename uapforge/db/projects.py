"""Projects and their tokens."""

import hashlib
import secrets
from collections.abc import Collection

import sqlalchemy as sa
from sqlalchemy import Connection

from uapforge.db.tables import projects, tokens
from uapforge.errors import ConflictError, NotFoundError
from uapforge.schemas.bodies import Caller, NewToken, Role

DEFAULT_PROJECT = "default"
"""The first migration makes it, and `UAPFORGE_TOKEN` is its admin."""
_BY_HASH = tokens.select().where(tokens.c.sha256 == sa.bindparam("sha256"))  # built once, for every request


def lock(connection: Connection, project: str) -> None:
    """Orders a project's submissions, uploads and deletions, which check one another's rows."""
    connection.execute(sa.select(projects.c.name).where(projects.c.name == project).with_for_update())


def hashed(token: str) -> str:
    """Tokens are 256 random bits, so a fast hash loses nothing."""
    return hashlib.sha256(token.encode()).hexdigest()


def create_token(connection: Connection, project: str, name: str, role: Role) -> NewToken:
    """And the project, if it is new."""
    if not connection.scalar(sa.select(projects.c.name).where(projects.c.name == project).with_for_update()):
        connection.execute(projects.insert().values(name=project, served_at=0))
    if any(existing.name == name for existing in list_tokens(connection, project)):
        raise ConflictError(f"the project already has a token named {name!r}; revoke it, or choose another name")
    token = "uap_" + secrets.token_urlsafe(32)
    connection.execute(tokens.insert().values(project=project, name=name, role=role, sha256=hashed(token)))
    return NewToken(project=project, name=name, role=role, token=token)


def revoke_token(connection: Connection, project: str, name: str) -> None:
    if not connection.execute(tokens.delete().where(tokens.c.project == project, tokens.c.name == name)).rowcount:
        raise NotFoundError(f"the project has no token named {name!r}")


def list_tokens(connection: Connection, project: str) -> list[Caller]:
    rows = connection.execute(tokens.select().where(tokens.c.project == project).order_by(tokens.c.name))
    return [Caller(**row._mapping) for row in rows]


def caller_of(connection: Connection, token: str) -> Caller | None:
    row = connection.execute(_BY_HASH, {"sha256": hashed(token)}).first()
    return Caller(**row._mapping) if row else None


def revoked(connection: Connection, hashes: Collection[str]) -> set[str]:
    """Those of these tokens' hashes that are no longer valid."""
    return set(hashes) - set(connection.scalars(sa.select(tokens.c.sha256).where(tokens.c.sha256.in_(hashes))))
