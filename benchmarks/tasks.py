"""What the benchmarks share: the data, a scorer of their own, and where results go."""

import argparse
import json
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from uapforge.core.inputs import load_dataset, load_model
from uapforge.core.runtime.devices import choose_device
from uapforge.core.runtime.precision import exact_float32
from uapforge.datasets.decoded import Decoded
from uapforge.settings import Settings

RESULTS = Path(__file__).parent / "results"
PICTURES = Path(__file__).parents[1] / "docs/images"


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--data", type=Path, default=Path("../shared"), help="see docs/benchmarks.md for its layout")
    arguments.add_argument("--seeds", type=int, default=3)
    return arguments


def model_reference(data, name):
    return name if "/" in name else str(data / "models" / name)


@dataclass
class Arena:
    """A model with its fitting and held-out images, as N×C×H×W uint8."""

    reference: str
    network: torch.nn.Module
    fitting: np.ndarray
    held_out: np.ndarray

    @classmethod
    def of(cls, data, name, held_out):
        cache, reference = Settings().cache(), model_reference(data, name)
        model = load_model(reference, None if "/" in name else Path(reference), cache)
        model.to(choose_device(Settings().device))

        def images(path):
            dataset = load_dataset(data / "data" / path, cache)
            return Decoded(dataset, model.transform, cache)[np.random.default_rng(0).permutation(len(dataset))]

        if "/" in name:
            photos = images("nips2017")
            return cls(reference, model.reference, photos[300:], photos[:held_out])
        return cls(reference, model.reference, images("cifar10-train.npz"), images("cifar10-test.npz")[:held_out])

    def __post_init__(self):
        self.clean = self.answers(0)

    @torch.no_grad()
    @exact_float32()
    def answers(self, delta):
        device = self.network.mean.device
        levels = (torch.as_tensor(delta, device=device) * 255).round()
        batches = torch.from_numpy(self.held_out).split(
            100 if device.type == "cuda" else 64 if self.held_out.shape[-1] < 64 else 8
        )
        return torch.cat([self.network((x.to(device) + levels).clamp(0, 255) / 255).argmax(1).cpu() for x in batches])

    def fooling_rate(self, delta):
        return float((self.answers(delta) != self.clean).float().mean())


class Log:
    """Runs as JSON lines. One that is there is not run again; delete the file to start afresh."""

    def __init__(self, name):
        RESULTS.mkdir(exist_ok=True)
        self.file = RESULTS / f"{name}.jsonl"

    def rows(self, **key):
        lines = self.file.read_text().splitlines() if self.file.exists() else []
        return [row for row in map(json.loads, lines) if key.items() <= row.items()]

    def complete(self, keys, run):
        """For runs that are not timed: one a core, on a thread each, finish sooner than one after another."""
        count = 3 if torch.cuda.is_available() else None
        with ProcessPoolExecutor(count, get_context("spawn"), torch.set_num_threads, [1]) as processes:
            for row in processes.map(run, [key for key in keys if not self.rows(**key)]):
                self.add(row)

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
