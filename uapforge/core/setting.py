"""One way to descend, and how it changes from the first step to the last."""

from dataclasses import dataclass
from typing import Literal

from uapforge.schemas.options import LossName

HOT_STEPS = 200
_HOT_GAIN = 1.75
_SWELL, _SWELL_STEPS = 3, 32
_PLAIN_EVERY = 4
"""So that the curve, which is made of plain steps alone, goes on growing."""


@dataclass(frozen=True)
class Dials:
    """For one step."""

    step_size: float
    gain: float
    """The gradient is taken at this multiple of δ."""
    softness: float
    swell: float
    """The reward for the log energy of the pooled features, beside the loss."""

    @property
    def plain(self) -> bool:
        """Whether the step's losses and answers are those of δ itself, and so may be reported."""
        return self.gain == 1 and not self.softness


@dataclass(frozen=True)
class Setting:
    loss: LossName
    batch_size: int
    step_size: float
    """At first, as a multiple of the bound."""
    views: int
    tile: int = 0
    crop: int = 0
    start: Literal["zero", "noise", "pattern", "next_pattern", "given"] = "noise"
    stepper: Literal["adam", "sign"] = "adam"
    """Adam's step shrinks to almost nothing; the sign step stays as it is."""
    augment: bool = False
    hot: bool = False
    """The first steps see an oversized δ and a soft loss. More images then pull the same way, so that a small batch
    shows the direction that serves all, and δ does not settle in the first basin that it meets."""
    swells: bool = False
    """The first steps also reward strong features, for as long as δ does make them stronger than the image's own."""
    gain: float = 1
    """Once cool. Under 1, images that δ only just fools go on teaching it."""
    saturation: float = 1
    """δ is multiplied by this and clipped on delivery: the best δ under L∞ lies in a corner, and noise keeps it out."""

    def dials(self, step: int, progress: float) -> Dials:
        """`step` and `progress` count from the start of this descent."""
        step_size = self.step_size * (max(0.02, (1 - progress) ** 1.5) if self.stepper == "adam" else 1)
        swell = _SWELL * max(0, 1 - max(progress, step / _SWELL_STEPS)) * self.swells
        if step % _PLAIN_EVERY == 0:
            return Dials(step_size, 1, 0, swell)
        softness = max(0, 1 - step / HOT_STEPS) * self.hot
        heat = min(softness, max(0, 1 - 2 * progress))
        return Dials(step_size, self.gain + (_HOT_GAIN - self.gain) * heat, softness, swell)
