"""Whether a model is easier to fool than its baseline, by a paired test on like attacks."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from uapforge.intervals import Z, paired_variance
from uapforge.pipelines.checks import Attacks, Check, Run, judged, measures_of, set_up_doubt, subject_of
from uapforge.pipelines.policy import SHORTCUTS
from uapforge.schemas.results import Result
from uapforge.schemas.spec import THREAT_FIELDS

_SEED_NOISE = 0.015
"""The standard deviation between seeds that is always allowed for."""
_COMPARED = ("norm", "xi", "target", "min_psnr", "processing", "recipe", "prior", "extra_models", *SHORTCUTS)


def _traits(result: Result) -> dict[str, Any]:
    """All that two attacks must share for their rates to be compared."""
    provenance = result.provenance
    spec = provenance.spec
    tuning = {key: value for key, value in spec["tuning"].items() if key not in ("micro_batch", "update_on_cpu")}
    return {name: spec[name] for name in _COMPARED} | {
        "tuning": tuning,
        **{name: spec.get(name) for name in ("fit_on", "patch", "threshold")},
        "target_present": spec.get("target_present", True),
        "task": result.task,
        "budget": (provenance.plan.get("gradients"), provenance.plan.get("queries"), spec["budget"]["seconds"]),
        "the recipe's version": provenance.recipe_version,
        "the fitting images": (provenance.hashes.get(f"dataset {spec['dataset']}"), spec["validate_every"]),
        "the scored images": provenance.hashes["scored"],
    }


def _differences(one: Run, other: Run) -> list[str]:
    ours, theirs = _traits(one.result), _traits(other.result)
    return [name for name in ours if ours[name] != theirs[name]]


def of_the_same_threat(runs: Sequence[Run], like: Run) -> list[Run]:
    return [run for run in runs if not {*_differences(like, run)} & {*THREAT_FIELDS}]


def weights_of(run: Run) -> str:
    return run.result.provenance.hashes[f"model {run.result.provenance.spec['model']}"]


def check_regression(limit: float, attacks: Attacks, baseline: Sequence[Run]) -> Check:
    """Each kind of attack is compared with the baseline's runs of that kind. Only the default one can pass."""
    name, kinds = "max_regression", [runs for runs in (attacks.default, attacks.own) if runs]

    def unclear(reason: str) -> Check:
        return Check(name=name, verdict="inconclusive", reason=reason)

    if len(weights := set(map(weights_of, baseline))) > 1:
        return unclear("the baseline's runs are on different models")
    if weights == {weights_of(attacks.own[0])}:
        return Check(name=name, verdict="passed", reason="the model is the baseline, bit for bit", limit=limit, value=0)
    for run in baseline:
        if differing := min((_differences(runs[0], run) for runs in kinds), key=len):
            return unclear(f"a run of the baseline differs in {', '.join(differing)}")
    checks = []
    for runs in kinds:
        by_seed = {run.result.provenance.spec["seed"]: run for run in baseline if not _differences(runs[0], run)}
        if not by_seed or not all(map(_outcomes, by_seed.values())):
            checks.append(unclear("no run of the baseline is of the default attack; give such runs, or --baseline"))
        else:
            checks.append(_paired(limit, runs, list(by_seed.values()), attacks))
    check = next((check for check in checks if check.verdict == "failed"), checks[0])
    # A baseline that is set up wrongly is easier to fool, and would excuse the model.
    if check.verdict == "passed" and (
        doubt := next(filter(None, (set_up_doubt(run.result) for run in baseline)), None)
    ):
        return check.model_copy(
            update={"verdict": "inconclusive", "reason": f"{check.reason}, but the baseline {doubt}"}
        )
    return check


def _outcomes(run: Run) -> str | None:
    return run.evidence.fooled if run.result.targeted_success is None else run.evidence.sent_to_target


def _paired(limit: float, runs: Sequence[Run], baseline: Sequence[Run], attacks: Attacks) -> Check:
    """Image by image. The limit is widened by what two sets of seeds would differ by on one model."""
    new, old = (zip(*(_outcomes(run) or "" for run in side), strict=True) for side in (runs, baseline))
    differences = [
        a.count("1") / len(a) - b.count("1") / len(b) for a, b in zip(new, old, strict=True) if "-" not in a + b
    ]
    mean = statistics.fmean(differences or [0])
    allowed = _SEED_NOISE**2 * (1 / len(runs) + 1 / len(baseline))
    rates = ([measures_of(run.result)[0][0] for run in side] for side in (runs, baseline) if len(side) > 1)
    seen = sum(statistics.variance(side) / len(side) for side in rates)
    # Noise beyond the allowance widens the interval, not the limit: an erratic attack must not pass more.
    half = Z * math.sqrt(paired_variance(differences) + max(0, seen - allowed))
    subject, allowance = f"more {subject_of(runs[0].result)}", Z * math.sqrt(allowed)
    check = judged("max_regression", mean, (mean - half, mean + half), limit, 1, subject, attacks, allowance=allowance)
    ours, theirs = (statistics.fmean(measures_of(run.result)[0][0] for run in side) for side in (runs, baseline))
    source = (
        f"The model's mean of {ours:.1%} over {_seeds(runs)}, less the baseline's {theirs:.1%} over "
        f"{_seeds(baseline)}, compared on each of {len(differences):,} images."
    )
    return check.model_copy(update={"source": source})


def _seeds(runs: Sequence[Run]) -> str:
    return f"{len(runs)} seed{'s' * (len(runs) > 1)}"
