"""What a job gives back. Rates are fractions; norms are on the [0, 1] pixel scale."""

import csv
import io
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from uapforge.schemas.fields import Reference
from uapforge.schemas.options import Processing

if TYPE_CHECKING:  # NumPy would slow the start of every command
    from uapforge.files.perturbations import Delta

ScoredOn = Literal["held_out", "dataset", "synthetic"]
StopReason = Literal["budget", "stop_at", "evaluated"]
GradientSource = Literal["model", "straight_through", "fit_on", "search"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Cost(Record):
    forward_images: int
    """Images through a forward pass alone: preflight, clean answers, priors, trials, validation."""
    gradient_images: int
    """Images through a forward and a backward pass. A crop counts as an image."""
    seconds: float
    """From the model and decoded images in memory to the final δ."""
    loading_seconds: float
    scoring_seconds: float


class Controls(Record):
    """Fooling rates that need no optimizer, at the same bound, on a subsample of the scored images."""

    images: int
    delta: float
    """δ itself on that subsample."""
    noise: float
    pattern: float
    """The best of a bank of checkerboards and stripes."""
    pattern_name: str
    self_flip: float
    """How often the model changes its answer with no δ at all."""


class PerImage(Record):
    """Projected gradient descent with a δ for each image, at the same bound, on a subsample of the scored images."""

    fooling_rate: float
    images: int


class ClassRate(Record):
    label: int
    name: str
    images: int
    rate: float


class Decile(Record):
    mean_entropy: float
    images: int
    rate: float


class Breakdown(Record):
    by_class: list[ClassRate]
    """Fooling rate by label, or by clean answer where there are no labels."""
    pushed_toward: list[ClassRate]
    """The commonest new answers; `rate` is their share of the fooled images."""
    by_entropy: list[Decile]
    """Fooling rate by decile of clean entropy, surest first."""
    calibration_error: float | None
    """Expected calibration error on clean images, over 15 bins."""


class Diagnostic(Record):
    code: str
    message: str
    remedy: str

    @classmethod
    def of(cls, code: str, message: str, remedy: str) -> "Diagnostic":
        return cls(code=code, message=message, remedy=remedy)


class Source(Record):
    """The job that made a δ."""

    models: dict[Reference, str]
    """The hash of each model that it was fitted on, by name."""
    processing: Processing
    finished: bool
    """False if that job was cancelled, or still running."""


class Origin(Source):
    """Travels with a δ, so that no later score takes its fitting images for held-out ones."""

    images: Annotated[str, Field(pattern="^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$")] = ""
    """The first eight bytes of the hash of each image that it was fitted or validated on, in base64."""
    all_images: bool = False
    """False if it may have seen others too, as when it started from a δ of unknown origin."""
    held_out: str | None = None
    """Where `images` were not kept: the hash of scored images that it is known not to have seen."""
    delta: str | None = None
    """SHA-256 of the δ that this is about, as .npy."""


class Provenance(Record):
    spec: dict[str, Any]
    """With every default filled in."""
    plan: dict[str, Any]
    """What the recipe chose, and the trials that chose it. The keys are for reading, and change with the recipe."""
    fallbacks: dict[str, dict[str, str]] = {}
    """For each model that δ was fitted with, the speed tricks that it went without, and why."""
    hashes: dict[str, str]
    """SHA-256 of each model's weights with its preprocessing, each dataset's pixels, the scored images and δ."""
    files: dict[str, dict[str, str]] = {}
    """For each model, the SHA-256 of the files that its owner ships, as `sha256sum` gives it."""
    datasets: dict[str, dict[str, Any]] = {}
    """What was understood of each, as in the reply to an upload."""
    recipe_version: int = 1
    """Rises whenever a spec gives another δ than before."""
    default_gradients: int | None = None
    """The budget of the default attack on this model and threat."""
    reused: bool = False
    """The result is that of an identical earlier job, whose cost it shows."""
    versions: dict[str, str]
    device: str


class Scores(Record):
    """What evaluation finds."""

    fooling_rate: float
    """The share of scored images whose answer δ changes. A lower bound on weakness."""
    ci95: tuple[float, float]
    """Wilson interval over the choice of images; the optimizer's seed adds its own spread."""
    images: int
    scored_on: ScoredOn
    """`held_out` only if δ is known not to have been fitted on any of them."""
    classes: int | None = None
    perturbation: Source | None = None
    """Of the stored δ that was scored or started from, if that is known."""
    error_rate: float | None
    clean_accuracy: float | None
    perturbed_accuracy: float | None
    targeted_success: float | None
    """The share sent to the target, among images neither labelled nor already answered as the target."""
    targeted_images: int | None = None
    """How many those are."""
    extra_models: dict[str, float]
    """The fooling rate of each of `extra_models`."""
    linf: float
    l2: float
    psnr_db: float
    stop_reason: StopReason
    gradients_from: GradientSource | None = None
    """The model's own, the same passed straight through its rounding, another model's, or forward passes alone."""
    loss_fell: bool | None
    """Whether the loss in the last quarter of the first descent was below that of its first tenth."""
    late_gain: float | None
    """Rise of the batches' rate from the third to the last quarter of the last descent; null under 16 steps."""
    controls: Controls
    per_image: PerImage | None = None
    """Where δ fools under half of the images: what an attack on each image alone does."""
    breakdown: Breakdown
    diagnostics: list[Diagnostic]

    def has(self, code: str) -> bool:
        return any(diagnostic.code == code for diagnostic in self.diagnostics)


class Result(Scores):
    cost: Cost
    provenance: Provenance


class CurvePoint(Record):
    step: int
    gradient_images: int
    forward_images: int
    """Without those of the validation split, which only watches."""
    seconds: float
    loss: float
    fooling_rate: float
    """On the fitting batches since the last point; toward the target, if there is one. Not held out."""
    validation_rate: float | None = None

    @property
    def passes(self) -> int:
        return self.forward_images + self.gradient_images


class Example(Record):
    """A scored image before and after δ, as base64 PNG."""

    clean_png: str
    perturbed_png: str
    clean_answer: str
    perturbed_answer: str


class Evidence(Record):
    """One `0` or `1` a scored image, for paired tests; and pictures, for people."""

    fooled: str
    sent_to_target: str | None = None
    """With `-` for an image that does not count, being of the target already."""
    correct_clean: str | None
    correct_perturbed: str | None
    examples: list[Example]


@dataclass(frozen=True)
class Outcome:
    """All that a finished job leaves."""

    delta: "Delta"
    result: Result
    curve: list[CurvePoint]
    evidence: Evidence
    origin: Origin | None = None


def curve_csv(curve: list[CurvePoint]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(CurvePoint.model_fields), lineterminator="\n")
    writer.writeheader()
    writer.writerows(point.model_dump() for point in curve)
    return text.getvalue()
