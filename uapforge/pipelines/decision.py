"""A whole gate: its request, its threats in turn, and the record that it leaves, which needs no job to be read."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from uapforge.errors import InputError, SetupError, printable
from uapforge.intervals import Interval, wilson
from uapforge.pipelines.checks import Check, Run, Verdict, measures_of
from uapforge.pipelines.gate import any_failed, fail_briefly, judge
from uapforge.pipelines.policy import Policy
from uapforge.pipelines.regression import weights_of
from uapforge.schemas.bodies import Failure, Pin
from uapforge.schemas.fields import Reference, Strict, Text
from uapforge.schemas.results import Record
from uapforge.schemas.spec import JobSpec, shown_goal

EXIT_CODES: dict[Verdict, int] = {"passed": 0, "failed": 1, "inconclusive": 3}
GateStatus = Literal["running", "passed", "failed", "inconclusive", "cancelled", "error"]
_MOST_EARLIER = 200


class GateSpec(Strict):
    """A model to judge by a policy."""

    model: Reference
    """A registered name, or a hub name."""
    policy: Policy
    """Its `spec` names the `dataset`."""
    baseline: Reference | None = None
    """The model to compare with, for `max_regression`."""
    baseline_jobs: Annotated[tuple[Text, ...], Field(max_length=_MOST_EARLIER)] = ()
    """Or the ids of earlier jobs on it."""
    baseline_runs: Annotated[tuple[Run, ...], Field(max_length=_MOST_EARLIER)] = ()
    """Or the `result` and `evidence` of such jobs from elsewhere, which the record marks as given."""

    def check(self, at: str = "") -> None:
        earlier = bool(self.baseline_jobs or self.baseline_runs)
        compares = any(policy.max_regression is not None for policy in self.policy.for_each_threat())
        if compares != bool(self.baseline or earlier) or (self.baseline and earlier):
            message = "max_regression in the policy goes with one of --baseline and --baseline-job"
            raise InputError(message, "baseline")
        self.policy.check(self.model, at)


class TestedModel(Record):
    name: str
    version: int | None = None
    """Of that name on a server."""
    files: dict[str, str]
    """The SHA-256 of each file that its owner ships."""
    sha256: str
    """Of its weights with their preprocessing."""


class TestedImages(Record):
    name: str
    version: int | None = None
    use: str
    summary: dict[str, Any]
    sha256: str
    """Of their pixels."""
    upload_sha256: str | None = None
    """Of the file that a server was sent."""


class Attacked(Record):
    """One of a gate's runs."""

    name: str
    threat: str
    model: str
    job: str | None
    seed: int
    gradient_images: int
    images: int
    rate: float
    """Fooled, or with a target sent to it."""
    ci95: Interval
    control: float
    """The higher fooling rate of noise and the best fixed pattern."""
    per_image: float | None
    clean_accuracy: float | None
    perturbed_accuracy: float | None
    diagnostics: list[str]
    reused: bool


class Decision(Record):
    model: str
    verdict: Verdict
    checks: list[Check]
    id: str | None = None
    """On a server."""
    decided_at: datetime
    policy: dict[str, Any]
    threats: dict[str, dict[str, Any]]
    """Each in words, with its whole job spec."""
    tested: TestedModel | None = None
    """Null if no attack gave a result."""
    baseline: TestedModel | None = None
    datasets: list[TestedImages] = []
    attacks: list[Attacked] = []
    task: str | None = None
    software: str | None = None

    @property
    def cause(self) -> str:
        """Of the verdict, to follow a colon."""
        if self.verdict != "passed":
            return printable(next(check.reason for check in self.checks if check.verdict == self.verdict)).rstrip(".")
        attacked = [check for check in self.checks if check.name == "max_fooling_rate"]
        if rates := [f"{c.value:.1%} {c.threat}, against a limit of {c.limit:.1%}" for c in attacked]:
            return f"the strongest attack reached {'; and '.join(rates)}"
        return f"it is within {' and '.join(dict.fromkeys(check.name for check in self.checks))}"


class ListedGate(Record):
    id: str
    status: GateStatus
    """Only `passed` is a pass."""
    model: str
    finding: str | None
    """What decided it, or else the error."""
    created_at: datetime
    finished_at: datetime | None


class GateJob(Record):
    name: str
    id: str
    status: str


class Gate(ListedGate):
    request: dict[str, Any]
    """Without `baseline_runs`."""
    inputs: list[Pin]
    jobs: list[GateJob]
    """So far, in order."""
    decision: Decision | None
    error: Failure | None


def verdict_of(checks: Sequence[Check]) -> Verdict:
    by_precedence: tuple[Verdict, ...] = ("failed", "inconclusive")
    return next((v for v in by_precedence if any(check.verdict == v for check in checks)), "passed")


def without_pictures(run: Run) -> Run:
    return replace(run, evidence=run.evidence.model_copy(update={"examples": []}))


def run_gate(
    request: GateSpec, earlier: Sequence[Run], attack: Callable[[JobSpec, str], Run], pins: Sequence[Pin] = ()
) -> Decision:
    """Asks for the same attacks in the same order whenever their results are the same, so a server can replay it.

    With several threats, a run's name starts with its threat's number, as in `threat-2/model-seed0`.
    """
    policies, runs = request.policy.for_each_threat(), dict[str, Run]()
    specs = [policy.specs(request.model)[0].model_dump(mode="json") for policy in policies]
    threats = [shown_goal(spec) for spec in specs]

    def attack_once(number: int, spec: JobSpec, name: str) -> Run:
        name = f"threat-{number + 1}/{name}" if len(policies) > 1 else name
        if name not in runs:
            runs[name] = replace(attack(spec, name), name=name)
        return runs[name]

    found, stopped = _checks(request, earlier, attack_once)
    own = [run for name, run in runs.items() if name.rpartition("/")[2].startswith("model")]
    if len(set(map(weights_of, own))) > 1:
        stopped = "the model's files changed while the gate ran"
    if not stopped:
        found = {number: _left_open(policy) for number, policy in enumerate(policies)} | found
    checks = [check.model_copy(update={"threat": threats[n]}) for n in sorted(found) for check in found[n]]
    checks += [Check(name="set_up", verdict="inconclusive", reason=stopped)] if stopped else []
    given = [replace(run, name="baseline-earlier" if run.job else "baseline-given") for run in earlier]
    others = [run for run in runs.values() if not any(run is each for each in own)] + given
    return Decision(
        model=request.model,
        verdict=verdict_of(checks),
        checks=checks,
        decided_at=datetime.now(UTC).replace(microsecond=0),
        policy=request.policy.model_dump(mode="json"),
        threats=dict(zip(threats, specs, strict=True)),
        baseline=_model(others[0], () if earlier else pins) if others else None,
        attacks=[_attacked(run) for run in (*runs.values(), *given)],
        **(_what_was_tested(own[0], pins) if own else {}),
    )


def _checks(
    request: GateSpec, earlier: Sequence[Run], attack: Callable[[int, JobSpec, str], Run]
) -> tuple[dict[int, list[Check]], str | None]:
    """By threat, and why the gate could not go on. Every threat has its brief attack before any has a long one."""
    policies, found = request.policy.for_each_threat(), dict[int, list[Check]]()
    try:
        for number, policy in enumerate(policies):
            if failed := fail_briefly(policy, request.model, partial(attack, number)):
                found[number] = failed
        for number, policy in enumerate(policies):
            if not any(map(any_failed, found.values())):
                baseline, several = request.baseline or earlier, len(policies) > 1
                found[number] = judge(policy, request.model, baseline, partial(attack, number), several)
    except SetupError as error:
        return found, str(error)
    return found, None


def _left_open(policy: Policy) -> list[Check]:
    reason = "not judged, as the model has failed under another threat"
    return [
        Check(name=name, verdict="inconclusive", reason=reason, limit=most) for name, most in policy.limits().items()
    ]


def _pin(pins: Sequence[Pin], kind: str, name: str) -> Pin | None:
    return next((pin for pin in pins if (pin.kind, pin.name) == (kind, name)), None)


def _model(run: Run, pins: Sequence[Pin]) -> TestedModel:
    provenance = run.result.provenance
    pin = _pin(pins, "model", name := provenance.spec["model"])
    files = provenance.files.get(name, {})
    return TestedModel(name=name, version=pin and pin.version, files=files, sha256=weights_of(run))


def _what_was_tested(run: Run, pins: Sequence[Pin]) -> dict[str, Any]:
    provenance, datasets = run.result.provenance, []
    spec = provenance.spec
    apart = (
        "δ is fitted on these"
        if spec["eval_dataset"]
        else "a part is held out for scoring, and δ is fitted on the rest"
    )
    for name, use in ((spec["dataset"], apart), (spec["eval_dataset"], "δ is scored on these")):
        if name:
            pin = _pin(pins, "dataset", name)
            stored = {"version": pin.version, "upload_sha256": pin.sha256} if pin else {}
            hashed = {"summary": provenance.datasets[name], "sha256": provenance.hashes[f"dataset {name}"]}
            datasets.append(TestedImages.model_validate({"name": name, "use": use} | stored | hashed))
    versions = ", ".join(f"{package} {version}" for package, version in provenance.versions.items())
    software = f"{versions}; recipe version {provenance.recipe_version}; on {provenance.device}"
    return {"tested": _model(run, pins), "datasets": datasets, "task": run.result.task, "software": software}


def _attacked(run: Run) -> Attacked:
    result, spec = run.result, run.result.provenance.spec
    rate, images = measures_of(result)[0]
    return Attacked(
        name=run.name,
        threat=shown_goal(spec),
        model=spec["model"],
        job=run.job,
        seed=spec["seed"],
        gradient_images=result.cost.gradient_images,
        images=images,
        rate=rate,
        ci95=wilson(rate, images),
        control=max(result.controls.noise, result.controls.pattern),
        per_image=result.per_image and result.per_image.fooling_rate,
        clean_accuracy=result.clean_accuracy,
        perturbed_accuracy=result.perturbed_accuracy,
        diagnostics=[diagnostic.code for diagnostic in result.diagnostics],
        reused=result.provenance.reused,
    )
