"""Checkerboards and stripes, ranked by forward passes alone.

Fine regular patterns fool many networks better than hundreds of gradient steps from noise. The
best is where `auto` starts on small images, and the control that every δ has to beat.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Pattern:
    down: float
    across: float
    """Half-cycles a pixel: 1 alternates at every pixel, 0 is constant."""
    coloured: bool = False

    @property
    def name(self) -> str:
        periods = "×".join(f"{2 / rate:.3g}" if rate else "∞" for rate in (self.down, self.across))
        return f"{'green-magenta' if self.coloured else 'grey'} wave of period {periods} px"

    def signs(self, shape: tuple[int, int, int]) -> Tensor:
        channels, height, width = shape
        phase = self.down * torch.arange(height)[:, None] + self.across * torch.arange(width)
        colour = torch.tensor([1.0, -1.0 if self.coloured else 1.0, 1.0])[:channels]
        return torch.cos(math.pi * phase + 0.3).sign() * colour[:, None, None]


BANK = (
    Pattern(1, 1),
    Pattern(0, 1),
    Pattern(1, 0),
    Pattern(1 / 2, 1),
    Pattern(1, 1 / 2),
    Pattern(3 / 4, 3 / 4),
    Pattern(2 / 3, 2 / 3),
    Pattern(1 / 2, 1 / 2),
    Pattern(1 / 2, 1 / 2, coloured=True),
    Pattern(1 / 4, 1 / 4, coloured=True),
    Pattern(1 / 4, 1 / 4),
    Pattern(0, 1 / 3, coloured=True),
)
_LATER_ROUNDS = (6, 3)
"""How many patterns go on."""


def _rounds(patterns: int, passes: int) -> list[tuple[int, int]]:
    """Of each, how many patterns it tries and on how many images."""
    counts = (patterns, *_LATER_ROUNDS)
    return [(count, max(1, passes // len(counts) // count)) for count in counts]


def images_needed(patterns: int, passes: int) -> int:
    return sum(images for _, images in _rounds(patterns, passes))


def rank(names: Collection[str], losses: Callable[[list[str], slice], Tensor], passes: int) -> list[str]:
    """The last round's patterns, best first, by successive halving within about `passes` forward images.

    `losses` gives one value a pattern and image, lower being better, for a slice of `images_needed` images.
    """
    totals, start = dict.fromkeys(names, 0.0), 0
    for count, images in _rounds(len(names), passes):
        rows = slice(start, start := start + images)
        best = sorted(totals, key=totals.__getitem__)[:count]
        sums = losses(best, rows).sum(1).tolist()
        totals = {name: totals[name] + more for name, more in zip(best, sums, strict=True)}
    return sorted(totals, key=totals.__getitem__)
