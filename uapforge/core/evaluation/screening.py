"""The float32 model's answers for less: a bfloat16 copy answers first, and the model decides every near tie."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from uapforge.core.tasks.task import Answers, Task
from uapforge.datasets.decoded import Rows

Outputs = Callable[[Rows], Tensor]
FEWEST_IMAGES = 128
_ALWAYS_CONFIRMED = 32
_MARGIN = 4
"""Times the largest error that the copy has made in an answer's lead, on any image that both have seen."""
_MOST_NEAR_TIES = 0.4
"""As a share. The copy takes about half the model's time, so with more it would save none."""
_BLOCK = 256


def screened(task: Task, count: int, rough: Outputs, exact: Outputs) -> Answers | None:
    """None if the first images show that the copy is too rough. Only `Task.fooled` and the like may read these."""
    first = np.arange(_ALWAYS_CONFIRMED)
    answers, leads = _rough_answers(task, rough, first)
    error = _confirm(task, exact, first, answers, leads)
    if (leads <= _MARGIN * error).mean() > _MOST_NEAR_TIES:
        return None
    more_answers, more_leads = _rough_answers(task, rough, np.arange(len(first), count))
    answers, leads = np.concatenate([answers, more_answers]), np.concatenate([leads, more_leads])
    unconfirmed = np.arange(count) >= len(first)
    while len(rows := np.flatnonzero(unconfirmed & (leads <= _MARGIN * error))[:_BLOCK]):
        error, unconfirmed[rows] = max(error, _confirm(task, exact, rows, answers, leads)), False
    return answers


def _rough_answers(task: Task, rough: Outputs, rows: Rows) -> tuple[Answers, NDArray[np.float32]]:
    """With their leads. An image whose outputs overflow is a tie."""
    answers, leads = [], []
    for block in np.array_split(rows, -(-len(rows) // _BLOCK)):
        outputs = rough(block)
        outputs = outputs.where(outputs.isfinite().all(1, keepdim=True), 0)
        answers.append(task.answers(outputs))
        leads.append(task.lead(outputs, answers[-1]).cpu().numpy())
    return np.concatenate(answers), np.concatenate(leads)


def _confirm(task: Task, exact: Outputs, rows: Rows, answers: Answers, leads: NDArray[np.float32]) -> float:
    """Puts the model's own into `answers`, and gives the largest error of `leads`."""
    outputs = exact(rows)
    error = np.abs(task.lead(outputs, answers[rows]).cpu().numpy() - leads[rows]).max()
    answers[rows] = task.answers(outputs)
    return float(error)
