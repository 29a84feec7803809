"""Stores the model that a hardening job made, as an upload of its folder would be stored."""

import re
import tempfile
from pathlib import Path

from uapforge.datasets.choices import Choices
from uapforge.db import assets
from uapforge.db.database import Database
from uapforge.db.queue import Claim
from uapforge.files import archives
from uapforge.schemas.hardening import HardeningOutcome
from uapforge.service.file_store import FileStore
from uapforge.settings import Settings


def name_of(claim: Claim, hardened: bool) -> str:
    parent = "-".join(re.findall(r"[A-Za-z0-9][A-Za-z0-9._]*", claim.spec["model"].rpartition("/")[2]))[:80]
    return f"{parent or 'model'}-{'hardened' if hardened else 'rejected'}-{claim.job_id[:8]}"


def store(settings: Settings, database: Database, claim: Claim, outcome: HardeningOutcome) -> str:
    """Gives its key, which has no name yet."""
    summary = outcome.summary | {"parent": claim.spec["model"], "job": claim.job_id}
    with tempfile.TemporaryDirectory() as scratch:
        outcome.save(folder := Path(scratch, "model"))
        archives.zip_folder(folder, file := Path(scratch, "model.zip"))
        sha256, size, quota = archives.sha256_of(file), file.stat().st_size, settings.max_project_bytes
        with database.writing() as connection:
            key = assets.reserve(connection, claim.project, "model", sha256, Choices(), size, summary, quota)
        FileStore(settings).put(key, file)
    return key
