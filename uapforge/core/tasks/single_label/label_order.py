"""Tells labels that are numbered in another order than the model's classes from a model that is often wrong."""

import numpy as np
from numpy.typing import NDArray

from uapforge.datasets.classes import Classes
from uapforge.errors import sample_of

Indices = NDArray[np.int64]
_GAIN = 0.05
_FEWEST_IMAGES = 5
"""Of a label, for its commonest answer to mean anything."""


def other_order(answers: Indices, labels: Indices, classes: Classes) -> str | None:
    """The mapping from labels to classes that would fit, in words; None if there is none."""
    own = np.arange(classes.count)
    alphabetical = np.array(sorted(range(classes.count), key=lambda index: classes.name(index).casefold()))
    mappings = {
        "the labels number the classes in alphabetical order": alphabetical,
        "the model has the classes in alphabetical order": alphabetical.argsort(),
        "the labels count from 1": (own - 1) % classes.count,
        "the labels are in another order than the model's classes": _by_votes(answers, labels, own),
    }
    scores = {cause: float((mapping[labels] == answers).mean()) for cause, mapping in mappings.items()}
    cause = next(cause for cause, score in scores.items() if score > max(scores.values()) - 0.01)
    mapping = mappings[cause]
    moved = mapping[labels] != labels
    gain = scores[cause] - (answers == labels).mean()
    if gain < _GAIN or (mapping[labels] == answers)[moved].mean() <= 0.5 or moved.sum() < 2 * _FEWEST_IMAGES:
        return None
    pairs = (f"{label} → {mapping[label]} ({classes.name(mapping[label])})" for label in np.unique(labels[moved]))
    return f"It seems that {cause}: with the mapping {sample_of(pairs, 12)}, {scores[cause]:.1%} would be right"


def _by_votes(answers: Indices, labels: Indices, own: Indices) -> Indices:
    """Each label that is hardly ever answered goes to its commonest answer, unless two would then be one."""
    mapping = own.copy()
    for label in np.flatnonzero(np.bincount(labels) >= _FEWEST_IMAGES):
        if ((votes := answers[labels == label]) == label).mean() < 0.2:
            mapping[label] = np.bincount(votes).argmax()
    present = np.unique(labels)
    return mapping if len(np.unique(mapping[present])) == len(present) else own
