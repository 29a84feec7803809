"""Fits δ from start to finish, or from a checkpoint on."""

import math
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uapforge.core import packing, passes, recipes, state
from uapforge.core.descent import Descent
from uapforge.core.opening import open_descent
from uapforge.core.recipes import Plan
from uapforge.core.setting import Setting
from uapforge.core.task import Task
from uapforge.core.tracker import Tracker
from uapforge.core.watcher import Watcher

_CHECKPOINT_FORMAT = 2


@dataclass(frozen=True)
class Fit:
    delta: Tensor
    descent: Descent
    tracker: Tracker
    plan: dict[str, Any]
    """What was chosen, for the result."""


@packing.keeping()
def fit(task: Task, validation: Tensor, start: Tensor | None, watcher: Watcher, checkpoint: bytes | None) -> Fit:
    saved = state.loads(checkpoint) if checkpoint else {}
    resumed = saved.get("format") == _CHECKPOINT_FORMAT  # after an upgrade, a job may start again
    meter = task.meter
    meter.most_gradients = recipes.gradient_budget(task.spec, task.shape) or math.inf
    meter.most_seconds = task.spec.budget.seconds or math.inf
    gradients, meter.paced_by_clock = saved["pace"] if resumed else _pace(task)
    plan = recipes.plan(task, gradients)
    tracker = Tracker(task, validation, gradients, watcher)
    if resumed:
        descent, race = Descent(task, Setting(**saved["setting"]), torch.zeros(task.shape), 0), saved["race"]
        for part, name in ((descent, "descent"), (tracker, "tracker"), (meter, "meter")):
            part.restore(saved[name])
    else:
        descent, race = open_descent(task, plan, tracker, start)

    def snapshot() -> bytes:
        parts = {"descent": descent.snapshot(), "tracker": tracker.snapshot(), "meter": meter.snapshot()}
        choices = {
            "pace": (gradients, meter.paced_by_clock),
            "setting": asdict(descent.setting),
            "race": race,
        }
        return state.dumps({"format": _CHECKPOINT_FORMAT, **parts, **choices})

    if plan.finish and not tracker.finish_from and not tracker.reached:
        tracker.follow(descent, plan.finish_from, snapshot)
        if not tracker.reached and meter.affordable(1, 0):
            finish = replace(plan.finish, tile=plan.finish.tile and 2 * descent.setting.tile)  # a rival's, if it won
            descent, tracker.finish_from = Descent(task, finish, descent.whole(), task.spec.seed), len(tracker.rows)
    if not tracker.reached:
        tracker.follow(descent, 1, snapshot)
    delta = tracker.best if task.spec.stop_at and len(tracker.best) else descent.whole()
    return Fit(delta, descent, tracker, _described(task, plan, descent, race))


def _pace(task: Task) -> tuple[int, bool]:
    """The gradient images to plan for, and whether the clock is what will end the job."""
    meter = task.meter
    if meter.most_seconds == math.inf:
        return int(meter.most_gradients), False
    on_cpu, on_gpu = (1, 64) if recipes.is_large(task.shape) else (16, 512)
    sample = task.images[: on_gpu if task.images.is_cuda else on_cpu]
    # The first pass of a shape prepares its kernels. Preflight has done that for a single image.
    for _ in range(1 if len(sample) == 1 else 2):
        began = time.perf_counter()
        passes.forward(task.networks[0], sample, meter).cpu()
    # A step costs about three forward passes with its clean one.
    each = (time.perf_counter() - began) / len(sample) * 3.2
    affordable = int(meter.most_seconds / each * recipes.crop_saving(task)) + 1
    if task.images.is_cuda:  # so that a worker's jobs share batch shapes, each of which cuDNN has to plan for
        affordable = 2 ** round(math.log2(affordable))
    if affordable > 3 * meter.most_gradients:
        return int(meter.most_gradients), False
    return int(min(affordable, meter.most_gradients)), True


def _described(task: Task, plan: Plan, descent: Descent, race: list[dict[str, Any]]) -> dict[str, Any]:
    return asdict(descent.setting) | {
        "gradients": plan.gradients,
        "views": descent.views.count,
        "fitting_images": min(descent.views.count, len(task.images)),
        "micro_batch": min(descent.objective.chunks.size, descent.setting.batch_size),
        "precision": str(task.networks[0].dtype).removeprefix("torch."),
        "cuda_graph": bool(descent.objective.graph and descent.objective.graph.captured),
        "threads": torch.get_num_threads(),
        "race": race,
    }
