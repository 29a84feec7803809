"""A gate's request, and the record that it leaves, which needs no job to be read."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from uapforge.errors import InputError, printable
from uapforge.intervals import Interval
from uapforge.pipelines.checks import Check, Run, Verdict
from uapforge.pipelines.policy import Policy
from uapforge.schemas.bodies import Failure, Pin
from uapforge.schemas.fields import Reference, Strict, Text
from uapforge.schemas.results import Record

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
