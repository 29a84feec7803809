"""A frozen network with its preprocessing and classes, whatever it was loaded from."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import torch
from timm.data import ImageNetInfo
from torch import Tensor, nn

from uapforge.datasets.classes import Classes
from uapforge.datasets.pictures import Transform
from uapforge.errors import InputError
from uapforge.model_config import Preprocessing

Network = Callable[[Tensor], Any]
Head = Literal["logits", "softmax", "sigmoid"]


class Logits(nn.Module):
    """Images in [0, 1] to N×K float32 logits, K ≥ 2, whatever the network ends in."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: Network, mean: Sequence[float], std: Sequence[float], head: Head = "logits") -> None:
        super().__init__()
        self.network, self.head = network, head
        self.dtype = torch.float32
        self.takes_channels_last = True
        modules = network.modules() if isinstance(network, nn.Module) else ()
        self.depthwise = any(isinstance(m, nn.Conv2d) and 1 < m.groups == m.in_channels for m in modules)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))

    @property
    def layout(self) -> torch.memory_format:
        # cuDNN compiles for seconds at each new shape of a channels-last depthwise convolution.
        suits = self.takes_channels_last and not (self.depthwise and self.mean.is_cuda)
        return torch.channels_last if suits else torch.contiguous_format

    def raw(self, images: Tensor) -> Tensor:
        output = self.network(((images - self.mean) / self.std).to(self.dtype).contiguous(memory_format=self.layout))
        if isinstance(output, dict):
            output = output.get("logits", next(iter(output.values())))
        elif isinstance(output, tuple | list):
            output = output[0]
        scores: Tensor = output.reshape(len(images), -1).float()
        return scores

    def forward(self, images: Tensor) -> Tensor:
        scores = self.raw(images)
        if self.head == "softmax":
            return scores.clamp_min(1e-36).log()
        if self.head == "sigmoid":
            scores = scores.clamp_min(1e-36).log() - (1 - scores).clamp_min(1e-36).log()
        return scores if scores.shape[1] > 1 else torch.cat([torch.zeros_like(scores), scores], 1)


@dataclass(eq=False)
class Classifier:
    name: str
    reference: Logits
    """The untouched float32 model, which alone gives reported numbers."""
    differentiable: Logits | str
    """What gradients come from, or why there can be none."""
    transform: Transform
    classes: Classes
    sha256: str
    """Of the weights and the preprocessing."""
    derived: dict[object, Logits] = field(default_factory=dict)
    """Tuned copies, kept for the next job."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.transform.shape

    def to(self, device: torch.device) -> None:
        before = self.reference.mean.device
        for module in (self.reference, self.differentiable):
            if isinstance(module, Logits):
                module.to(device)
        if self.reference.mean.device != before:
            self.derived.clear()


def assemble(
    name: str,
    network: Network,
    preprocessing: Preprocessing,
    class_names: Sequence[str],
    weights_sha256: str,
    gradients_from: nn.Module | str | None = None,
) -> Classifier:
    """Freeze `network`, and run it once to learn how many classes it has and what it ends in."""
    for module in (network, gradients_from):
        if isinstance(module, nn.Module):
            module.eval().float().requires_grad_(False).cpu()
    reference = Logits(network, preprocessing.mean, preprocessing.std)
    try:
        reference.head, count = _inspect(reference, preprocessing.input_size)
    except (RuntimeError, ValueError, AssertionError) as error:
        raise InputError(f"{name} does not run on an input of {preprocessing.input_size}: {error}") from error
    if class_names and len(class_names) != count:
        raise InputError(f"{name} has {count} outputs but {len(class_names)} class names")
    differentiable: Logits | str = gradients_from if isinstance(gradients_from, str) else reference
    if isinstance(gradients_from, nn.Module):
        differentiable = Logits(gradients_from, preprocessing.mean, preprocessing.std, reference.head)
    sha256 = hashlib.sha256(f"{weights_sha256}{preprocessing.model_dump_json()}".encode()).hexdigest()
    classes = _classes(count, class_names)
    return Classifier(name, reference, differentiable, preprocessing.transform(), classes, sha256)


def probe_images(shape: tuple[int, int, int], count: int = 2) -> Tensor:
    """Fixed noise, to check one form of a network against another."""
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(0))


def agree(one: Tensor, other: Tensor, tolerance: float = 1e-3) -> bool:
    """Whether two sets of outputs differ by no more than a share of their size."""
    return one.shape == other.shape and bool((one - other).norm() <= tolerance * other.norm())


@torch.no_grad()
def _inspect(model: Logits, shape: tuple[int, int, int]) -> tuple[Head, int]:
    probes = probe_images(shape)
    try:
        scores = model.raw(probes)
    except RuntimeError:  # a network that calls `view` on its feature maps
        model.takes_channels_last = False
        scores = model.raw(probes)
    count = max(2, scores.shape[1])
    if not ((scores >= 0) & (scores <= 1)).all():
        return "logits", count
    # A logit can lie in [0, 1] by chance, but not for inputs far outside the pixel range.
    scores = torch.cat([scores, model.raw(probes * 200), model.raw(probes * -200)]).nan_to_num(0.0)
    if not ((scores >= 0) & (scores <= 1)).all():
        return "logits", count
    sums_to_one = scores.shape[1] > 1 and torch.allclose(scores[:2].sum(1), torch.ones(2), atol=1e-3)
    return "softmax" if sums_to_one else "sigmoid", count


@cache
def _imagenet() -> Classes:
    info = ImageNetInfo("imagenet-1k")
    return Classes(1000, info.label_descriptions(), info.label_names())


def _classes(count: int, names: Sequence[str]) -> Classes:
    # Hub configs leave out ImageNet's names, or list them without their WordNet ids.
    if count == 1000 and (not names or [n[:5] for n in names[:3]] == [n[:5] for n in _imagenet().names[:3]]):
        return _imagenet()
    return Classes(count, names)
