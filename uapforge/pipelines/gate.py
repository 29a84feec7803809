"""The release gate: decides a policy on intervals, and passes a model only once the default attack has failed on it."""

from collections.abc import Callable, Iterator, Sequence

from uapforge.intervals import wilson
from uapforge.pipelines.checks import Attacks, Check, Run, Verdict, judged, measures_of, subject_of
from uapforge.pipelines.policy import Policy
from uapforge.pipelines.regression import check_regression
from uapforge.schemas.options import Budget
from uapforge.schemas.results import Record, Result
from uapforge.schemas.spec import JobSpec, shown_threat
from uapforge.schemas.tasks import ceiling

EXIT_CODES: dict[Verdict, int] = {"passed": 0, "failed": 1, "inconclusive": 3}
_MOST_DOUBLINGS = 3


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
    """The policy's own attack can fail a model. To pass one, the default attack runs too, and has to converge.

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
    attacks, checks = done["model"], decided()
    while len(attacks.doubled) < _MOST_DOUBLINGS and _only_convergence_is_open(checks):
        factor, first = 2 ** (len(attacks.doubled) + 1), attacks.default[0].result.provenance
        budget = Budget(gradients=factor * first.plan["gradients"])
        spec = policy.default_specs(model, 0)[0].model_copy(update={"budget": budget})
        attacks.doubled.append(attack(spec, f"model-budget-x{factor}"))
        checks = decided()
    return checks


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
    results, checks = attacks.results(), []
    if (limit := policy.max_fooling_rate) is not None:
        rate, images = max(measure for result in results for measure in measures_of(result))
        check = judged("max_fooling_rate", rate, wilson(rate, images), limit, 1, subject_of(results[0]), attacks)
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
            judged(f"min_{name}", rate, wilson(rate, images), limit, -1, subject, attacks if attacked else None)
        )
    if policy.max_regression is not None:
        checks.append(check_regression(policy.max_regression, attacks, baseline))
    return checks


def _with_ceiling(check: Check, result: Result) -> Check:
    if result.targeted_success is not None or not result.classes or (check.limit or 0) < ceiling(result.classes):
        return check
    note = f"; with {result.classes} classes, even a δ that gives every image one answer fools only about"
    return check.model_copy(update={"reason": f"{check.reason}{note} {ceiling(result.classes):.0%}"})
