"""The one optimisation loop: projected gradient descent on one δ, over batches that a prior chooses.

Images differ in how much their gradient helps δ. A prior is a cheap score that ranks them, such as the entropy of the
model's answer, so that the budget of gradients goes to the useful ones. `gradient.py` builds each descent from a
recipe, and `portfolio.py` orders them: short trials of different starts, and then the best of those again.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from uapforge.core.attacks.objective import Objective
from uapforge.core.attacks.schedule import Schedule, Step
from uapforge.core.attacks.search import Search
from uapforge.core.optimizers import Optimizer
from uapforge.core.priors.sampler import Sampler
from uapforge.core.snapshots import Stateful
from uapforge.core.threats.threat import Threat


@dataclass(frozen=True)
class StepResult:
    step: Step
    losses: Tensor
    margins: Tensor
    """Of each image in the batch, before the step: negative if it was fooled."""
    movement: Tensor
    """The mean change of δ's entries, as a share of the threat's scale."""


@dataclass
class Descent(Stateful):
    STATE = ("delta", "schedule", "sampler", "objective", "optimizer")
    """What a checkpoint keeps."""

    delta: Tensor
    """C×H×W, or a smaller tile that repeats over the image."""
    schedule: Schedule
    """Each step's size, and when the budget ends them."""
    sampler: Sampler
    """Draws fitting images in proportion to the prior's scores."""
    objective: Objective | Search
    """The task's loss on the attacked models: the lower, the nearer the images are to being fooled."""
    optimizer: Optimizer
    """Adam, or the gradient's sign."""
    threat: Threat
    """Which δ are allowed. Its `scale` is the size of a typical entry at the bound: ξ, under L∞."""

    def run(self, until: float) -> Iterator[StepResult]:
        """Step until that share of the job's budget is spent."""
        for step in self.schedule.until(until):
            batch = self.sampler.draw(step.batch_size, self.delta)  # a prior may score the images again under δ
            gradient, losses, margins = self.objective.gradient(self.delta, batch, step)
            update = step.size * self.threat.scale * self.optimizer.direction(gradient)
            before, self.delta = self.delta, self.threat.project(self.delta - update)
            self.sampler.observe(batch, margins)  # or learn which of them are fooled already
            yield StepResult(step, losses, margins, (self.delta - before).abs().mean() / self.threat.scale)

    def delivered(self) -> Tensor:
        """δ as the job would hand it over now, in 8 bits."""
        return self.threat.quantise(self.delta)
