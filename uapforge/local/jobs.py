"""Runs jobs in this process, on paths, hub names, or names registered with the server of this home."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from uapforge import outages
from uapforge.core.callbacks import Callbacks
from uapforge.core.hardening.job import run_hardening
from uapforge.core.inputs import Inputs, load_model
from uapforge.core.job import run_job
from uapforge.core.models.classifier import Classifier
from uapforge.core.runtime.devices import choose_device
from uapforge.errors import InputError
from uapforge.files.cache import Cache
from uapforge.schemas.fields import AssetKind, is_hub_name
from uapforge.schemas.hardening import HardeningOutcome
from uapforge.schemas.results import Outcome
from uapforge.schemas.spec import JobSpec
from uapforge.settings import Settings

_PATIENCE_SECONDS = 120
"""For a hub or a file store. Shorter than a worker's, as someone may be waiting at a prompt."""


def run_local(spec: JobSpec, inputs: Inputs | None = None, callbacks: Callbacks | None = None) -> Outcome:
    """`inputs` holds whatever the caller has in memory already."""
    return run_job(spec, *_surroundings(spec, inputs), callbacks or Callbacks())


def harden_local(spec: JobSpec, inputs: Inputs | None = None, callbacks: Callbacks | None = None) -> HardeningOutcome:
    return run_hardening(spec, *_surroundings(spec, inputs), callbacks or Callbacks())


def _surroundings(spec: JobSpec, inputs: Inputs | None) -> tuple[Callable[[], Inputs], Cache, torch.device]:
    settings, given = Settings(), inputs or Inputs()
    cache, device = settings.cache(), choose_device(settings.device.partition(",")[0])
    load = partial(given.load_missing, list(spec.references()), locate, cache)
    return partial(outages.patiently, load, min(settings.outage_seconds, _PATIENCE_SECONDS), pause=5), cache, device


def load_local_model(name: str) -> Classifier:
    return load_model(name, locate("model", name), Settings().cache())


def locate(kind: AssetKind, name: str) -> Path | None:
    path, settings = Path(name), Settings()
    if path.exists():
        return path
    if kind == "model" and is_hub_name(name) and not path.parent.is_dir():
        return None
    has_database = settings.database_url or (settings.home / "uapforge.db").exists()
    if has_database and (registered := _registered(settings, kind, name)):
        return registered
    raise InputError(
        f"the {kind} {name!r} is neither a file or folder nor a name registered on this machine; "
        "for a name on a server, give --url"
    )


def _registered(settings: Settings, kind: AssetKind, name: str) -> Path | None:
    # Here, as most in-process jobs need not wait for SQLAlchemy's import.
    from uapforge.db import artifacts, assets, ids
    from uapforge.db.database import Database
    from uapforge.db.projects import DEFAULT_PROJECT
    from uapforge.service.file_store import FileStore

    (database := Database(settings)).open()  # no server may have run since an upgrade
    with database.reading() as connection:
        row = assets.find(connection, DEFAULT_PROJECT, kind, name)
        file = row and assets.stored_file(connection, row.key)
        data = None
        if kind == "perturbation" and not row:
            data = artifacts.perturbation(connection, ids.in_full(connection, DEFAULT_PROJECT, "job", name))
    if data:
        return settings.cache().files(
            data, lambda new: (new / "delta").write_bytes(data), lambda kept: (kept / "delta").resolve(strict=True)
        )
    return FileStore(settings).local_path(file, f"the {kind} {name!r}") if file else None
