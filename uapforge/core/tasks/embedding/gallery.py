"""Searches among clean embeddings, and what they show. All embeddings are N×D, of length 1."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from uapforge.core.tasks.task import Flags, Labels
from uapforge.schemas.results import Retrieval, Spread

Floats = NDArray[np.float32]
_COSINES_AT_ONCE = 2**24
_MOST_PAIRED = 1000
"""Images, whose pairs are enough for percentiles."""


def nearest(queries: Floats, gallery: Floats, others: bool = False) -> tuple[NDArray[np.int64], Floats]:
    """Each query's best match, and their cosine. With `others`, query i is of image i, which it may not find."""
    found, cosines, block = [], [], max(1, _COSINES_AT_ONCE // len(gallery))
    for start in range(0, len(queries), block):
        similarities = queries[start : start + block] @ gallery.T
        if others:
            np.fill_diagonal(similarities[:, start : start + block], -np.inf)
        found.append(similarities.argmax(1))
        cosines.append(similarities.max(1))
    return np.concatenate(found), np.concatenate(cosines)


def to_own(clean: Floats, after: Floats) -> Floats:
    cosines: Floats = (clean * after).sum(1)
    return cosines


def between_others(gallery: Floats) -> Floats:
    """The cosine of each pair of different images."""
    some = gallery[:_MOST_PAIRED]
    cosines: Floats = (some @ some.T)[np.triu_indices(len(some), 1)]
    return cosines


@dataclass(frozen=True)
class Neighbours:
    """Nearest-neighbour accuracy, which counts only images whose label another has too."""

    right: Flags
    counted: Flags
    chance: float

    @classmethod
    def of(cls, queries: Floats, gallery: Floats, labels: Labels | None) -> "Neighbours | None":
        if labels is None or not (counted := (mates := np.bincount(labels)[labels] - 1) > 0).any():
            return None
        right = labels[nearest(queries, gallery, others=True)[0]] == labels
        return cls(right, counted, float(mates[counted].mean() / (len(labels) - 1)))

    @property
    def images(self) -> int:
        return int(self.counted.sum())

    @property
    def accuracy(self) -> float:
        return float(self.right[self.counted].mean())


def retrieval(clean: Floats, after: Floats, threshold: float | None) -> Retrieval:
    several = len(clean) > 1
    return Retrieval(
        gallery=len(clean),
        dimensions=clean.shape[1],
        threshold=threshold,
        to_own=_spread(to_own(clean, after)),
        to_nearest=_spread(nearest(clean, clean, others=True)[1]) if several else None,
        to_others=_spread(between_others(clean)) if several else None,
    )


def _spread(cosines: Floats) -> Spread:
    low, median, high = np.percentile(cosines, (5, 50, 95)).tolist()
    return Spread(low=low, median=median, high=high)
