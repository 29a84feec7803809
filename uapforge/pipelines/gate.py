"""The release gate: decides a policy on intervals, and passes a model only once the default attack has failed on it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from uapforge.intervals import wilson
from uapforge.pipelines.checks import (
    OUTDONE,
    RETRY_FACTORS,
    Attacks,
    Check,
    Run,
    attack_doubt,
    judged,
    measures_of,
    subject_of,
)
from uapforge.pipelines.policy import Policy
from uapforge.pipelines.regression import check_regression, of_the_same_threat
from uapforge.schemas.options import Budget
from uapforge.schemas.results import Result
from uapforge.schemas.spec import JobSpec, shown_threat
from uapforge.schemas.tasks import ceiling

BRIEF = "model-brief"
_BUDGET_FACTORS = (2, 4, 8)
_BRIEF_CONFIDENCE = 0.999
"""So that one more look adds next to nothing to the chance of failing a model that is within its limit."""

Attack = Callable[[JobSpec, str], Run]
"""Runs a job, under a name such as `baseline-seed0`. Asked for a name again, it gives the same run."""


def fail_briefly(policy: Policy, model: str, attack: Attack) -> list[Check] | None:
    """The checks, if the brief attack is enough to fail the model."""
    if not (brief := policy.brief_spec(model)):
        return None
    checks = _limits(policy, [attack(brief, BRIEF)], Attacks(), _BRIEF_CONFIDENCE)
    return _cut_short(policy, checks) if any_failed(checks) else None


def judge(
    policy: Policy, model: str, baseline: str | Sequence[Run], attack: Attack, among_others: bool = False
) -> list[Check]:
    """Any attack can fail a model, which ends the gate. To pass one, the default attack runs too, and has to converge.

    `policy` has one threat. `baseline` is a model to attack alike, or earlier runs on one. If that threat is
    `among_others`, those runs may be of the others too.
    """
    if failed := fail_briefly(policy, model, attack):
        return failed
    brief = policy.brief_spec(model)
    attacks, others = Attacks(brief=attack(brief, BRIEF) if brief else None), Attacks()
    for spec in policy.specs(model):
        attacks.own.append(attack(spec, f"model-seed{spec.seed}"))
        if any_failed(checks := _limits(policy, attacks.runs(), attacks)):
            return _cut_short(policy, checks)
    if policy.max_regression is None:
        baseline = ()
    elif among_others and not isinstance(baseline, str):
        baseline = of_the_same_threat(baseline, attacks.own[0])

    def attack_baseline(spec: JobSpec, name: str) -> Run:
        return attack(spec.model_copy(update={"reuse": True}), name)

    def decided() -> list[Check]:
        side = others if other else attacks
        return decide(policy, attacks, [*side.own, *side.default] if isinstance(baseline, str) else baseline)

    if other := baseline if isinstance(baseline, str) and baseline != model else None:
        others.own += [attack_baseline(spec, f"baseline-seed{spec.seed}") for spec in policy.specs(other)]
    checks = decided()
    if any_failed(checks) or all(check.verdict == "passed" or check.name == "min_clean_accuracy" for check in checks):
        return checks
    default, retries = (
        _default_runs(policy, model, "model", attacks.own, attack),
        _retries(policy, model, attacks, attack),
    )
    for kept, runs in ((attacks.default, default), (attacks.retried, retries)):
        for run in runs:
            kept.append(run)
            if any_failed(checks := _limits(policy, attacks.runs(), attacks)):
                return _cut_short(policy, checks)
    if other:
        others.default += _default_runs(policy, other, "baseline", others.own, attack_baseline)
    checks, doublings = decided(), _doublings(policy, model, attacks.default, attack)
    while _only_convergence_is_open(checks) and (doubled := next(doublings, None)):
        attacks.doubled.append(doubled)
        checks = decided()
    return checks


def any_failed(checks: Sequence[Check]) -> bool:
    return any(check.verdict == "failed" for check in checks)


def _cut_short(policy: Policy, checks: list[Check]) -> list[Check]:
    """All of them, once one has failed. No more attacks will run, so the others give no advice."""
    if policy.max_regression is not None:
        skipped = Check(name="max_regression", verdict="inconclusive", reason="", limit=policy.max_regression)
        checks = [*checks, skipped]
    ended = {"reason": "not decided, as the model has failed another check"}
    return [check.model_copy(update=ended) if check.verdict == "inconclusive" else check for check in checks]


def _retries(policy: Policy, model: str, attacks: Attacks, attack: Attack) -> Iterator[Run]:
    """Ends as soon as no retry could lead to a pass."""
    if attack_doubt([run.result for run in attacks.default], excused=OUTDONE):
        return
    for run in attacks.default:
        planned, seed = run.result.provenance.plan["gradients"], run.result.provenance.spec["seed"]
        for factor in RETRY_FACTORS:
            if run.result.has(OUTDONE) and factor > round(run.result.cost.gradient_images / planned):
                spec = _default_spec(policy, model, seed, factor * planned)
                yield (run := attack(spec, f"model-retry-seed{seed}-x{factor}"))
        if run.result.has(OUTDONE):
            return


def _doublings(policy: Policy, model: str, default: list[Run], attack: Attack) -> Iterator[Run]:
    """From twice what the longest default attack took, which may have doubled its own budget already."""
    planned = default[0].result.provenance.plan["gradients"]
    taken = round(max(run.result.cost.gradient_images for run in default) / planned)
    for factor in _BUDGET_FACTORS:
        if factor > taken:
            yield attack(_default_spec(policy, model, 0, factor * planned), f"model-budget-x{factor}")


def _default_spec(policy: Policy, model: str, seed: int, gradients: int) -> JobSpec:
    return policy.default_specs(model, 0)[0].model_copy(update={"seed": seed, "budget": Budget(gradients=gradients)})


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
    checks = _limits(policy, attacks.runs(), attacks)
    if attacks.brief:  # it has had its one chance to fail the model, but no pass may overlook its δ
        checks = [
            brief.model_copy(update={"verdict": "inconclusive"}) if check.converged and any_failed([brief]) else check
            for check, brief in zip(checks, _limits(policy, [attacks.brief], attacks), strict=True)
        ]
    if policy.max_regression is not None:
        checks.append(check_regression(policy.max_regression, attacks, baseline))
    return checks


def _limits(policy: Policy, runs: list[Run], attacks: Attacks, confidence: float = 0.95) -> list[Check]:
    """Those that need no baseline. The worst of `runs` counts, so no later attack can undo a failure."""
    checks, first = [], runs[0].result

    def check(name: str, run: Run, measure: tuple[float, int], subject: str) -> Check:
        worse: Literal[1, -1] = 1 if name.startswith("max") else -1
        interval, limit = wilson(*measure, confidence), getattr(policy, name)
        attacked = None if name == "min_clean_accuracy" else attacks
        found = judged(name, measure[0], interval, limit, worse, subject, attacked, confidence)
        return found.model_copy(update={"attack": run.name, "source": _source(name, run.result, *measure)})

    if policy.max_fooling_rate is not None:
        run = max(runs, key=lambda run: max(measures_of(run.result)))
        checks.append(
            _with_ceiling(check("max_fooling_rate", run, max(measures_of(run.result)), subject_of(first)), first)
        )
    for name, attacked in (("clean_accuracy", False), ("perturbed_accuracy", True)):
        if getattr(policy, f"min_{name}") is None:
            continue
        if getattr(first, name) is None:
            checks.append(Check(name=f"min_{name}", verdict="inconclusive", reason="the images have no labels"))
            continue
        run = min(runs, key=lambda run: getattr(run.result, name))
        measure = getattr(run.result, name), run.result.accuracy_images or run.result.images
        subject = f"right {shown_threat(first.provenance.spec, with_bound=attacked)}".strip()
        checks.append(check(f"min_{name}", run, measure, subject))
    return checks


def _source(name: str, result: Result, value: float, images: int) -> str:
    scored, controls = f"on {images:,} held-out images", result.controls
    if name == "min_clean_accuracy":
        return f"The model's answers {scored}, without δ."
    if name == "max_fooling_rate" and value > measures_of(result)[0][0]:
        control = "Random noise" if controls.noise >= controls.pattern else f"A fixed {controls.pattern_name}"
        return f"{control}, {scored}: it did better than any fitted δ."
    fitted = (
        f"The δ fitted with seed {result.provenance.spec['seed']} and {result.cost.gradient_images:,} gradient images"
    )
    if result.gradients_from == "search":
        fitted = f"The δ found by a search with {result.cost.forward_images:,} queries"
    toward = result.breakdown.pushed_toward[:1]
    pushed = "".join(f" Of the images that it fools, {row.rate:.0%} go to {row.name}." for row in toward)
    return f"{fitted}, {scored}.{pushed}"


def _with_ceiling(check: Check, result: Result) -> Check:
    if result.targeted_success is not None or not result.classes or (check.limit or 0) < ceiling(result.classes):
        return check
    note = f"; with {result.classes} classes, even a δ that gives every image one answer fools only about"
    return check.model_copy(update={"reason": f"{check.reason}{note} {ceiling(result.classes):.0%}"})
