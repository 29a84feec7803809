"""What the API sends, as typed models for the server and the client alike."""

from datetime import datetime
from typing import Any, Literal

from pydantic import computed_field

from uapforge.schemas.fields import AssetKind, Name, Strict
from uapforge.schemas.hardening import HardeningResult
from uapforge.schemas.options import Processing
from uapforge.schemas.patch import shown_size
from uapforge.schemas.results import Cost, CurvePoint, Record, Result, ScoredOn
from uapforge.schemas.spec import shown_goal

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Role = Literal["read", "submit", "admin"]
ENDED: tuple[Status, ...] = ("succeeded", "failed", "cancelled")


class Progress(Record):
    phase: str
    """`loading`, `preflight`, `fitting`, `scoring` or `done`. Hardening has `before`, `training` and `after`."""
    fraction: float = 0
    """Of the budget."""
    eta_seconds: float | None = None
    """Until fitting ends, or all of a hardening job."""
    step: int = 0
    gradient_images: int = 0
    fooling_rate: float | None = None
    """On the latest fitting batches; not held out."""
    seconds: float = 0
    """Since a worker began this attempt."""


class Failure(Record):
    kind: str
    """`bad_input`, `invalid_setup` or `could_not_run`."""
    message: str


class Headline(Record):
    """The part of a result that a list of jobs carries. A hardening job's is about the original model."""

    fooling_rate: float
    ci95: tuple[float, float]
    clean_accuracy: float | None
    perturbed_accuracy: float | None
    psnr_db: float
    cost: Cost
    images: int | None = None
    scored_on: ScoredOn | None = None
    classes: int | None = None
    targeted_success: float | None = None
    diagnostics: list[str] = []
    """Their codes."""
    hardened_rate: float | None = None
    """The fooling rate of a hardening job's copy, unless that has a fault."""

    @classmethod
    def of(cls, result: Result | HardeningResult) -> "Headline":
        if isinstance(result, HardeningResult):
            rate = result.after.fooling_rate if result.hardened else None
            return cls.of(result.before).model_copy(update={"hardened_rate": rate})
        return cls.model_validate(dict(result) | {"diagnostics": [each.code for each in result.diagnostics]})


class Pin(Record):
    kind: AssetKind
    name: str
    sha256: str | None = None
    """Of the upload that the name meant at submission; none for a hub model or another job's δ."""
    version: int | None = None


class _JobFields(Record):
    id: str
    status: Status
    spec: dict[str, Any]
    """With every default filled in."""
    inputs: list[Pin]
    progress: Progress | None
    error: Failure | None
    attempt: int
    resumed_from_step: int | None
    sweep_id: str | None
    gate_id: str | None = None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def processing(self) -> str:
        """What the scored images go through, in words to stand beside a rate; empty for nothing."""
        size = (self.spec.get("patch") or {}).get("size")
        patch = f"under a patch of {shown_size(size)}" if size else ""
        return f"{patch} {Processing(**self.spec['processing']).shown()}".strip()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def threat(self) -> str:
        """As in "at L∞ 10/255 after JPEG at quality 50"."""
        if self.spec.get("perturbation"):  # which has its own size
            return f"under a stored δ {Processing(**self.spec['processing']).shown()}".strip()
        return shown_goal(self.spec)

    @property
    def hardens(self) -> bool:
        return self.spec.get("harden") is not None

    @property
    def ended(self) -> bool:
        return self.status in ENDED


class ListedJob(_JobFields):
    result: Headline | None


class Job(_JobFields):
    result: Result | HardeningResult | None
    queue_position: int | None = None
    """Among the project's queued jobs, from 1."""
    notice: str | None = None
    """Why a queued job is not starting, if anything is wrong."""


class Event(Record):
    """The `data` of a server-sent event. Its name is `progress`, or else the job's new status."""

    status: Status
    progress: Progress | None = None
    points: list[CurvePoint] = []
    """Added to the curve. After a resume, they replace those from the same step on."""
    message: str | None = None


class Page[Item](Record):
    items: list[Item]
    next: str | None = None
    """Pass as `cursor` for the next page."""


class Asset(Record):
    name: str
    kind: AssetKind
    version: int = 1
    """Rises when the name is given to other content. Earlier versions are kept."""
    sha256: str
    """Of the upload. A model's own files have theirs under `files` in the summary."""
    size: int
    summary: dict[str, Any]
    """What was understood of it, and every part that is not used."""
    created_at: datetime


class Worker(Record):
    id: str
    device: str
    busy: bool
    job_id: str | None
    """Shown if the job is the caller's project's."""
    seen_at: datetime


class Caller(Record):
    name: str
    project: str
    role: Role


class TokenRequest(Strict):
    name: Name
    role: Role = "submit"


class NewToken(Caller):
    token: str
    """Shown once; the server keeps only its hash."""
