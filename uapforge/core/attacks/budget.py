"""How much of its gradients and seconds an attack has spent."""

from dataclasses import dataclass

from uapforge.core.cost import CostCounter


@dataclass(frozen=True)
class Budget:
    cost: CostCounter
    most_gradients: float
    most_seconds: float
    """Either may be infinite."""
    planned_gradients: int
    """`most_gradients`, or an estimate of how many fit in `most_seconds`."""
    paced_by_clock: bool
    """Otherwise the clock can only cut the job short, and never shapes its steps."""

    @property
    def spent(self) -> float:
        """As a share."""
        by_clock = self.cost.seconds / self.most_seconds if self.paced_by_clock else 0
        return min(1.0, max(self.cost.gradient_images / self.most_gradients, by_clock))

    def affordable(self, images: int, step_seconds: float = 0) -> int:
        """How many of `images` the next step may take, if it lasts that long."""
        if self.cost.seconds + step_seconds / 2 > self.most_seconds and self.cost.gradient_images:
            return 0
        return int(max(0, min(images, self.most_gradients - self.cost.gradient_images)))
