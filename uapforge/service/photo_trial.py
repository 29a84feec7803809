"""A job's δ on one photo. It runs in a child of the API, which keeps the model in memory for the next photo."""

import functools
import tempfile
from pathlib import Path

import torch

from uapforge import machine
from uapforge.core.cost import CostCounter
from uapforge.core.evaluation.scorer import Scorer
from uapforge.core.inputs import Inputs, load_model
from uapforge.core.models.classifier import Classifier
from uapforge.core.parts import make_parts
from uapforge.core.runtime.precision import exact_float32
from uapforge.datasets.items import Item
from uapforge.datasets.pack import Dataset, pack_items
from uapforge.db import assets, jobs
from uapforge.db.database import database_at
from uapforge.errors import ConflictError
from uapforge.files.cache import Cache
from uapforge.files.perturbations import Delta
from uapforge.files.stored import StoredFile
from uapforge.schemas.results import Example, Result
from uapforge.schemas.spec import JobSpec
from uapforge.service.file_store import FileStore
from uapforge.settings import Settings

_KEPT = ("model", "norm", "xi", "patch", "processing", "threshold", "split_seed", "resize_perturbation")
_limit_memory = functools.cache(machine.limit_memory)


def try_photo(settings: Settings, project: str, job_id: str, photo: bytes) -> Example:
    _limit_memory(settings.job_memory_bytes)
    with database_at(settings.home, settings.database_url).reading() as connection:
        result, delta = jobs.run_of(connection, project, job_id).result, jobs.delta(connection, project, job_id)
        pin = jobs.row_of(connection, project, job_id).inputs[0]
        if "key" in pin and not assets.is_stored(connection, pin["key"]):
            raise ConflictError(f"the version of {pin['name']} that this job attacked has been deleted")
        file = assets.stored_file(connection, pin["key"]) if "key" in pin else None
    if result.retrieval and result.retrieval.threshold is None:
        raise ConflictError("this job searched a gallery, which one photo cannot stand for; run it with a threshold")
    return _example(result, _model(settings, result, file), delta, photo)


def _model(settings: Settings, result: Result, file: StoredFile | None) -> Classifier:
    name, store = result.provenance.spec["model"], FileStore(settings)
    model = load_model(name, store.local_path(file, f"the model {name!r}") if file else None, store.cache)
    if not (file or result.retrieval) and model.sha256 != result.provenance.hashes[f"model {name}"]:
        raise ConflictError(f"{name} has changed on its hub since this job ran; run the job again")
    return model


@exact_float32()
def _example(result: Result, model: Classifier, delta: Delta, photo: bytes) -> Example:
    """No preflight: the job has checked this set-up, and one image says nothing of it."""
    kept = {field: value for field, value in result.provenance.spec.items() if field in _KEPT}
    spec = JobSpec.model_validate(kept | {"task": result.task, "dataset": "photo", "perturbation": "delta"})
    with tempfile.TemporaryDirectory() as scratch:
        pack_items([Item("the photo", photo)], pack := Path(scratch, "pack"))
        inputs, cache = Inputs({spec.model: model}, {"photo": Dataset(pack)}), Cache(Path(scratch, "cache"), 2**30)
        inputs.add_perturbation("delta", delta, None)
        parts = make_parts(spec, inputs, cache, torch.device("cpu"))
        photos = parts.split.scored[:1]
        scorer = Scorer(parts.tasks[0], parts.threat, spec.processing, cache, CostCounter())
        clean = scorer.answers(photos)
        scorer = Scorer(scorer.task.among(clean), parts.threat, spec.processing, cache, scorer.cost)
        return scorer.examples(photos, delta, clean, scorer.answers(photos, delta))[0]
