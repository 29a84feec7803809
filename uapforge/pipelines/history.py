"""A model's history: what the stored results say of each version, compared only under like specs."""

import hashlib
import json
from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from uapforge.intervals import Interval, wilson
from uapforge.pipelines.checks import attack_doubt, measures_of
from uapforge.pipelines.decision import ListedGate
from uapforge.pipelines.policy import SHORTCUTS, Policy
from uapforge.schemas.results import Record, Result
from uapforge.schemas.spec import THREAT_FIELDS, JobSpec, shown_goal

Trend = Literal["better", "worse", "unclear"]


class Measurement(Record):
    """The strongest attack on one version, under one threat and on one set of images."""

    job: str
    threat: str
    images: str
    fooling_rate: float
    """With a target, the share sent to it."""
    ci95: Interval
    clean_accuracy: float | None
    thorough: bool
    """Whether the default attack has run, and without a doubt. If not, the rate may be far too low."""


class Version(Record):
    name: str
    """The history's own, or that of a hardened copy."""
    version: int | None = None
    """Null for a hub model."""
    sha256: str | None = None
    created_at: datetime | None = None
    hardened_from: str | None = None
    """The name of the model that a job made it from."""
    gate: ListedGate | None = None
    """The latest that reached a verdict."""
    measurements: dict[str, Measurement] = {}
    """By the id of their series."""


class Series(Record):
    """Results that can be compared: of one threat, on the same images."""

    id: str
    threat: str
    images: str
    trend: Trend | None
    """Of the current version, against the last one before it that has a result."""


class History(Record):
    name: str
    versions: list[Version]
    """Oldest first."""
    copies: list[Version]
    """What hardening has made of them, and the name has never meant."""
    series: list[Series]
    """Those of the current version first, then those that cover most."""


def measurement_of(job: str, result: Result) -> tuple[str, Measurement] | None:
    """With the id of its series. None unless δ was fitted on the model, and scored on held-out images."""
    provenance = result.provenance
    if result.scored_on != "held_out" or provenance.spec["perturbation"]:
        return None
    spec = JobSpec.model_validate(provenance.spec)
    values, names = spec.model_dump(mode="json"), [name for name in (spec.dataset, spec.eval_dataset) if name]
    alike = [values[field] for field in (*THREAT_FIELDS, "threshold", "holdout", "split_seed", "data_free")]
    alike += [result.task, *(provenance.hashes[f"dataset {name}"] for name in names)]
    alike += [result.retrieval.gallery] if result.retrieval and spec.threshold is None else []
    rate, images = max(measures_of(result))
    return hashlib.sha256(json.dumps(alike).encode()).hexdigest()[:12], Measurement(
        job=job,
        threat=shown_goal(values),
        images=names[-1],
        fooling_rate=rate,
        ci95=wilson(rate, images),
        clean_accuracy=result.clean_accuracy,
        thorough=_is_default_attack(spec, provenance.default_gradients) and not attack_doubt([result]),
    )


def _is_default_attack(spec: JobSpec, default_gradients: int | None) -> bool:
    if not default_gradients or (spec.budget.gradients or default_gradients) < default_gradients:
        return False
    if spec.budget.seconds or any(getattr(spec, field) for field in SHORTCUTS):
        return False
    policy = Policy(spec=spec.shortest(), max_fooling_rate=1)
    return policy.default_specs(spec.model, default_gradients)[0] == spec.model_copy(update={"seed": 0})


def trend_of(earlier: Measurement, later: Measurement) -> Trend:
    """A rate is a lower bound, so the lower of the two counts only if its attack was thorough."""
    if later.ci95[1] < earlier.ci95[0] and later.thorough:
        return "better"
    return "worse" if earlier.ci95[1] < later.ci95[0] and earlier.thorough else "unclear"


def history_of(name: str, versions: Sequence[Version], copies: Sequence[Version]) -> History:
    everything, current, series = [*versions, *copies], versions[-1].measurements, []
    for key, shown in {key: each for version in everything for key, each in version.measurements.items()}.items():
        earlier = [version.measurements[key] for version in versions[:-1] if key in version.measurements]
        trend = trend_of(earlier[-1], current[key]) if earlier and key in current else None
        series.append(Series(id=key, threat=shown.threat, images=shown.images, trend=trend))

    def prominence(each: Series) -> tuple[float, ...]:
        now, covered = current.get(each.id), sum(each.id in version.measurements for version in everything)
        return (True, covered, now.thorough, now.fooling_rate) if now else (False, covered)

    return History(name=name, versions=versions, copies=copies, series=sorted(series, key=prominence, reverse=True))
