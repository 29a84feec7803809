"""Stores the model that a hardening job made, as an upload of its folder would be stored."""

import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from uapforge import outages
from uapforge.db.database import Database
from uapforge.db.queue import Claim
from uapforge.files import archives
from uapforge.schemas.hardening import HardeningOutcome
from uapforge.service.storing import store_new
from uapforge.settings import Settings


def name_of(claim: Claim, hardened: bool) -> str:
    parent = "-".join(re.findall(r"[A-Za-z0-9][A-Za-z0-9._]*", claim.spec["model"].rpartition("/")[2]))[:80]
    return f"{parent or 'model'}-{'hardened' if hardened else 'rejected'}-{claim.job_id[:8]}"


def store(
    settings: Settings, database: Database, claim: Claim, outcome: HardeningOutcome, give_up: Callable[[], bool]
) -> str:
    """Gives its key, which has no name yet. Waits out an outage here, so that no work has to be done again."""
    summary = outcome.summary | {"parent": claim.spec["model"], "job": claim.job_id}
    with tempfile.TemporaryDirectory() as scratch:
        outcome.save(folder := Path(scratch, "model"))
        archives.zip_folder(folder, file := Path(scratch, "model.zip"))
        attempt = partial(store_new, settings, database, claim.project, "model", file, summary)
        return outages.patiently(attempt, settings.outage_seconds, give_up)
