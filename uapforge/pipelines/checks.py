"""One limit of a policy, judged on an interval; and the doubts that keep it from passing."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from uapforge.intervals import Interval
from uapforge.schemas.results import Evidence, Record, Result
from uapforge.schemas.spec import shown_threat

Verdict = Literal["passed", "failed", "inconclusive"]

_CLIMB = 4
"""A rate that rose when the budget doubled may yet rise this many times as much."""
_SETTLED = 0.01
"""A smaller rise is what seeds differ by."""
_FEWEST_FITTING_IMAGES = 100
_BROKEN_SET_UP = ("model_varies", "low_accuracy", "lopsided_answers")
OUTDONE = "no_better_than_controls"
"""The one doubt that a larger budget can clear: on a well-hardened model, descents are slow to pass a pattern."""
RETRY_FACTORS = (2, 4)
_WEAK_ATTACK = (OUTDONE, "no_own_gradients", "nan_gradients", "saturated_outputs", "overfitted", "step_too_large")


@dataclass(frozen=True)
class Run:
    result: Result
    evidence: Evidence
    name: str = ""
    """In its gate, such as `model-seed0`."""
    job: str | None = None
    """Its id, on a server."""


@dataclass
class Attacks:
    """On one model. A run is in both lists if the policy attacks as the default does."""

    own: list[Run] = field(default_factory=list)
    default: list[Run] = field(default_factory=list)
    doubled: list[Run] = field(default_factory=list)
    """The default attack again, each time with twice the budget."""
    brief: Run | None = None
    """What came before all of those."""
    retried: list[Run] = field(default_factory=list)
    """Default attacks that were `OUTDONE`, again with their seed and a larger budget."""

    def runs(self) -> list[Run]:
        return [*self.own, *self.default, *self.doubled, *self.retried]

    def doubt(self) -> str | None:
        """No seed may be `OUTDONE` with the largest budget that it had."""
        longest = {run.result.provenance.spec["seed"]: run.result for run in (*self.default, *self.retried)}
        others = [run.result for run in (*self.default, *self.doubled, *self.retried)]
        return attack_doubt([*longest.values()]) or attack_doubt(others, excused=OUTDONE)

    def rise(self) -> float | None:
        """Of the held-out rate, when the budget last doubled."""
        if not self.doubled:
            return None
        before = statistics.fmean(measures_of(run.result)[0][0] for run in self.doubled[-2:-1] or self.default)
        return measures_of(self.doubled[-1].result)[0][0] - before


class Check(Record):
    name: str
    verdict: Verdict
    reason: str
    threat: str | None = None
    limit: float | None = None
    """As the policy gives it."""
    allowance: float = 0
    """What is added to `max_regression` for the noise between seeds."""
    value: float | None = None
    interval: Interval | None = None
    confidence: float = 0.95
    attack: str | None = None
    """The name of the run that `value` is from."""
    source: str | None = None
    """Where `value` came from, in words."""
    converged: bool | None = None
    """Whether a doubled budget has stopped raising the rate toward the limit. Asked only once all else would pass."""


def subject_of(result: Result) -> str:
    spec = result.provenance.spec
    among = f" among {found.gallery:,} images" if (found := result.retrieval) and found.threshold is None else ""
    return f"{'fooled' if spec['target'] is None else 'sent to the target'}{among} {shown_threat(spec)}"


def measures_of(result: Result) -> list[tuple[float, int]]:
    """Rates of what was attacked, each with its number of images."""
    if result.targeted_success is not None:
        return [(result.targeted_success, max(1, result.targeted_images or 0))]
    measures = [(result.fooling_rate, result.images)]
    if (control := max(result.controls.noise, result.controls.pattern)) > result.controls.delta:
        measures.append((control, result.controls.images))
    return measures


def judged(
    name: str,
    value: float,
    interval: Interval,
    limit: float,
    worse: Literal[1, -1],
    subject: str,
    attacks: Attacks | None,
    confidence: float = 0.95,
    allowance: float = 0,
) -> Check:
    """`worse` is the direction in which the value breaks the limit. `attacks` is None if no attack affects it."""
    best, worst = sorted(worse * (end - limit - allowance) for end in interval)
    ends = f"{100 * confidence:g}%: {interval[0]:.1%} to {interval[1]:.1%}"
    found = f"{value:.1%} {subject} ({ends}) against a limit of {limit:.1%}"
    found += f", plus {100 * allowance:.1f} points allowed for the noise between seeds" if allowance else ""
    verdict: Verdict = "inconclusive"
    converged = None
    if best > 0:
        verdict, reason = "failed", found
    elif worst > 0:
        reason = f"{found}: the interval holds the limit; score on more images"
    elif attacks is None:
        verdict, reason = "passed", found
    elif doubt := attacks.doubt():
        reason = f"{found}, but {doubt}"
    elif (rise := attacks.rise()) is None:
        converged, reason = False, f"{found}, but the attack has not run with a doubled budget"
    elif attacks.doubled[-1].result.has(OUTDONE):
        converged, reason = False, f"{found}, but with a doubled budget the attack did no better than a control"
    elif converged := rise <= _SETTLED or _CLIMB * rise < -worst:
        verdict, reason = "passed", f"{found}; doubling the budget changed the rate by {100 * rise:+.1f} points"
    else:
        reason = f"{found}, but doubling the budget still raised the rate by {100 * rise:.1f} points; raise the budget"
    measured = {"limit": limit, "value": value, "interval": interval, "confidence": confidence, "allowance": allowance}
    return Check(name=name, verdict=verdict, reason=reason, converged=converged, **measured)


def attack_doubt(default: Sequence[Result], excused: str = "") -> str | None:
    """Why a better attack might fool more, whatever the budget."""
    if not default:
        return "the default attack has not run"
    for result in default:
        if (images := result.provenance.plan["fitting_images"]) < _FEWEST_FITTING_IMAGES:
            return f"δ was fitted on only {images} images; give it at least {_FEWEST_FITTING_IMAGES}"
        if doubt := _diagnosed(result, [code for code in _WEAK_ATTACK if code != excused]) or set_up_doubt(result):
            return f"the attack {doubt}"
    return None


def _diagnosed(result: Result, codes: Sequence[str]) -> str | None:
    return next((f"has the diagnostic {d.code}: {d.message}" for d in result.diagnostics if d.code in codes), None)


def set_up_doubt(result: Result) -> str | None:
    """A policy may turn preflight's checks off, but not pass a model without them."""
    spec, datasets = result.provenance.spec, result.provenance.datasets
    if spec["ignore_labels"] and any(summary["classes"] for summary in datasets.values()):
        return "ignored labels that could check the set-up; if they do not apply, read them with labels_from none"
    if spec["single_class"] and result.clean_accuracy is None:
        return "cannot tell images of one class from a model that gives one answer; label them"
    return _diagnosed(result, _BROKEN_SET_UP)
