"""How long a job would have to be to repay `torch.compile`, from an empty compiler cache."""

import os
import statistics
import tempfile
import time
from unittest import mock

import torch

from benchmarks import tasks
from uapforge.core.runtime import batching, fast_network, packed_weights
from uapforge.core.runtime.devices import choose_device, prepare_memory
from uapforge.local.jobs import load_local_model
from uapforge.settings import Settings

# The batch and the side of most of a default job's steps on a CPU.
STEPS = {"cifar10-resnet20": (16, 32), "timm/resnet18.tv_in1k": (8, 128)}


def step_seconds(network, images):
    began = time.perf_counter()
    torch.autograd.grad(network(images).sum(), images)[0].cpu()
    return time.perf_counter() - began


def row(data, name, device):
    (batch, side), model = STEPS[name], load_local_model(tasks.model_reference(data, name))
    model.to(device)
    pixels = torch.randint(256, (batch, *model.shape), dtype=torch.uint8, device=device)
    eager = fast_network.accelerate(model, batching.to_float(pixels), None)
    model.derived.clear()
    with mock.patch.object(packed_weights, "let_pack"):  # the compiler cannot see through packed layers
        compiled = torch.compile(fast_network.accelerate(model, batching.to_float(pixels), None).module)
    images = batching.to_float(pixels[..., :side, :side]).requires_grad_()
    compiling = step_seconds(compiled, images)
    turns = [(step_seconds(eager, images), step_seconds(compiled, images)) for _ in range(40)]
    plain, fast = map(statistics.median, zip(*turns, strict=True))
    repaid = f"{compiling / (1 - fast / plain):.0f}" if fast < plain else "never"
    return [name, f"{compiling:.0f}", f"{fast / plain:.2f}", repaid]


def main():
    data, device = tasks.parser(__doc__).parse_args().data, choose_device(Settings().device)
    prepare_memory()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        rows = [row(data, name, device) for name in STEPS]
    print(tasks.markdown(["Model", "Compiling, s", "Time of a step, beside eager", "Repaid by a job of, s"], rows))


if __name__ == "__main__":
    main()
