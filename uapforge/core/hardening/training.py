"""The training loop: a copy of the model learns from the original, on images under the pool's δ."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from uapforge.core.cost import CostCounter
from uapforge.core.evaluation.split import Subset
from uapforge.core.hardening import distillation, head
from uapforge.core.hardening.augmentation import augmented
from uapforge.core.hardening.muon import Muon
from uapforge.core.hardening.pool import Pool
from uapforge.core.models.classifier import Classifier
from uapforge.core.problem import is_large
from uapforge.core.runtime import batching
from uapforge.core.runtime.fast_network import FastNetwork, accelerate
from uapforge.core.runtime.module_copies import sharing_weights, trainable_copy
from uapforge.core.snapshots import Stateful
from uapforge.core.threats.processing import process_with_gradients
from uapforge.core.threats.threat import Shape, Threat
from uapforge.errors import SetupError
from uapforge.schemas.options import Budget, Hardening, Processing
from uapforge.schemas.results import CurvePoint

_WARM_UP = 0.05
_TRAINED = 2 / 3
"""The share of the weight tensors, from the first. The others hold what the model knows."""
_LASTING_SCALE = 1.25
"""A large δ that chases a moving model falls well short of one that an attack fits at leisure."""
_CROP = 128
_POINTS, _MOST_STEPS_A_POINT = 100, 50
_FOR_SMALL, _FOR_LARGE = (40_000, 32, 0.011), (4096, 16, 0.004)
"""Gradient images, batch size and learning rate. A model of photos has usually seen far more than it is hardened on,
and so is moved less."""


@dataclass(frozen=True)
class Plan:
    gradients: int | None
    seconds: float | None
    """At least one of the two is set."""
    batch_size: int
    learning_rate: float
    """A step's size, as a share of each layer's weights."""
    clean_weight: float

    @classmethod
    def of(cls, shape: Shape, budget: Budget, options: Hardening) -> "Plan":
        usual, batch_size, learning_rate = _FOR_LARGE if is_large(shape) else _FOR_SMALL
        gradients = budget.gradients or (None if budget.seconds else usual)
        return cls(gradients, budget.seconds, batch_size, options.learning_rate or learning_rate, options.clean_weight)


class Training(Stateful):
    """The earliest layers move most, as they can remove δ. The copy trains in evaluation mode, as it will run."""

    STATE = ("student", "optimizer", "pool", "generator", "cost", "steps", "rows")

    def __init__(
        self, plan: Plan, original: Classifier, threat: Threat, images: Subset, processing: Processing, seed: int
    ) -> None:
        self.plan, self.images, self.processing, self.device = plan, images, processing, original.device
        probes = batching.to_float(images[:4].pixels(self.device))
        self.teacher, self.student = accelerate(original, probes, None), trainable_copy(original.reference)
        self.layers = distillation.matched_layers(self.student, probes)
        plain = FastNetwork(original.name, self.student, probes[:1], {})
        self.crop = _CROP if min(threat.shape[1:]) > _CROP and plain.takes_crops(_CROP) else 0
        every = list(self.student.parameters())
        trained = [weight.requires_grad_() for weight in every[: math.ceil(_TRAINED * len(every))]]
        self.optimizer = Muon(trained, [math.exp(-position / len(trained)) for position in range(len(trained))])
        self.pool = Pool(threat, self.device, seed, _LASTING_SCALE)
        self.generator = torch.Generator().manual_seed(seed)
        self.chunks = batching.Chunks(
            batching.chunk_size((self.crop,) * 2 if self.crop else threat.shape[1:], probes.is_cuda)
        )
        self.cost, self.steps, self.rows = CostCounter(), 0, list[dict[str, float]]()

    @property
    def spent(self) -> float:
        of_gradients = self.cost.gradient_images / (self.plan.gradients or math.inf)
        return min(1, max(of_gradients, self.cost.seconds / (self.plan.seconds or math.inf)))

    def run(self) -> Iterator[CurvePoint]:
        """To the end of the budget. The state is whole at each point."""
        pending: list[Tensor] = []
        spent = self.spent
        while spent < 1 or not self.steps:
            pending.append(self._step())
            earlier, spent = spent, self.spent
            if int(_POINTS * spent) > int(_POINTS * earlier) or spent == 1 or len(pending) == _MOST_STEPS_A_POINT:
                yield self._point(torch.cat(pending))
                pending = []

    def finish(self) -> dict[str, Tensor]:
        """Once it has run: refits the head, for a small part of the cost, and gives the network's weights."""
        images, size = self.images[: self.cost.gradient_images // 12 + 1], self.chunks.size

        def batches() -> Iterator[Tensor]:
            for start in range(0, len(images), size):
                clean = batching.to_float(images[start : start + size].pixels(self.device))
                self.cost.count(forward=2 * len(clean))
                yield process_with_gradients(clean, self.processing)

        head.refit(self.student, sharing_weights(self.teacher.module), batches())  # other threads may run the teacher
        return {key: tensor.cpu() for key, tensor in self.student.get_submodule("network").state_dict().items()}

    def draw(self, count: int) -> Subset:
        return self.images[torch.randint(len(self.images), (count,), generator=self.generator).numpy()]

    def _step(self) -> Tensor:
        """Gives each image's loss, and whether its answer is not the original's."""
        count = int(min(self.plan.batch_size, (self.plan.gradients or math.inf) - self.cost.gradient_images))
        images = augmented(batching.to_float(self.draw(count).pixels(self.device)), self.crop, self.generator)
        began = self.spent
        measures = torch.cat(self.chunks.map(partial(self._backward, images), count))
        self.cost.count(forward=count, gradient=count)
        along = (began + self.spent) / 2
        self.optimizer.step(self.plan.learning_rate * min(along / _WARM_UP, (1 - along) / (1 - _WARM_UP)))
        self.pool.step()
        self.steps += 1
        return measures

    @torch.enable_grad()
    def _backward(self, batch: Tensor, rows: slice) -> Tensor:
        with torch.no_grad(), distillation.outputs_of(self.teacher.module, self.layers) as taught_maps:
            taught = self.teacher(process_with_gradients(batch[rows], self.processing))
        perturbed = self.pool.perturb(batch[rows])
        weights = torch.where((perturbed == batch[rows]).flatten(1).all(1), self.plan.clean_weight, 1)
        images = process_with_gradients(perturbed, self.processing)
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=self.teacher.module.dtype == torch.bfloat16),
            distillation.outputs_of(self.student, self.layers) as maps,
        ):
            outputs = self.student(images)
        losses = distillation.losses(outputs, taught, maps, taught_maps)
        torch.autograd.backward((weights * losses).sum() / len(batch))
        return torch.stack([losses.detach(), outputs.argmax(1) != taught.argmax(1)], 1)

    def _point(self, measures: Tensor) -> CurvePoint:
        loss, rate = measures.mean(0).tolist()
        if not math.isfinite(loss):
            raise SetupError("the model collapsed in training, as its loss is not finite; lower harden.learning_rate")
        work = {"gradient_images": self.cost.gradient_images, "forward_images": self.cost.forward_images}
        self.rows.append(work | {"step": self.steps, "seconds": self.cost.seconds, "loss": loss, "fooling_rate": rate})
        return CurvePoint.model_validate(self.rows[-1])
