"""What the benchmarks share: the data, a scorer of their own, and where results go."""

import argparse
import functools
import json
import os
import statistics
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from uapforge.core.inputs import load_dataset, load_model
from uapforge.core.runtime.devices import choose_device
from uapforge.core.runtime.precision import exact_float32
from uapforge.core.threats.processing import process
from uapforge.datasets.decoded import Decoded
from uapforge.files import onnx_files
from uapforge.schemas.model_config import Description
from uapforge.schemas.options import Processing
from uapforge.settings import Settings

RESULTS = Path(__file__).parent / "results"
PICTURES = Path(__file__).parents[1] / "docs/images"
CIFAR_MEAN = (0.4914, 0.4822, 0.4465)
ONNX = {
    "cifar10-resnet20-int8": ("models/cifar10-resnet20-int8.onnx", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "cifar10-resnet4b-pgd": ("models/cifar10-resnet4b-pgd.onnx", CIFAR_MEAN, (0.2471, 0.2435, 0.2616)),
    "cifar10-vit": ("cases/models/vit-opset9.onnx", CIFAR_MEAN, (0.2023, 0.1994, 0.2010)),
    "five-tags": ("cases/models/five-tags.onnx", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
"""File, mean and std."""


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--data", type=Path, default=Path("../shared"), help="see docs/benchmarks.md for its layout")
    arguments.add_argument("--seeds", type=int, default=3)
    arguments.add_argument("--processes", type=int, default=os.cpu_count(), help="for runs that are not timed")
    return arguments


def model_reference(data, name):
    if name not in ONNX:
        return name if "/" in name else str(data / "models" / name)
    file, mean, std = ONNX[name]
    described = Description({"mean": mean, "std": std}, task="multi_label" if name == "five-tags" else "single_label")
    return Settings().cache().files(ONNX[name], lambda new: onnx_files.convert(data / file, new, described), str)


@dataclass
class Arena:
    """A model with its fitting and held-out images, as N×C×H×W uint8."""

    reference: str
    network: torch.nn.Module
    fitting: np.ndarray
    held_out: np.ndarray
    labels: np.ndarray | None = None
    """Of the fitting images, on CIFAR-10."""
    processing: Processing = field(default_factory=Processing)

    @classmethod
    def of(cls, data, name, held_out, fine_tuned=None):
        cache, reference = Settings().cache(), str(fine_tuned or model_reference(data, name))
        model = load_model(reference, None if "/" in name and not fine_tuned else Path(reference), cache)
        model.to(choose_device(Settings().device))

        def shuffled(path):
            dataset = load_dataset(data / "data" / path, cache)
            order = np.random.default_rng(0).permutation(len(dataset))
            return Decoded(dataset, model.transform, cache)[order], np.array(dataset.indices)[order]

        if "/" in name:
            photos, _ = shuffled("nips2017")
            return cls(reference, model.reference, photos[300:], photos[:held_out])
        (fitting, labels), (test, _) = shuffled("cifar10-train.npz"), shuffled("cifar10-test.npz")
        return cls(reference, model.reference, fitting, test[:held_out], labels)

    @property
    def device(self):
        return self.network.mean.device

    @functools.cached_property
    def clean(self):
        return self.answers(None)

    def perturbed(self, delta, count):
        levels = (torch.as_tensor(delta).cpu().numpy() * 255).round().astype(np.int16)
        return (self.held_out[:count] + levels).clip(0, 255).astype(np.uint8)

    def read(self, outputs):
        return outputs.argmax(1)

    def fooled(self, answers):
        return answers != self.clean[: len(answers)]

    @torch.no_grad()
    @exact_float32()
    def answers(self, delta, count=None):
        images = self.held_out[:count] if delta is None else self.perturbed(delta, count)
        batches = torch.from_numpy(process(images, self.processing, np.arange(len(images)))).split(
            100 if self.device.type == "cuda" else 64 if images.shape[-1] < 64 else 8
        )
        return torch.cat([self.read(self.network(batch.to(self.device) / 255)).cpu() for batch in batches])

    def fooling_rate(self, delta, count=None):
        return float(self.fooled(self.answers(delta, count)).float().mean())

    def best_rate(self, deltas):
        """Of the five that do best on a tenth of the images. Choosing on held-out images favours them."""
        ranked = sorted(deltas, key=lambda delta: self.fooling_rate(delta, len(self.held_out) // 10))
        return max(map(self.fooling_rate, ranked[-5:]))


class TagArena(Arena):
    def read(self, outputs):
        return outputs > 0

    def fooled(self, answers):
        return super().fooled(answers).any(1)


class EmbeddingArena(Arena):
    def read(self, outputs):
        return torch.nn.functional.normalize(outputs)

    def fooled(self, answers):
        return (answers @ self.clean.T).argmax(1) != torch.arange(len(answers))


@dataclass
class PatchArena(Arena):
    target: int | None = None

    def perturbed(self, delta, count):
        images, side = self.held_out[:count].copy(), delta.shape[-1]
        corners = np.random.default_rng(0).integers(images.shape[-1] - side + 1, size=(len(images), 2))
        for image, (top, left) in zip(images, corners, strict=True):
            image[:, top : top + side, left : left + side] = (torch.as_tensor(delta).cpu().numpy() * 255).round()
        return images

    def fooled(self, answers):
        if self.target is None:
            return super().fooled(answers)
        return (answers == self.target)[self.clean[: len(answers)] != self.target]


class Log:
    """Runs as JSON lines. One that is there is not run again; delete the file to start afresh."""

    def __init__(self, name):
        RESULTS.mkdir(exist_ok=True)
        self.file = RESULTS / f"{name}.jsonl"

    def rows(self, **key):
        lines = self.file.read_text().splitlines() if self.file.exists() else []
        return [row for row in map(json.loads, lines) if key.items() <= row.items()]

    def complete(self, keys, run, count):
        """For runs that are not timed: one a core, on a thread each, finish sooner than one after another."""
        with ProcessPoolExecutor(count, get_context("spawn"), torch.set_num_threads, [1]) as processes:
            for done in as_completed([processes.submit(run, key) for key in keys if not self.rows(**key)]):
                self.add(done.result())

    def add(self, row):
        with self.file.open("a") as file:
            print(json.dumps(row), file=file)
        print(row, flush=True)


def mean_and_spread(rates):
    """In percent."""
    spread = f" ± {100 * statistics.stdev(rates):.1f}" if len(rates) > 1 else ""
    return f"{100 * statistics.fmean(rates):.1f}{spread}" if rates else "not run"


def markdown(header, rows):
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in (header, ["---"] * len(header), *rows))
