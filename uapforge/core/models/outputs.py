"""Which of a network's outputs holds its scores, and what their values say of its task."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from uapforge.schemas.tasks import TaskName

Head = Literal["logits", "softmax", "sigmoid"]


def named(output: Any, name: str = "") -> dict[str, Tensor]:
    """The floating-point tensors in what a network returns, by key, field or position."""
    if isinstance(output, Tensor):
        return {name or "0": output} if output.is_floating_point() else {}
    if isinstance(output, tuple | list):
        parts = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        parts = dict(output if isinstance(output, Mapping) else getattr(output, "__dict__", {}))
    found: dict[str, Tensor] = {}
    for key, part in parts.items():
        if isinstance(part, Tensor | tuple | list | Mapping):
            found |= named(part, f"{name}.{key}" if name else str(key))
    return found


def is_vector(scores: Tensor, images: int) -> bool:
    """One row an image, whatever axes of length 1 it has: not a feature map, nor a detector's boxes."""
    return scores.shape[:1] == (images,) and sum(side > 1 for side in scores.shape[1:]) <= 1


def lie_in_unit_range(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())


def _all_one(values: Tensor) -> bool:
    return torch.allclose(values, torch.ones_like(values), atol=2e-3)  # float16 is coarse


def head_and_task(scores: Tensor, extreme: Tensor | None) -> tuple[Head, TaskName | None]:
    """What N×K `scores` end in, and the task that this shows, if any. Plain logits show none.

    `extreme` are those of inputs far outside the pixel range, where a logit cannot stay in [0, 1] by chance.
    """
    several = scores.shape[1] > 1
    if extreme is not None and lie_in_unit_range(extreme.nan_to_num(0.0)):
        if several and _all_one(scores.sum(1)):
            return "softmax", "single_label"
        if not (several and _all_one(scores.norm(dim=1))):
            return "sigmoid", "multi_label" if several else None  # one number may be any score, such as a confidence
    if several and _all_one(scores.exp().sum(1)):  # a log-softmax
        return "logits", "single_label"
    return "logits", "embedding" if several and _all_one(scores.norm(dim=1)) else None
