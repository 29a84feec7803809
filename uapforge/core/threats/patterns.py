"""Checkerboards and stripes, ranked by forward passes alone.

Fine regular patterns fool many networks better than hundreds of gradient steps from noise. The
best is one of `auto`'s starts and candidates, and the control that every δ has to beat.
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
    """Half-cycles a pixel: 1 alternates at every pixel, 0 is constant. A negative `across` slants the other way."""
    coloured: bool = False

    @property
    def name(self) -> str:
        rates = {"down": self.down, "across" if self.across > 0 else "leftward": abs(self.across)}
        periods = " and ".join(f"{2 / rate:.3g} px {way}" for way, rate in rates.items() if rate)
        colour = "green-magenta" if self.coloured else "grey"
        return f"{colour} wave that repeats every {periods}" if periods else f"even {colour} shift"

    def signs(self, shape: tuple[int, int, int]) -> Tensor:
        channels, height, width = shape
        phase = self.down * torch.arange(height)[:, None] + self.across * torch.arange(width)
        colour = torch.tensor([1.0, -1.0 if self.coloured else 1.0, 1.0])[:channels]
        return torch.cos(math.pi * phase + 0.3).sign() * colour[:, None, None]


_LIKELIEST = (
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
_PERIOD_OF_EIGHT = (
    Pattern(down / 4, across / 4, coloured)
    for coloured in (False, True)
    for down in range(5)
    for across in range(-3 if down % 4 else 0, 5)
)
BANK = tuple(dict.fromkeys((*_LIKELIEST, *_PERIOD_OF_EIGHT)))


def at_random(shape: tuple[int, int, int], generator: torch.Generator) -> Tensor:
    """The signs of a wave of any direction, phase and colour. Half of them have a period that divides 8 px."""
    rates, phase = 2 * torch.rand(2, generator=generator) - 1, torch.randint(8, (2,), generator=generator)
    down, across = ((4 * rates).round() / 4 if torch.rand((), generator=generator) < 0.5 else rates).tolist()
    colour = torch.randn(shape[0], 1, 1, generator=generator).sign()
    return Pattern(down, across).signs(shape).roll(phase.tolist(), (1, 2)) * colour


def affordable(passes: int) -> int:
    """How many of the bank `rank` can tell apart with that many forward images."""
    return len(BANK) if passes >= 12 * len(BANK) else len(_LIKELIEST)


def rank(names: Collection[str], losses: Callable[[str, slice], Tensor], passes: int) -> list[str]:
    """The last round's patterns, best first, by successive halving within about `passes` forward images.

    `losses` gives a pattern's values on a slice of some endless row of images, lower being better.
    """
    if len(names) == 1:
        return [*names]
    totals, start, counts = dict.fromkeys(names, 0.0), 0, (len(names), max(6, len(names) // 4), 3)
    for count in counts:
        rows = slice(start, start := start + max(1, passes // len(counts) // count))
        best = sorted(totals, key=totals.__getitem__)[:count]
        totals = {name: totals[name] + float(losses(name, rows).sum()) for name in best}
    return sorted(totals, key=totals.__getitem__)
