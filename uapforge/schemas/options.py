"""The blocks of a job spec. Each goes as it is to the part of a job that it is about."""

from typing import Annotated, Literal

from pydantic import Field

from uapforge.schemas.fields import Count, Range, Reference, Share, Strict, one_or_two, shown_range

PriorName = Literal[
    "uniform",
    "entropy",
    "margin",
    "confidence",
    "boundary",
    "history",
    "hybrid",
    "ensemble",
    "mc_dropout",
    "surrogate",
]
LossName = Literal["cosine", "margin", "mixed", "cross_entropy"]
RecipeName = Literal["auto", "classic", "transfer"]
Norm = Literal["linf", "l2"]
_Scale = Annotated[float, Field(ge=0.05, le=4)]
_Quality = Annotated[int, Field(ge=1, le=100)]


class Prior(Strict):
    """How much each fitting image weighs when a batch is drawn."""

    type: PriorName = "uniform"
    """Which score ranks the images."""
    topk_ratio: Share = 1.0
    """Draw only from this top share by score. 0.25 under `classic`; `uniform` always keeps all."""
    weight_cap: Annotated[float, Field(ge=1)] = 10.0
    """No weight is above this many times the mean."""
    refresh_every: Count | None = None
    """Score again under the current δ every so many steps."""
    subset: Count | None = None
    """Fit on this many images only: equal numbers from each class, preferring middling entropy."""
    weighting: Literal["sampling", "gradient"] = "sampling"
    """`gradient` draws uniformly and weights each image's loss by its prior."""
    models: Annotated[tuple[Reference, ...], Field(max_length=8)] = ()
    """For `ensemble`: models whose entropy is averaged with that of the attacked ones."""
    passes: Annotated[int, Field(ge=2, le=100)] = 10
    """For `mc_dropout`: dropout passes an image."""


class Budget(Strict):
    """The job ends at whichever limit comes first. With none, the recipe sets `gradients`."""

    gradients: Count | None = None
    """Images through a backward pass."""
    queries: Annotated[int, Field(ge=1000, le=10**9)] | None = None
    """Images through a forward pass, for a search without gradients. Given without `gradients`, it asks for one."""
    seconds: Annotated[float, Field(gt=0, le=10**6)] | None = None
    """Time as `cost.seconds` counts it. A job under this limit does not repeat exactly."""


class Tuning(Strict):
    """Overrides for what the recipe would choose."""

    batch_size: Annotated[int, Field(ge=1, le=8192)] | None = None
    """Images a step."""
    micro_batch: Count | None = None
    """Images a backward pass; a step's gradient is accumulated. Halves by itself when memory runs out."""
    step_size: Annotated[float, Field(gt=0, le=100)] | None = None
    """As a multiple of ξ; for a patch, of half the pixel range."""
    loss: LossName | None = None
    """What the step lowers."""
    tile: Annotated[int, Field(ge=0, le=8192)] | None = None
    """δ repeats a tile of this many pixels a side; 0 for none."""
    crop: Annotated[int, Field(ge=0, le=8192)] | None = None
    """The tile or patch is fitted on crops of this many pixels a side; 0 for whole images."""
    augment: bool | None = None
    """Has no effect. To fit δ over a range of scales, use `processing`."""
    precision: Literal["float32", "bfloat16"] | None = None
    """Of the fitting passes. Scoring is always in float32."""
    update_on_cpu: bool = False
    """Keep δ and its optimizer state off the GPU."""


class Hardening(Strict):
    """What a hardened copy may lose, and how it learns."""

    max_accuracy_loss: Annotated[float, Field(ge=0, le=1)] = 0.02
    """How far accuracy on the clean held-out images may fall. 0.02 is 2 points."""
    max_changed_answers: Annotated[float, Field(ge=0, le=1)] = 0.1
    """Without labels: the share of clean held-out images that the copy may answer otherwise than the original."""
    clean_weight: Annotated[float, Field(ge=0, le=100)] = 1.5
    """How much a clean image counts beside a perturbed one. More keeps more accuracy, and gains less robustness."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """A step's size, as a share of each layer's weights. The result's `plan` shows the default."""


class Processing(Strict):
    """What happens to every image, clean or perturbed, before the model sees it. δ is fitted and scored through it."""

    resize: Annotated[Range[_Scale], one_or_two("0.05 to 4")] | None = None
    """Scale by this factor, and back to the model's input size. With `[least, most]`, each image gets its own."""
    bit_depth: Annotated[int, Field(ge=1, le=8)] | None = None
    """Keep this many bits a channel."""
    jpeg_quality: Annotated[Range[_Quality], one_or_two("1 to 100")] | None = None
    """Save as JPEG at this quality, and read back. It may be a range too."""

    def shown(self) -> str:
        """As in "after JPEG at quality 50"; empty if there is none."""
        steps = (
            self.resize and f"resizing by {shown_range(self.resize)}",
            self.bit_depth and f"reducing to {self.bit_depth} bits",
            self.jpeg_quality and f"JPEG at quality {shown_range(self.jpeg_quality)}",
        )
        done = " and ".join(step for step in steps if step)
        return done and f"after {done}"
