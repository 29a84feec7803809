"""Intervals for rates and their differences, of 95% unless stated."""

import math
from collections.abc import Sequence
from statistics import NormalDist

Z = 1.959964
Interval = tuple[float, float]


def wilson(rate: float, count: int, confidence: float = 0.95) -> Interval:
    """Stays inside [0, 1] and keeps its width at rates of 0 and 1."""
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centre = (rate + z**2 / (2 * count)) / (1 + z**2 / count)
    half = z * math.sqrt(rate * (1 - rate) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half))


def paired_variance(differences: Sequence[float]) -> float:
    """Variance of the mean of per-image differences in [-1, 1].

    Half an image is added in each direction (Agresti and Min 2005), so that a few images which
    happen to agree do not give an interval of no width.
    """
    count = len(differences) + 2
    mean = sum(differences) / count
    return ((sum(d * d for d in differences) + 1) / count - mean**2) / count
