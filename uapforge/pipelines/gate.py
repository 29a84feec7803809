"""The release gate: decides a policy on intervals, and passes a model only once the default attack has failed on it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from uapforge.intervals import wilson
from uapforge.pipelines.checks import Attacks, Check, Run, Verdict, judged, measures_of, subject_of
from uapforge.pipelines.policy import Policy
from uapforge.pipelines.regression import check_regression
from uapforge.schemas.options import Budget
from uapforge.schemas.results import Record, Result
from uapforge.schemas.spec import JobSpec, shown_threat
from uapforge.schemas.tasks import ceiling

EXIT_CODES: dict[Verdict, int] = {"passed": 0, "failed": 1, "inconclusive": 3}
_BUDGET_FACTORS = (2, 4, 8)
_BRIEF_CONFIDENCE = 0.999
"""So that one more look adds next to nothing to the chance of failing a model that is within its limit."""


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
"""Runs a job, under a name such as `baseline-seed0`. The brief attack and the one after it have the same name."""


def judge(policy: Policy, model: str, baseline: str | Sequence[Run], attack: Attack) -> list[Check]:
    """Any attack can fail a model, which ends the gate. To pass one, the default attack runs too, and has to converge.

    `baseline` is a model to attack alike, or earlier runs on one.
    """
    attacks, others = Attacks(), Attacks()
    if brief := policy.brief_spec(model):
        attacks.brief = attack(brief, f"model-seed{brief.seed}")
        if _failed(checks := _limits(policy, [attacks.brief.result], attacks, _BRIEF_CONFIDENCE)):
            return checks + _not_compared(policy)
    for spec in policy.specs(model):
        attacks.own.append(attack(spec, f"model-seed{spec.seed}"))
        if _failed(checks := _limits(policy, attacks.results(), attacks)):
            return checks + _not_compared(policy)

    def attack_baseline(spec: JobSpec, name: str) -> Run:
        return attack(spec.model_copy(update={"reuse": True}), name)

    def decided() -> list[Check]:
        side = others if other else attacks
        return decide(policy, attacks, [*side.own, *side.default] if isinstance(baseline, str) else baseline)

    if other := baseline if isinstance(baseline, str) and baseline != model else None:
        others.own += [attack_baseline(spec, f"baseline-seed{spec.seed}") for spec in policy.specs(other)]
    checks = decided()
    if _failed(checks) or all(check.verdict == "passed" or check.name == "min_clean_accuracy" for check in checks):
        return checks
    for run in _default_runs(policy, model, "model", attacks.own, attack):
        attacks.default.append(run)
        if _failed(checks := _limits(policy, attacks.results(), attacks)):
            return checks + _not_compared(policy)
    if other:
        others.default += _default_runs(policy, other, "baseline", others.own, attack_baseline)
    checks, doublings = decided(), _doublings(policy, model, attacks.default, attack)
    while _only_convergence_is_open(checks) and (doubled := next(doublings, None)):
        attacks.doubled.append(doubled)
        checks = decided()
    return checks


def _failed(checks: list[Check]) -> bool:
    return any(check.verdict == "failed" for check in checks)


def _not_compared(policy: Policy) -> list[Check]:
    skipped = Check(name="max_regression", verdict="inconclusive", reason="not compared, as the model has failed")
    return [] if policy.max_regression is None else [skipped]


def _doublings(policy: Policy, model: str, default: list[Run], attack: Attack) -> Iterator[Run]:
    """From twice what the longest default attack took, which may have doubled its own budget already."""
    planned = default[0].result.provenance.plan["gradients"]
    taken = round(max(run.result.cost.gradient_images for run in default) / planned)
    for factor in _BUDGET_FACTORS:
        if factor > taken:
            spec = policy.default_specs(model, 0)[0].model_copy(update={"budget": Budget(gradients=factor * planned)})
            yield attack(spec, f"model-budget-x{factor}")


def _only_convergence_is_open(checks: list[Check]) -> bool:
    return {check.converged for check in checks if check.verdict != "passed"} == {False}


def _default_runs(policy: Policy, model: str, role: str, own: list[Run], attack: Attack) -> Iterator[Run]:
    specs, wanted = policy.specs(model), policy.default_specs(model, own[0].result.provenance.default_gradients or 0)
    same = specs[0].model_copy(update={"seed": 0}) == wanted[0]
    if same:
        yield from own
    for spec in wanted:
        if spec not in specs:
            yield attack(spec, f"{role if same else f'{role}-default'}-seed{spec.seed}")


def decide(policy: Policy, attacks: Attacks, baseline: Sequence[Run]) -> list[Check]:
    checks = _limits(policy, attacks.results(), attacks)
    if attacks.brief:  # it has had its one chance to fail the model, but no pass may overlook its δ
        checks = [
            brief.model_copy(update={"verdict": "inconclusive"}) if check.converged and _failed([brief]) else check
            for check, brief in zip(checks, _limits(policy, [attacks.brief.result], attacks), strict=True)
        ]
    if policy.max_regression is not None:
        checks.append(check_regression(policy.max_regression, attacks, baseline))
    return checks


def _limits(policy: Policy, results: list[Result], attacks: Attacks, confidence: float = 0.95) -> list[Check]:
    """Those that need no baseline. The worst of `results` counts, so no later attack can undo a failure."""
    checks = []

    def check(name: str, measure: tuple[float, int], worse: Literal[1, -1], subject: str, attacked: bool) -> Check:
        interval, limit = wilson(*measure, confidence), getattr(policy, name)
        return judged(name, measure[0], interval, limit, worse, subject, attacks if attacked else None, confidence)

    if policy.max_fooling_rate is not None:
        highest = max(measure for result in results for measure in measures_of(result))
        checks.append(_with_ceiling(check("max_fooling_rate", highest, 1, subject_of(results[0]), True), results[0]))
    for name, attacked in (("clean_accuracy", False), ("perturbed_accuracy", True)):
        if getattr(policy, f"min_{name}") is None:
            continue
        if getattr(results[0], name) is None:
            checks.append(Check(name=f"min_{name}", verdict="inconclusive", reason="the images have no labels"))
            continue
        lowest = min((getattr(result, name), result.accuracy_images or result.images) for result in results)
        subject = f"right {shown_threat(results[0].provenance.spec, with_bound=attacked)}".strip()
        checks.append(check(f"min_{name}", lowest, -1, subject, attacked))
    return checks


def _with_ceiling(check: Check, result: Result) -> Check:
    if result.targeted_success is not None or not result.classes or (check.limit or 0) < ceiling(result.classes):
        return check
    note = f"; with {result.classes} classes, even a δ that gives every image one answer fools only about"
    return check.model_copy(update={"reason": f"{check.reason}{note} {ceiling(result.classes):.0%}"})
