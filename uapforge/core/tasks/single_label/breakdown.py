"""The fooling rate by class and by entropy, and where δ sends the images."""

import numpy as np
from numpy.typing import NDArray

from uapforge.core.tasks.task import Answers
from uapforge.datasets.classes import Classes
from uapforge.schemas.results import Breakdown, ClassRate, Decile


def breakdown(clean: Answers, after: Answers, labels: NDArray[np.int64] | None, classes: Classes) -> Breakdown:
    fooled = clean["class"] != after["class"]
    groups = clean["class"] if labels is None else labels
    sizes, hits = np.bincount(groups), np.bincount(groups, fooled)
    pushed = np.bincount(after["class"][fooled])

    def row(label: np.integer, images: np.integer, rate: float) -> ClassRate:
        return ClassRate(label=int(label), name=classes.name(int(label)), images=int(images), rate=rate)

    deciles = [rows for rows in np.array_split(clean["entropy"].argsort(kind="stable"), 10) if len(rows)]
    return Breakdown(
        by_class=[row(label, sizes[label], hits[label] / sizes[label]) for label in np.flatnonzero(sizes)],
        pushed_toward=[
            row(label, pushed[label], pushed[label] / fooled.sum())
            for label in np.argsort(-pushed, kind="stable")[:10]
            if pushed[label]
        ],
        by_entropy=[
            Decile(mean_entropy=clean["entropy"][rows].mean(), images=len(rows), rate=fooled[rows].mean())
            for rows in deciles
        ],
        calibration_error=None if labels is None else calibration_error(clean["confidence"], clean["class"] == labels),
    )


def calibration_error(confidence: NDArray[np.float32], correct: NDArray[np.bool_]) -> float:
    bins = np.minimum((confidence * 15).astype(int), 14)
    return float(np.abs(np.bincount(bins, confidence) - np.bincount(bins, correct)).sum() / len(correct))
