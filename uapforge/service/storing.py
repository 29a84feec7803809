"""Puts a new blob into the file store, in step with its row."""

import contextlib
from pathlib import Path
from typing import Any

from uapforge.datasets.choices import Choices
from uapforge.db import assets
from uapforge.db.database import Database
from uapforge.errors import OutageError
from uapforge.files.stored import StoredFile
from uapforge.schemas.fields import AssetKind
from uapforge.service.file_store import FileStore
from uapforge.settings import Settings


def store_new(
    settings: Settings,
    database: Database,
    project: str,
    kind: AssetKind,
    source: Path,
    summary: dict[str, Any],
    upload: tuple[str, Choices] | None = None,
) -> str:
    """Gives its key, which has no name yet. `upload` is the hash of what `source` was read from, and how."""
    file = StoredFile.of(source)
    sha256, choices = upload or (str(file.sha256), Choices())
    with database.writing() as connection:
        assets.reserve(connection, project, kind, sha256, choices, file, summary, settings.max_project_bytes)
    try:
        FileStore(settings).put(file, source)
    except Exception:
        with contextlib.suppress(OutageError), database.writing() as connection:
            assets.abandon(connection, file.key)
        raise
    return file.key
