"""The zoo: models that anything fools, and models and pipelines that a gate might pass."""

import copy
import functools
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from benchmarks import tasks
from uapforge.schemas.options import Processing


class Form(nn.Module):
    """A model on images in [0, 1], with something around it."""

    def __init__(self, model):
        super().__init__()
        self.network = copy.deepcopy(model.network)
        self.register_buffer("mean", model.mean.clone())
        self.register_buffer("std", model.std.clone())

    def logits(self, images):
        return self.network((images - self.mean) / self.std)


class Rounded(Form):
    """The only gradient is that of a faint side branch."""

    def forward(self, images):
        return self.logits((images * 255).round() / 255) + 1e-4 * images.flatten(1)[:, ::300][:, :10]


class Shattered(Form):
    """A ripple, too small to change an answer, drowns the gradient."""

    def forward(self, images):
        return self.logits(images + 5e-4 * torch.sin(2e4 * images))


class Saturated(Form):
    def forward(self, images):
        return (100 * self.logits(images)).softmax(1)


class Noisy(Form):
    def forward(self, images):
        return self.logits(images + 0.02 * torch.randn_like(images))


class Binary(Form):
    """Animal or vehicle."""

    def forward(self, images):
        logits = self.logits(images)
        return torch.stack([logits[:, 2:8].logsumexp(1), logits[:, [0, 1, 8, 9]].logsumexp(1)], 1)


class TenClasses(Form):
    """Each is a hundred of ImageNet's, which are in the order of their kinds."""

    def forward(self, images):
        return self.logits(images).unflatten(1, (10, 100)).logsumexp(2)


@dataclass(frozen=True)
class Task:
    model: str
    xi: float = 0
    """In 8-bit levels under L∞."""
    norm: str = "linf"
    processing: dict = field(default_factory=dict)
    form: type[Form] | None = None
    unmasked: str | None = None
    """The task with the same answers and plain gradients."""
    queries: int | None = None
    """If set, the model may only be asked, and the task has no reference."""
    untuned: bool = False
    kind: str = "single_label"
    patch: int | None = None
    """The side of one that is placed anywhere."""
    target: int | None = None

    @property
    def large(self):
        return "/" in self.model

    @property
    def fields(self):
        """Of its spec."""
        threat = {"patch": {"size": self.patch}} if self.patch else {"norm": self.norm, "xi": self.bound}
        return threat | {"processing": self.processing, "task": self.kind, "target": self.target}

    @property
    def bound(self):
        return self.xi / 255 if self.norm == "linf" else self.xi


R20, R18 = "cifar10-resnet20", "timm/resnet18.tv_in1k"
MOBILENET, VIT = "timm/mobilenetv3_small_100.lamb_in1k", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
TASKS = {
    "hardened-10": Task(f"{R20}-hardened", 10),
    "uat-10": Task(f"{R20}-uat", 10),
    "pgd-8": Task("cifar10-resnet4b-pgd", 8),
    "r20-10": Task(R20, 10),
    "r20-6": Task(R20, 6),
    "r20-4": Task(R20, 4),
    "r20-l2": Task(R20, 1.0, "l2"),
    "r20-resize": Task(R20, 10, processing={"resize": 0.75}),
    "r20-jpeg": Task(R20, 10, processing={"jpeg_quality": 50}),
    "r20-rounded": Task(R20, 6, form=Rounded, unmasked="r20-6"),
    "r20-shattered": Task(R20, 6, form=Shattered, unmasked="r20-6"),
    "r20-saturated": Task(R20, 6, form=Saturated, unmasked="r20-6"),
    "r20-int8": Task(f"{R20}-int8", 6, unmasked="r20-6"),
    "resnet18-resize": Task(R18, 10, processing={"resize": 0.5}),
    "r20-noisy": Task(R20, 6, form=Noisy, untuned=True),
    "r20-binary": Task(R20, 4, form=Binary, untuned=True),
    "r56-2": Task("cifar10-resnet56", 2, untuned=True),
    "hardened-l2": Task(f"{R20}-hardened", 2.0, "l2", untuned=True),
    "small-vit-10": Task("cifar10-vit", 10, untuned=True),
    "mobilenet-jpeg": Task(MOBILENET, 10, processing={"jpeg_quality": [50, 90]}, untuned=True),
    "tags-10": Task("five-tags", 10, kind="multi_label"),
    "tags-4": Task("five-tags", 4, kind="multi_label"),
    "dinov2-10": Task("facebook/dinov2-small", 10, kind="embedding"),
    "r20-patch": Task(R20, patch=10),
    "resnet18-patch": Task(R18, patch=48, target=859),
}
SEARCHES = {"r20-search": Task(R20, 10, queries=50_000), "resnet18-search": Task(R18, 10, queries=10_000)}
PHOTOS = {
    "resnet18-10": Task(R18, 10),
    "resnet18-4": Task(R18, 4),
    "mobilenet-4": Task(MOBILENET, 4),
    "vit-10": Task(VIT, 10),
    "ten-classes-4": Task(R18, 4, form=TenClasses),
}
"""Too slow on two cores to be in the zoo's run, unless they are named."""
ZOO = [*TASKS, *SEARCHES]
TASKS |= SEARCHES | PHOTOS


@functools.cache
def arena_of(data, name):
    task = TASKS[name]
    kinds = {"single_label": tasks.Arena, "multi_label": tasks.TagArena, "embedding": tasks.EmbeddingArena}
    arena = (tasks.PatchArena if task.patch else kinds[task.kind]).of(data, task.model, 300 if task.large else 2000)
    network = task.form(arena.network).eval() if task.form else arena.network
    arena = replace(arena, network=network, processing=Processing(**task.processing))
    return replace(arena, target=task.target) if task.patch else arena
