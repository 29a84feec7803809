"""Stops a job whose low fooling rate would come from its set-up, before any budget is spent.

What counts as a fault in the answers is the task's to say.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from uapforge.core.cost import CostCounter
from uapforge.core.evaluation.split import Split, Subset
from uapforge.core.models.probes import agree
from uapforge.core.problem import is_large
from uapforge.core.runtime import batching
from uapforge.core.tasks.task import Answers, Goal, Labels, Task
from uapforge.errors import InputError, SetupError

_MOST_IMAGES = 128


@dataclass(frozen=True)
class Findings:
    goal: Goal
    """With the temperature of this model's clean outputs."""
    varies: bool
    """The model gave two outputs for one input."""


def check(tasks: Sequence[Task], split: Split, cost: CostCounter) -> Findings:
    """Every attacked model, on each real dataset. The findings are the first model's, on the scored images."""
    fitting, subsets = split.fitting, [split.scored]
    if len(fitting) and not fitting.synthetic and fitting.images is not split.scored.images:
        subsets.append(fitting)
    for task in tasks:
        # Labels settle a doubt, since the checks below fail unless the answers agree with them.
        if (doubt := task.unconfirmed()) and all(subset.labels(task) is None for subset in subsets):
            raise InputError(f"{doubt}; or give images with labels, which would confirm it", "task")
    found = [_check_model(task, split.scored, cost) for task in tasks]
    for task, subset in itertools.product(tasks, subsets[1:]):
        _check_sample(task, subset, cost)
    return found[0]


def check_answers(task: Task, clean: Answers, labels: Labels | None) -> None:
    if fault := task.fault(clean, labels):
        raise SetupError(fault)


def _check_model(task: Task, subset: Subset, cost: CostCounter) -> Findings:
    outputs = _check_sample(task, subset, cost)
    again = batching.forward(task.model.reference, subset[:1].pixels(task.model.device), cost)
    return Findings(task.goal(outputs), varies=not agree(again, outputs[:1]))


def _check_sample(task: Task, subset: Subset, cost: CostCounter) -> Tensor:
    """Looks at a few images, and at more only while something seems wrong. Gives their outputs."""
    model, labels = task.model, subset.labels(task)
    outputs = torch.empty(0, model.classes.count, device=model.device)
    for count in (6 if is_large(model.shape) else 32, 32, _MOST_IMAGES):
        if len(fresh := subset[len(outputs) : count].pixels(model.device)):
            outputs = torch.cat([outputs, batching.forward(model.reference, fresh, cost)])
        answers, known = task.answers(outputs), None if labels is None else labels[: len(outputs)]
        task.check_outputs(outputs)
        if subset.synthetic or not task.fault(answers, known, strict=True):
            break
    else:
        check_answers(task, answers, known)
    return outputs
