"""The first eight characters of an id, which pages and lists show, serve for the whole."""

import re
from typing import Literal

import sqlalchemy as sa
from sqlalchemy import Connection

from uapforge.db.tables import metadata
from uapforge.errors import ConflictError

Kind = Literal["job", "sweep", "gate"]


def is_short(given: str) -> bool:
    return re.fullmatch("[0-9a-fA-F]{8}", given) is not None


def in_full(connection: Connection, project: str, kind: Kind, given: str) -> str:
    """What is not the start of one of the project's ids comes back as it is."""
    if not is_short(given):
        return given
    own = metadata.tables[f"{kind}s"].c
    first, last = (f"{given.lower()}-{'-'.join(digit * length for length in (4, 4, 4, 12))}" for digit in "0f")
    found = connection.scalars(sa.select(own.id).where(own.id.between(first, last), own.project == project)).all()
    if len(found) > 1:
        raise ConflictError(f"several {kind}s start with {given}; give one of {', '.join(found)}")
    return str(found[0]) if found else given
