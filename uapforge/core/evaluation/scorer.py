"""Runs the untouched float32 model on 8-bit images. Trusts nothing that an attack says."""

import base64
import io
import math
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
import torch
from torch import Tensor

from uapforge.core.cost import CostCounter
from uapforge.core.evaluation.split import Subset
from uapforge.core.models.classifier import Classifier
from uapforge.core.runtime import batching
from uapforge.core.runtime.precision import exact_float32
from uapforge.core.tasks.task import Answers, Task
from uapforge.core.threats.processing import process
from uapforge.core.threats.threat import Threat
from uapforge.files.cache import Cache
from uapforge.files.perturbations import Delta, png_of
from uapforge.schemas.options import Processing
from uapforge.schemas.results import Example

_BLOCK = 256


@exact_float32()
def behaviour_of(model: Classifier, subset: Subset, cost: CostCounter) -> bytes:
    """Weights do not identify a module whose code has changed; its outputs do."""
    return batching.forward(model.reference, subset[:2].pixels(model.device), cost).cpu().numpy().tobytes()


@dataclass(frozen=True)
class Scorer:
    task: Task
    threat: Threat
    processing: Processing
    cache: Cache
    cost: CostCounter

    def outputs(self, subset: Subset, delta: Delta | None) -> Tensor:
        model, images = self.task.model, subset.images[subset.rows]
        if delta is not None:
            images = self.threat.apply_8bit(images, delta, subset.rows)
        pixels = torch.from_numpy(process(images, self.processing, subset.rows)).to(model.device)
        return batching.forward(model.reference, pixels, self.cost)

    def answers(self, subset: Subset, delta: Delta | None = None) -> Answers:
        blocks = (subset[start : start + _BLOCK] for start in range(0, len(subset), _BLOCK))
        return np.concatenate([self.task.answers(self.outputs(block, delta)) for block in blocks])

    def fooling_rate(self, subset: Subset, delta: Delta) -> float:
        clean = self.answers(subset)
        return float(self.task.among(clean).fooled(clean, self.answers(subset, delta)).mean())

    def attacked_rate(self, subset: Subset, delta: Delta) -> float:
        """The share sent to the target if there is one, or else fooled."""
        clean, after = self.answers(subset), self.answers(subset, delta)
        task = self.task.among(clean)
        sent = task.compare(clean, after, None).targeted_success
        return float(task.fooled(clean, after).mean()) if sent is None else sent

    def cached_clean_answers(self, subset: Subset) -> Answers:
        def encoded() -> bytes:
            np.save(buffer := io.BytesIO(), self.answers(subset))
            return buffer.getvalue()

        answers: Answers = np.load(io.BytesIO(self.cache.value(("answers", self.identity(subset)), encoded)))
        return answers

    def identity(self, subset: Subset) -> object:
        """All that the answers on these images depend on, for a key in the cache."""
        model = self.task.model
        runtime = (version("uapforge"), torch.__version__, model.device.type, torch.get_num_threads())
        record = self.task.answers(torch.zeros(1, model.classes.count)).dtype, self.task.rule
        return model.sha256, behaviour_of(model, subset, self.cost), record, subset.sha256, self.processing, runtime

    def examples(self, subset: Subset, delta: Delta, clean: Answers, after: Answers) -> list[Example]:
        """Three fooled images and one that is not, where there are such."""
        fooled = self.task.fooled(clean, after)
        chosen = [*np.flatnonzero(fooled)[:3], *np.flatnonzero(~fooled)[:4]][:4]
        images = subset.images[subset.rows[chosen]]
        perturbed = self.threat.apply_8bit(images, delta, subset.rows[chosen])
        return [
            Example(
                clean_png=base64.b64encode(png_of(image)).decode(),
                perturbed_png=base64.b64encode(png_of(changed)).decode(),
                clean_answer=self.task.describe(clean[position]),
                perturbed_answer=self.task.describe(after[position]),
            )
            for position, image, changed in zip(chosen, images, perturbed, strict=True)
        ]

    def psnr(self, subset: Subset, delta: Delta) -> float:
        """From the mean squared error over all scored images, after clipping. 100 dB stands for no change."""
        total = 0.0
        for start in range(0, len(subset), 32):
            images = subset.images[rows := subset.rows[start : start + 32]]
            change = self.threat.apply_8bit(images, delta, rows).astype(np.int32) - images
            total += float(np.square(change).sum(dtype=np.int64))
        return -10 * math.log10(max(total / (len(subset) * math.prod(self.task.model.shape) * 255**2), 1e-10))
