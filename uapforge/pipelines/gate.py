"""The release gate: decides a policy on intervals, and passes a model only once the default attack has failed on it."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from uapforge.intervals import Interval, Z, paired_variance, wilson
from uapforge.pipelines.policy import SHORTCUTS, Policy
from uapforge.schemas.results import Evidence, Record, Result
from uapforge.schemas.spec import JobSpec, shown_threat
from uapforge.schemas.tasks import ceiling

Verdict = Literal["passed", "failed", "inconclusive"]
EXIT_CODES: dict[Verdict, int] = {"passed": 0, "failed": 1, "inconclusive": 3}

_SEED_NOISE = 0.015
"""The standard deviation between seeds that is always allowed for."""
_CLIMB = 4
"""A job that is still improving may yet gain this many times what it gained in its last quarter."""
_FEWEST_FITTING_IMAGES = 100
_BROKEN_SET_UP = ("model_varies", "low_accuracy", "lopsided_answers")
_WEAK_ATTACK = (
    *("no_better_than_controls", "processing_not_fitted", "nan_gradients", "saturated_outputs"),
    *("overfitted", "step_too_large"),
)
_COMPARED = ("norm", "xi", "target", "min_psnr", "processing", "recipe", "prior", "extra_models", *SHORTCUTS)


@dataclass(frozen=True)
class Run:
    result: Result
    evidence: Evidence


@dataclass
class Attacks:
    """On one model. A run is in both lists if the policy attacks as the default does."""

    own: list[Run] = field(default_factory=list)
    default: list[Run] = field(default_factory=list)


class Check(Record):
    name: str
    verdict: Verdict
    reason: str
    limit: float | None = None
    value: float | None = None
    interval: Interval | None = None


class Decision(Record):
    model: str
    verdict: Verdict
    checks: list[Check]

    @classmethod
    def of(cls, model: str, checks: list[Check]) -> "Decision":
        by_precedence: tuple[Verdict, ...] = ("failed", "inconclusive")
        verdict = next((v for v in by_precedence if any(check.verdict == v for check in checks)), "passed")
        return cls(model=model, verdict=verdict, checks=checks)


Attack = Callable[[JobSpec, str], Run]
"""Runs a job, under a name such as `baseline-seed0`."""


def judge(policy: Policy, model: str, baseline: str | Sequence[Run], attack: Attack) -> list[Check]:
    """The policy's own attack can fail a model. To pass one, the default attack runs too.

    `baseline` is a model to attack alike, or earlier runs on one.
    """
    models = {"model": model} | ({"baseline": baseline} if isinstance(baseline, str) and baseline != model else {})
    done = {
        role: Attacks([attack(spec, f"{role}-seed{spec.seed}") for spec in policy.specs(name)])
        for role, name in models.items()
    }

    def decided() -> list[Check]:
        other = done.get("baseline", done["model"])
        return decide(policy, done["model"], [*other.own, *other.default] if isinstance(baseline, str) else baseline)

    def failed(checks: list[Check]) -> bool:
        return any(check.verdict == "failed" for check in checks)

    checks = decided()
    if failed(checks) or all(check.verdict == "passed" or check.name == "min_clean_accuracy" for check in checks):
        return checks
    for role, name in models.items():
        for run in _default_runs(policy, name, role, done[role].own, attack):
            done[role].default.append(run)
            if policy.max_regression is None and failed(decided()):  # the strongest δ counts, so no later one can help
                break
    return decided()


def _default_runs(policy: Policy, model: str, role: str, own: list[Run], attack: Attack) -> Iterator[Run]:
    specs, wanted = policy.specs(model), policy.default_specs(model, own[0].result.provenance.default_gradients or 0)
    same = specs[0].model_copy(update={"seed": 0}) == wanted[0]
    if same:
        yield from own
    for spec in wanted:
        if spec not in specs:
            yield attack(spec, f"{role if same else f'{role}-default'}-seed{spec.seed}")


def decide(policy: Policy, attacks: Attacks, baseline: Sequence[Run]) -> list[Check]:
    results, default = ([run.result for run in runs] for runs in (attacks.own + attacks.default, attacks.default))
    checks = []
    if (limit := policy.max_fooling_rate) is not None:
        rate, images = max(measure for result in results for measure in _measures(result))
        check = _judged("max_fooling_rate", rate, wilson(rate, images), limit, 1, _subject(results[0]), default)
        checks.append(_with_ceiling(check, results[0]))
    for name in ("clean_accuracy", "perturbed_accuracy"):
        if (limit := getattr(policy, f"min_{name}")) is None:
            continue
        if getattr(results[0], name) is None:
            checks.append(Check(name=f"min_{name}", verdict="inconclusive", reason="the images have no labels"))
            continue
        rate, images = min((getattr(result, name), result.images) for result in results)
        attacked = name == "perturbed_accuracy"
        subject = f"right {shown_threat(results[0].provenance.spec, with_bound=attacked)}".strip()
        checks.append(
            _judged(f"min_{name}", rate, wilson(rate, images), limit, -1, subject, default if attacked else None)
        )
    if policy.max_regression is not None:
        checks.append(_regression(policy.max_regression, attacks, baseline))
    return checks


def _subject(result: Result) -> str:
    spec = result.provenance.spec
    return f"{'fooled' if spec['target'] is None else 'sent to the target'} {shown_threat(spec)}"


def _measures(result: Result) -> list[tuple[float, int]]:
    """Rates of what was attacked, each with its number of images."""
    if result.targeted_success is not None:
        return [(result.targeted_success, max(1, result.targeted_images or 0))]
    measures = [(result.fooling_rate, result.images)]
    if (control := max(result.controls.noise, result.controls.pattern)) > result.controls.delta:
        measures.append((control, result.controls.images))
    return measures


def _with_ceiling(check: Check, result: Result) -> Check:
    if result.targeted_success is not None or not result.classes or (check.limit or 0) < ceiling(result.classes):
        return check
    note = f"; with {result.classes} classes, even a δ that gives every image one answer fools only about"
    return check.model_copy(update={"reason": f"{check.reason}{note} {ceiling(result.classes):.0%}"})


def _judged(
    name: str,
    value: float,
    interval: Interval,
    limit: float,
    worse: Literal[1, -1],
    subject: str,
    default: Sequence[Result] | None,
) -> Check:
    """`worse` is the direction in which the value breaks the limit. `default` is None if no attack affects it."""
    best, worst = sorted(worse * (end - limit) for end in interval)
    found = f"{value:.1%} {subject} (95%: {interval[0]:.1%} to {interval[1]:.1%}) against a limit of {limit:.1%}"
    verdict: Verdict = "inconclusive"
    if best > 0:
        verdict, reason = "failed", found
    elif worst > 0:
        reason = f"{found}: the interval holds the limit; score on more images"
    elif default is not None and (doubt := _doubt(default, room=-worst)):
        reason = f"{found}, but {doubt}"
    else:
        verdict, reason = "passed", found
    return Check(name=name, verdict=verdict, reason=reason, limit=limit, value=value, interval=interval)


def _doubt(default: Sequence[Result], room: float) -> str | None:
    """Why a better attack might use up the room that is left to the limit."""
    if not default:
        return "the default attack has not run"
    for result in default:
        if (images := result.provenance.plan["fitting_images"]) < _FEWEST_FITTING_IMAGES:
            return f"δ was fitted on only {images} images; give it at least {_FEWEST_FITTING_IMAGES}"
        if result.has("still_improving") and _CLIMB * (result.late_gain or 1) >= room:
            return "the attack was still climbing toward the limit; raise the budget"
        if doubt := _diagnosed(result, _WEAK_ATTACK) or _set_up_doubt(result):
            return f"the attack {doubt}"
    return None


def _diagnosed(result: Result, codes: Sequence[str]) -> str | None:
    return next((f"has the diagnostic {d.code}: {d.message}" for d in result.diagnostics if d.code in codes), None)


def _set_up_doubt(result: Result) -> str | None:
    """A policy may turn preflight's checks off, but not pass a model without them."""
    spec, datasets = result.provenance.spec, result.provenance.datasets
    if spec["ignore_labels"] and any(summary["classes"] for summary in datasets.values()):
        return "ignored labels that could check the set-up; if they do not apply, read them with labels_from none"
    if spec["single_class"] and result.clean_accuracy is None:
        return "cannot tell images of one class from a model that gives one answer; label them"
    return _diagnosed(result, _BROKEN_SET_UP)


def _traits(result: Result) -> dict[str, Any]:
    """All that two attacks must share for their rates to be compared."""
    provenance = result.provenance
    spec = provenance.spec
    tuning = {key: value for key, value in spec["tuning"].items() if key not in ("micro_batch", "update_on_cpu")}
    return {name: spec[name] for name in _COMPARED} | {
        "tuning": tuning,
        "budget": (provenance.plan.get("gradients"), spec["budget"]["seconds"]),
        "the recipe's version": provenance.recipe_version,
        "the fitting images": (provenance.hashes.get(f"dataset {spec['dataset']}"), spec["validate_every"]),
        "the scored images": provenance.hashes["scored"],
    }


def _differences(one: Run, other: Run) -> list[str]:
    ours, theirs = _traits(one.result), _traits(other.result)
    return [name for name in ours if ours[name] != theirs[name]]


def _weights(run: Run) -> str:
    return run.result.provenance.hashes[f"model {run.result.provenance.spec['model']}"]


def _regression(limit: float, attacks: Attacks, baseline: Sequence[Run]) -> Check:
    """Each kind of attack is compared with the baseline's runs of that kind. Only the default one can pass."""
    name, kinds = "max_regression", [runs for runs in (attacks.default, attacks.own) if runs]

    def unclear(reason: str) -> Check:
        return Check(name=name, verdict="inconclusive", reason=reason)

    for run in baseline:
        if differing := min((_differences(runs[0], run) for runs in kinds), key=len):
            return unclear(f"a run of the baseline differs in {', '.join(differing)}")
    if len(weights := set(map(_weights, baseline))) > 1:
        return unclear("the baseline's runs are on different models")
    if weights == {_weights(attacks.own[0])}:
        return Check(name=name, verdict="passed", reason="the model is the baseline, bit for bit", limit=limit, value=0)
    checks = []
    for runs in kinds:
        by_seed = {run.result.provenance.spec["seed"]: run for run in baseline if not _differences(runs[0], run)}
        if not by_seed or not all(map(_outcomes, by_seed.values())):
            checks.append(unclear("no run of the baseline is of the default attack; give such runs, or --baseline"))
        else:
            checks.append(_paired(limit, runs, list(by_seed.values()), [run.result for run in attacks.default]))
    check = next((check for check in checks if check.verdict == "failed"), checks[0])
    # A baseline that is set up wrongly is easier to fool, and would excuse the model.
    if check.verdict == "passed" and (
        doubt := next(filter(None, (_set_up_doubt(run.result) for run in baseline)), None)
    ):
        return check.model_copy(
            update={"verdict": "inconclusive", "reason": f"{check.reason}, but the baseline {doubt}"}
        )
    return check


def _outcomes(run: Run) -> str | None:
    return run.evidence.fooled if run.result.targeted_success is None else run.evidence.sent_to_target


def _paired(limit: float, runs: Sequence[Run], baseline: Sequence[Run], default: Sequence[Result]) -> Check:
    """Image by image. The limit is widened by what two sets of seeds would differ by on one model."""
    new, old = (zip(*(_outcomes(run) or "" for run in side), strict=True) for side in (runs, baseline))
    differences = [
        a.count("1") / len(a) - b.count("1") / len(b) for a, b in zip(new, old, strict=True) if "-" not in a + b
    ]
    mean = statistics.fmean(differences or [0])
    allowed = _SEED_NOISE**2 * (1 / len(runs) + 1 / len(baseline))
    rates = ([_measures(run.result)[0][0] for run in side] for side in (runs, baseline) if len(side) > 1)
    seen = sum(statistics.variance(side) / len(side) for side in rates)
    # Noise beyond the allowance widens the interval, not the limit: an erratic attack must not pass more.
    half = Z * math.sqrt(paired_variance(differences) + max(0, seen - allowed))
    subject, widened = f"more {_subject(runs[0].result)}", limit + Z * math.sqrt(allowed)
    return _judged("max_regression", mean, (mean - half, mean + half), widened, 1, subject, default)
