"""Keeps a job's outcome in the cache, for a later job that would only repeat it."""

from collections.abc import Callable

from pydantic import TypeAdapter

from uapforge.core.callbacks import Callbacks
from uapforge.core.cost import CostCounter
from uapforge.core.evaluation.scorer import behaviour_of
from uapforge.core.parts import Parts
from uapforge.core.provenance import provenance_at_start
from uapforge.files import origins, perturbations
from uapforge.files.cache import Cache
from uapforge.schemas.results import CurvePoint, Evidence, Origin, Outcome, Result
from uapforge.schemas.spec import JobSpec

_RECORDS = TypeAdapter(tuple[str, Result, list[CurvePoint], Evidence, Origin | None])


def cached_outcome(
    spec: JobSpec, parts: Parts, cache: Cache, callbacks: Callbacks, run: Callable[[], Outcome]
) -> Outcome:
    fresh: list[Outcome] = []

    def encoded() -> bytes:
        fresh.append(new := run())
        delta = perturbations.encode(new.delta).hex()
        return _RECORDS.dump_json((delta, new.result, new.curve, new.evidence, new.origin))

    kept = cache.value(_key(spec, parts, callbacks), encoded)
    if fresh:
        return fresh[0]
    digits, result, curve, evidence, origin = _RECORDS.validate_json(kept)
    delta = perturbations.decode(bytes.fromhex(digits))
    for point in curve:  # a worker stores the curve as it grows
        callbacks.point(point, 1, lambda: delta)
    provenance = result.provenance.model_copy(update={"spec": spec.model_dump(mode="json"), "reused": True})
    return Outcome(delta, result.model_copy(update={"provenance": provenance}), curve, evidence, origin)


def _key(spec: JobSpec, parts: Parts, callbacks: Callbacks) -> object:
    """All that the outcome depends on or shows, as projects share a cache."""
    given = provenance_at_start(spec.model_copy(update={"priority": 0, "tags": ()}), parts)
    models = [
        (behaviour_of(model, parts.split.scored, CostCounter(callbacks.alive)), model.classes.names, model.task)
        for model in parts.inputs.models.values()
    ]
    labels = [(list(each.labels), list(each.indices), each.skipped) for each in parts.inputs.datasets.values()]
    stored = None if parts.stored is None else origins.sha256_of(parts.stored)
    return "outcome", given.model_dump_json(), models, labels, stored, parts.split.origin
