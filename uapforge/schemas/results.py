"""What a job gives back. Rates are fractions; norms are on the [0, 1] pixel scale."""

import csv
import io
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from uapforge.schemas.fields import Reference
from uapforge.schemas.options import Processing
from uapforge.schemas.patch import Patch
from uapforge.schemas.tasks import TaskName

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
    """The best of a bank of checkerboards and stripes; beside a patch, a grey one."""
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
    """Of a single-label classifier. It is empty for other tasks."""

    by_class: list[ClassRate] = []
    """Fooling rate by label, or by clean answer where there are no labels."""
    pushed_toward: list[ClassRate] = []
    """The commonest new answers; `rate` is their share of the fooled images."""
    by_entropy: list[Decile] = []
    """Fooling rate by decile of clean entropy, surest first."""
    calibration_error: float | None = None
    """Expected calibration error on clean images, over 15 bins."""


class TagRates(Record):
    label: int
    name: str
    threshold: float
    images: int
    """That have the tag without δ."""
    added: float | None
    """The share of the other images that δ gives it to; null if there are none."""
    removed: float | None
    """The share of those images that δ takes it from; null if there are none."""


class F1(Record):
    micro: float
    """Over all pairs of an image and a tag."""
    macro: float
    """The mean over the tags that some image is labelled with."""


class Tagging(Record):
    """Of a multi-label model."""

    by_tag: list[TagRates]
    clean_f1: F1 | None
    perturbed_f1: F1 | None
    """Null without labels."""


class Spread(Record):
    """The 5th, 50th and 95th percentiles of some cosines."""

    low: float
    median: float
    high: float


class Retrieval(Record):
    """Of an embedding model. The gallery is the scored images' clean embeddings."""

    gallery: int
    dimensions: int
    threshold: float | None
    """If null, an image is fooled when its own clean embedding is not the nearest."""
    to_own: Spread
    """Between each image's perturbed and clean embeddings."""
    to_nearest: Spread | None
    """Between each clean embedding and the nearest other; null for a gallery of one."""
    to_others: Spread | None
    """Between the clean embeddings of different images."""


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
    patch: Patch | None = None
    """What it was fitted under, if δ is a patch."""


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
    task: TaskName = "single_label"
    classes: int | None = None
    """Of a single-label classifier."""
    perturbation: Source | None = None
    """Of the stored δ that was scored or started from, if that is known."""
    error_rate: float | None
    clean_accuracy: float | None
    perturbed_accuracy: float | None
    """For tags, the share with exactly the right ones. For embeddings, with the label of the nearest other image."""
    accuracy_images: int | None = None
    """How many images those rest on. Of embeddings, only those count whose label another scored image has."""
    targeted_success: float | None
    """The share sent to the target, among images neither labelled nor already answered as the target."""
    targeted_images: int | None = None
    """How many those are."""
    extra_models: dict[str, float]
    """The fooling rate of each of `extra_models`."""
    linf: float | None = None
    l2: float | None = None
    """Null for a patch."""
    patch_area: float | None = None
    """The share of an image that a patch covers, before any scaling."""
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
    breakdown: Breakdown = Breakdown()
    tagging: Tagging | None = None
    retrieval: Retrieval | None = None
    diagnostics: list[Diagnostic]

    def has(self, code: str) -> bool:
        return any(diagnostic.code == code for diagnostic in self.diagnostics)


class Result(Scores):
    cost: Cost
    provenance: Provenance

    @property
    def patch(self) -> Patch | None:
        """As it was scored, with its size in pixels."""
        return Patch(**given) if (given := self.provenance.spec.get("patch")) else None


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
    """With `-` for an image that accuracy leaves out."""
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
