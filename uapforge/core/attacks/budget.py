"""How much of its images and seconds an attack has spent."""

from dataclasses import dataclass, replace

import numpy as np

from uapforge.core.cost import CostCounter

DOUBLINGS = 2
"""The most, of a budget that follows progress."""


@dataclass(frozen=True)
class Budget:
    cost: CostCounter
    in_queries: bool
    """It counts images through a forward pass, as a search has no others. If not, it counts gradient images."""
    most_images: float
    most_seconds: float
    """Either may be infinite."""
    planned: int
    """`most_images`, or an estimate of how many fit in `most_seconds`."""
    paced_by_clock: bool
    """Otherwise the clock can only cut the job short, and never shapes its steps."""
    pass_seconds: float
    """Of one image's forward pass, if the clock paces the job."""
    follows_progress: bool = False
    """Nobody chose `most_images`, so a job may stop short of it, or go on to a multiple of it."""

    @property
    def used(self) -> int:
        return self.cost.forward_images if self.in_queries else self.cost.gradient_images

    @property
    def spent(self) -> float:
        """As a share, which passes 1 only if the budget follows progress."""
        by_clock = self.cost.seconds / self.most_seconds if self.paced_by_clock else 0
        return min(self.most_spent, max(self.used / self.most_images, by_clock))

    @property
    def most_spent(self) -> float:
        return 2.0**DOUBLINGS if self.follows_progress else 1.0

    @property
    def fraction(self) -> float:
        """For a progress bar, which must not run backward when the budget doubles."""
        return (
            float(np.interp(self.spent, (0, 1, self.most_spent), (0, 0.8, 1))) if self.follows_progress else self.spent
        )

    def affordable(self, images: int, step_seconds: float = 0) -> int:
        """How many of `images` the next step may take, if it lasts that long."""
        if self.cost.seconds + step_seconds / 2 > self.most_seconds:
            return 0
        return int(max(0, min(images, self.most_spent * self.most_images - self.used)))

    def leaving(self, passes: int) -> "Budget":
        """Less what that many forward passes will take at the end."""
        images, seconds = self.most_images - passes * self.in_queries, self.most_seconds - passes * self.pass_seconds
        return replace(self, most_images=max(1, images), most_seconds=max(seconds, self.most_seconds / 2))
