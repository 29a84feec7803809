"""How much of its images and seconds an attack has spent."""

from dataclasses import dataclass, replace

from uapforge.core.cost import CostCounter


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

    @property
    def used(self) -> int:
        return self.cost.forward_images if self.in_queries else self.cost.gradient_images

    @property
    def spent(self) -> float:
        """As a share."""
        by_clock = self.cost.seconds / self.most_seconds if self.paced_by_clock else 0
        return min(1.0, max(self.used / self.most_images, by_clock))

    def affordable(self, images: int, step_seconds: float = 0) -> int:
        """How many of `images` the next step may take, if it lasts that long."""
        if self.cost.seconds + step_seconds / 2 > self.most_seconds:
            return 0
        return int(max(0, min(images, self.most_images - self.used)))

    def leaving(self, passes: int) -> "Budget":
        """Less what that many forward passes will take at the end."""
        images, seconds = self.most_images - passes * self.in_queries, self.most_seconds - passes * self.pass_seconds
        return replace(self, most_images=max(1, images), most_seconds=max(seconds, self.most_seconds / 2))
