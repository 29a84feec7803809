"""A prior over δ itself: checkerboards and stripes, raced by forward passes alone.

Fine regular patterns fool many networks better than hundreds of gradient steps from noise. The
winner is where `auto` starts on small images, and the control that every δ has to beat.
"""

import math
from collections.abc import Callable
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
_FIELDS = (len(BANK), 6, 3)


def images_needed(passes: int) -> int:
    return sum(max(1, passes // len(_FIELDS) // field) for field in _FIELDS)


def race(losses: Callable[[list[Pattern], slice], Tensor], passes: int) -> list[Pattern]:
    """The finalists, best first, by successive halving within about `passes` forward images.

    `losses` gives one value a pattern and image, lower being better, for a slice of `images_needed` images.
    """
    totals, start = dict.fromkeys(BANK, 0.0), 0
    for field in _FIELDS:
        rows = slice(start, start := start + max(1, passes // len(_FIELDS) // field))
        runners = sorted(totals, key=totals.__getitem__)[:field]
        sums = losses(runners, rows).sum(1).tolist()
        totals = {pattern: totals[pattern] + more for pattern, more in zip(runners, sums, strict=True)}
    return sorted(totals, key=totals.__getitem__)
