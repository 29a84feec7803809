"""Forward passes in chunks that fit the cache of a CPU or the memory of a GPU."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from uapforge.core.cost import CostCounter
from uapforge.core.models.classifier import Network


def to_float(pixels: Tensor) -> Tensor:
    """N×C×H×W uint8 as floats in [0, 1], channels-last."""
    return pixels.to(torch.float32, memory_format=torch.channels_last).div_(255)


def chunk_size(image_size: Sequence[int], on_gpu: bool) -> int:
    pixels = math.prod(image_size)
    at_once = 256 * 224 * 224 if on_gpu else 8 * 224 * 224 if pixels > 64 * 64 else 64 * 32 * 32
    return max(1, min(2048, at_once // pixels))


class Chunks:
    """How many images go through a network at once. Halves, for good, whenever memory runs out."""

    def __init__(self, size: int) -> None:
        self.size, self.ran_out = size, False

    def map[T](self, function: Callable[[slice], T], count: int) -> list[T]:
        results, start = [], 0
        while start < count:
            size = min(self.size, count - start)
            try:
                results.append(function(slice(start, start + size)))
                start += size
            except RuntimeError as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self.size, self.ran_out = (size + 1) // 2, True
        return results


def is_out_of_memory(error: BaseException) -> bool:
    signs = (
        "can't allocate memory",
        "bad_alloc",
        "could not create a primitive",
        "could not execute a primitive",
    )
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(s in str(error) for s in signs)


@torch.no_grad()
def forward(network: Network, images: Tensor, cost: CostCounter) -> Tensor:
    """The outputs for N×C×H×W images, which are uint8 or in [0, 1]."""

    def run(rows: slice) -> Tensor:
        outputs: Tensor = network(images[rows] if images.is_floating_point() else to_float(images[rows]))
        cost.count(forward=len(outputs))
        return outputs

    return torch.cat(Chunks(chunk_size(images.shape[2:], images.is_cuda)).map(run, len(images)))
