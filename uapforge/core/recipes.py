"""Recipes: named defaults for the one loop, from the model's shape and the budget, never from a name."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from uapforge.core import passes, runtime
from uapforge.core.setting import HOT_STEPS, Setting
from uapforge.core.task import Task
from uapforge.schemas.fields import LEVEL
from uapforge.schemas.options import LossName
from uapforge.schemas.spec import JobSpec

VERSION = 1
"""Raise it whenever a spec gives another δ than before: a gate compares only runs of one version."""
_TILE_FROM_SIDE = 128
_COSINE_FROM_CLASSES = 50
_POOL_BYTES = (64 * 2**20, 2**30)
_MOST_CROPS = 4096
_RACE_FROM = 2000
"""Gradient images, on large inputs."""
SMOKE_IMAGES = 200


@dataclass(frozen=True)
class Plan:
    """Up to three descents in a row, each with its own schedule: a trial, the main one, and a finish."""

    gradients: int
    """The budget, or under a time limit an estimate."""
    lead: Setting
    rivals: tuple[Setting, ...] = ()
    """Without any there is no trial, and `lead` is the main descent."""
    trial: float = 0
    """The share of the budget that `lead` gets before it is judged. Each rival gets as much work."""
    batch_size: int = 0
    """After a trial."""
    finish: Setting | None = None
    finish_from: float = 0.7

    def after_trial(self, winner: Setting) -> Setting:
        return replace(winner, batch_size=self.batch_size, step_size=0.4 * winner.step_size, hot=False)

    def only(self, **changes: Any) -> "Plan":
        """A single descent: the lead, with changes."""
        lead = replace(self.lead, batch_size=self.batch_size or self.lead.batch_size)
        return Plan(self.gradients, replace(lead, **changes))


def is_large(shape: tuple[int, int, int]) -> bool:
    return min(shape[1:]) >= _TILE_FROM_SIDE


def gradient_budget(spec: JobSpec, shape: tuple[int, int, int]) -> int | None:
    """None if only the clock ends the job."""
    models = 1 + len(spec.extra_models)
    if spec.smoke:
        return min(100 * 32 * models, spec.budget.gradients or 10**9)
    if spec.budget.gradients or spec.budget.seconds:
        return spec.budget.gradients
    if spec.recipe == "classic":
        return 3000 * 128 * models
    return default_gradients(spec, shape) * models


def default_gradients(spec: JobSpec, shape: tuple[int, int, int]) -> int:
    """Of `auto`, for one model."""
    slower = spec.target is not None or spec.min_psnr is not None
    return (4096 if is_large(shape) else 12288) * (2 if slower else 1)


def pool_size(spec: JobSpec, shape: tuple[int, int, int], on_gpu: bool) -> int:
    """How many fitting images to decode and hold: no more than the budget can use."""
    if spec.smoke:
        return SMOKE_IMAGES
    least, most = (size // math.prod(shape) for size in _POOL_BYTES)
    gradients = gradient_budget(spec, shape)
    if gradients and is_large(shape) and spec.recipe != "classic":
        least = 0  # decoding photos that no step draws would delay a short job
    usable = gradients or (spec.budget.seconds or 0) * (2000 if on_gpu else 60)
    return max(64, least, min(most, int(usable / 2)))


def plan(task: Task, gradients: int) -> Plan:
    spec = task.spec
    if spec.recipe == "classic":
        batch = min(128, max(8, gradients // 16)) if task.meter.paced_by_clock else 128
        views = min(len(task.images), gradients) if task.meter.paced_by_clock else len(task.images)
        chosen = Plan(gradients, Setting("cross_entropy", batch, 0.1, views, start="zero", stepper="sign"))
    else:
        chosen = (_for_large if is_large(task.shape) else _for_small)(task, gradients // len(task.networks))
    if spec.recipe == "transfer":
        chosen = chosen.only(augment=True)
    if spec.smoke:
        chosen = chosen.only(batch_size=32, start="noise" if spec.recipe != "classic" else "zero")
    if spec.start_from:  # a stored δ need not be a tile, and a full-sized step would undo it
        step = min(chosen.lead.step_size, 0.2)
        chosen = chosen.only(start="given", tile=0, crop=0, step_size=step, hot=False, saturation=1)
    chosen = _overridden(task, replace(chosen, gradients=gradients))
    return replace(chosen, lead=replace(chosen.lead, swells=_swells(task, chosen)))


def _swells(task: Task, chosen: Plan) -> bool:
    """The reward's weight suits only the cosine loss. A longer job finds a good basin by racing."""
    one_cnn = len(task.networks) == 1 and is_large(task.shape) and not _patch_size(task.networks[0])
    return one_cnn and chosen.gradients < _RACE_FROM and chosen.lead.hot and chosen.lead.loss == "cosine"


def _loss(task: Task) -> LossName:
    if task.goal.target is not None:
        return "cross_entropy"
    return "cosine" if task.classes >= _COSINE_FROM_CLASSES or task.spec.data_free else "margin"


def _other_loss(setting: Setting) -> Setting:
    return replace(setting, loss="cosine" if setting.loss == "margin" else "margin")


def _batch(task: Task, gradients: float, least: int) -> int:
    """Larger batches run faster, above all on a GPU, but δ needs its number of steps."""
    wanted = max(least, min(8, gradients / 64), gradients / (128 * max(8, least)))
    if task.meter.paced_by_clock:  # a step that is too short is mostly overhead
        rate = gradients / task.meter.most_seconds
        wanted = max(wanted, 0.002 * rate if task.images.is_cuda else min(16, 0.04 * rate))
    return min(int(wanted) // 4 * 4, 256 if task.images.is_cuda else 32)


def _raced(task: Task, gradients: int, least: int, lead: Setting, *rivals: Setting) -> Plan:
    trial = min(0.1, HOT_STEPS * lead.batch_size / gradients)
    first, *others = (
        replace(setting, batch_size=_batch(task, trial * gradients, least)) for setting in (lead, *rivals)
    )
    return Plan(gradients, first, tuple(others), trial, lead.batch_size)


def _for_small(task: Task, gradients: int) -> Plan:
    # A very short job could not recover the pattern that a large step undoes.
    step = 2 * min(1, gradients / 800)
    if task.constraint.is_box:  # nor could one under a tight L∞ bound, where good basins are few
        step *= min(1, max(0.3, task.constraint.peak / (10 * LEVEL))) ** 1.3
    lead = Setting(_loss(task), _batch(task, gradients, 16), step, max(256, gradients // 2), hot=True, saturation=2)
    if task.goal.target is not None:  # the last few images take many small steps
        return Plan(gradients, replace(lead, batch_size=lead.batch_size // 2, step_size=0.6 * step, gain=0.85))
    lead = replace(lead, start="pattern")
    if gradients < 8000:
        return Plan(gradients, lead)
    rivals = replace(lead, start="next_pattern"), replace(_other_loss(lead), start="noise")
    return _raced(task, gradients, 16, lead, *rivals)


def _for_large(task: Task, gradients: int) -> Plan:
    patch = _patch_size(task.networks[0])
    # Each view costs a clean pass, which a CNN against the clock had better spend on steps.
    views = max(32 if task.meter.paced_by_clock and not patch else 64, gradients // 3)
    whole = Setting(_loss(task), _batch(task, gradients, 4), 3.5, views, hot=True, gain=0.85, saturation=2)
    steps = gradients / max(8, whole.batch_size)  # smaller batches are too noisy to count in full
    if patch:  # a transformer's tile must span several patches
        tile, side = 3 * patch, 9 * patch
    elif steps < 64:  # so few steps can fit only a few unknowns
        tile, side = 16, 80 if steps < 32 else 96  # given more steps, δ learns to lean on a small crop's edges
    else:  # the stride of most CNNs' last layer
        tile, side = 32, 96 if gradients < _RACE_FROM else 128
    lead = replace(whole, tile=tile, crop=_crop(task, side), views=min(views, _MOST_CROPS))
    chosen = Plan(gradients, lead)
    if gradients >= _RACE_FROM:
        rivals = replace(lead, tile=2 * tile, crop=_crop(task, 5 * tile)), whole, _other_loss(lead)
        chosen = _raced(task, gradients, 4, lead, *rivals)
    # Crops are easier to fool than whole images, so a longer job ends on those.
    if patch and gradients >= 1000:  # a transformer tells places apart, so any tile holds it back
        return replace(chosen, finish=replace(whole, step_size=1, hot=False), finish_from=0.5)
    if gradients >= _RACE_FROM:
        loss = "mixed" if lead.loss == "cosine" else lead.loss
        return replace(chosen, finish=replace(whole, loss=loss, step_size=0.3, tile=2 * tile, hot=False))
    return chosen


def crop_saving(task: Task) -> float:
    """About how many of the views that a recipe starts on cost as much as one whole image."""
    if task.spec.recipe == "classic" or not is_large(task.shape):
        return 1
    return 2.5 if _patch_size(task.networks[0]) else 5


def _patch_size(network: nn.Module) -> int:
    """The side of the patches that the first layer cuts an image into, if it does."""
    kernel = next((t for t in (*network.parameters(), *network.buffers()) if t.ndim == 4 and len(t) > 1), None)
    return kernel.shape[-1] if kernel is not None and kernel.shape[1] <= 3 and kernel.shape[-1] >= 12 else 0


def _crop(task: Task, side: int) -> int:
    """`side`, or 0 if that saves nothing or some model needs its own input size."""
    image = passes.unit(task.images[:1])
    networks = task.networks + task.advisers
    return side if side < min(task.shape[1:]) and all(runtime.takes_crops(n, image, side) for n in networks) else 0


def _overridden(task: Task, chosen: Plan) -> Plan:
    given = task.spec.tuning.model_dump(
        include={"batch_size", "step_size", "loss", "tile", "crop", "augment"}, exclude_none=True
    )
    if not given:
        return chosen
    lead = chosen.only(**given).lead
    if lead.start == "zero" and lead.loss == "cosine":
        lead = replace(lead, start="noise")
    return Plan(chosen.gradients, replace(lead, crop=_crop(task, lead.crop) if lead.tile and lead.crop else 0))
