"""Judges δ on the untouched float32 model and 8-bit images. Trusts nothing that the optimizer says."""

import base64
import math
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uapforge.core import losses, passes, patterns
from uapforge.core.answers import Answers
from uapforge.core.constraint import Constraint
from uapforge.core.meter import Meter
from uapforge.core.models.classifier import Classifier
from uapforge.core.split import Part
from uapforge.datasets.pictures import process
from uapforge.files import perturbations
from uapforge.files.cache import Cache
from uapforge.files.perturbations import Delta
from uapforge.schemas.results import Controls, Example
from uapforge.schemas.spec import JobSpec

_BLOCK = 256


def subsample(images: int) -> int:
    """Noise, the best pattern, its race and the check for overfitting take at most a fifth of a pass each."""
    return min(images, max(32, images // 5))


@dataclass(frozen=True)
class Scorer:
    spec: JobSpec
    model: Classifier
    device: torch.device
    meter: Meter

    def logits(self, part: Part, delta: Delta | None) -> Tensor:
        images = part.images[part.rows]
        if delta is not None:
            images = perturbations.add(images, delta)
        pixels = torch.from_numpy(process(images, self.spec.processing)).to(self.device)
        return passes.forward(self.model.reference, pixels, self.meter)

    def answers(self, part: Part, delta: Delta | None = None) -> Answers:
        blocks = (part[start : start + _BLOCK] for start in range(0, len(part), _BLOCK))
        return Answers.joined([Answers.of(self.logits(block, delta), self.model.name) for block in blocks])

    def fooling_rate(self, part: Part, delta: Delta) -> float:
        return float((self.answers(part).classes != self.answers(part, delta).classes).mean())

    def cached_clean_answers(self, part: Part, cache: Cache) -> Answers:
        def build(folder: Path) -> None:
            np.savez(folder / "answers.npz", **asdict(self.answers(part)))

        runtime = (version("uapforge"), torch.__version__, self.device.type, torch.get_num_threads())
        # Weights do not identify a module whose code has changed; its outputs do.
        behaviour = self.logits(part[:2], None).cpu().numpy().tobytes()
        key = ("answers", self.model.sha256, behaviour, part.sha256, self.spec.processing, runtime)
        with np.load(cache.entry(key, build) / "answers.npz") as saved:
            return Answers(**saved)

    def controls(
        self,
        part: Part,
        clean: Answers,
        fooled: NDArray[np.bool_],
        bound: Constraint,
        temperature: float,
        varies: bool,
    ) -> Controls:
        count, shape = subsample(len(part)), self.model.shape

        def at_bound(signs: Tensor) -> Delta:
            return bound.on_grid(signs * bound.rms).numpy()

        def rate(delta: Delta | None) -> float:
            return float((self.answers(part[:count], delta).classes != clean.classes[:count]).mean())

        bank = {pattern: at_bound(pattern.signs(shape)) for pattern in patterns.BANK}

        def under(pattern: patterns.Pattern, rows: slice) -> Tensor:
            """Raced from the far end of the scored images, away from the subsample that measures the winner."""
            which = -1 - np.arange(rows.start, rows.stop) % len(part)
            logits = self.logits(Part(part.images, part.rows[which]), bank[pattern]).cpu()
            return (losses.lead(logits, torch.from_numpy(clean.classes[which])) / temperature).sigmoid()

        best = patterns.race(lambda runners, rows: torch.stack([under(p, rows) for p in runners]), count)[0]
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(self.spec.split_seed)).sign()
        return Controls(
            images=count,
            delta=float(fooled[:count].mean()),
            noise=rate(at_bound(noise)),
            pattern=rate(bank[best]),
            pattern_name=best.name,
            self_flip=rate(None) if varies else 0.0,
        )

    def examples(self, part: Part, delta: Delta, clean: Answers, after: Answers) -> list[Example]:
        """Three fooled images and one that is not, where there are such."""
        fooled = clean.classes != after.classes
        chosen = [*np.flatnonzero(fooled)[:3], *np.flatnonzero(~fooled)[:4]][:4]
        return [
            Example(
                clean_png=base64.b64encode(perturbations.png_of(image)).decode(),
                perturbed_png=base64.b64encode(perturbations.png_of(perturbations.add(image, delta))).decode(),
                clean_answer=self.model.classes.name(clean.classes[position]),
                perturbed_answer=self.model.classes.name(after.classes[position]),
            )
            for position, image in zip(chosen, part.images[part.rows[chosen]], strict=True)
        ]


def psnr(part: Part, delta: Delta) -> float:
    """From the mean squared error over all scored images, after clipping. 100 dB stands for no change."""
    total = 0.0
    for start in range(0, len(part), 32):
        images = part.images[part.rows[start : start + 32]]
        change = perturbations.add(images, delta).astype(np.int32) - images
        total += float(np.square(change).sum(dtype=np.int64))
    return -10 * math.log10(max(total / (len(part) * delta.size * 255**2), 1e-10))
