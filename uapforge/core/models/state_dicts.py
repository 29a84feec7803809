"""Finds a network's weights in a training checkpoint, among wrappers, copies and the trainer's own state."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from uapforge.core.models.torch_files import read_tensors
from uapforge.errors import InputError, sample_of

Weights = dict[str, Tensor]
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:(?:module|_orig_mod)\.)+")
"""What DataParallel and torch.compile put into names."""
_TOP = "."
_OPTIMIZER_STATE = re.compile(r"(^|\.)state\.\d+\.")


def read(file: Path) -> Weights:
    """Every tensor, under the keys that lead to it, joined by dots."""
    try:
        tensors = (safetensors.torch.load_file if file.suffix == ".safetensors" else read_tensors)(file)
    except Exception as error:  # a file that is no checkpoint fails in many ways
        raise InputError(
            f"{file.name} cannot be read without running code, or is no checkpoint ({str(error)[:200]}); "
            "save `model.state_dict()` with torch.save, or export the model to ONNX"
        ) from error
    unwrapped = {unwrapped_name(key): tensor for key, tensor in tensors.items()}
    if not tensors:
        raise InputError(f"{file.name} holds no state dict")
    return unwrapped if len(unwrapped) == len(tensors) else tensors


def write(weights: Weights, folder: Path, notes: dict[str, str] | None = None) -> None:
    """As a model folder has them. Each is copied, as safetensors refuses tied weights."""
    copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in weights.items()}
    safetensors.torch.save_file(copies, folder / "model.safetensors", notes)


def unwrapped_name(key: str) -> str:
    return _WRAPPERS.sub("", key)


def choose(tensors: Weights, wanted: Collection[str], given: str | None) -> str:
    """The prefix under which the `wanted` parameters are: the one `given`, or the only one that has them."""
    counts = Counter(key[:start] for key in tensors for start in _starts(key) if key[start:] in wanted)
    most = max(counts.values(), default=0)
    fitting = {prefix.removesuffix(".") or _TOP: prefix for prefix, count in counts.items() if count >= 0.9 * most}
    if given is not None:
        meant = [name for name in fitting if name == given] or [n for n in fitting if n.endswith(f".{given}")]
        if len(meant) == 1:
            return fitting[meant[0]]
        raise InputError(f"there are no such weights as {given!r}; set --weights to one of: {sample_of(fitting, 20)}")
    first, *others = fitting.values() or [""]
    if any(not _equal(under(tensors, first), under(tensors, other), wanted) for other in others):
        raise InputError(
            f"the checkpoint holds several sets of weights; set --weights to the one you ship: {sample_of(fitting, 20)}"
        )
    return first


def _starts(key: str) -> list[int]:
    return [0, *(dot.end() for dot in re.finditer(r"\.", key))]


def under(tensors: Weights, prefix: str) -> Weights:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _equal(one: Weights, other: Weights, keys: Collection[str]) -> bool:
    return all(torch.equal(one[key], other[key]) for key in keys if key in one and key in other)


def check_no_layer_is_lost(left_out: Weights, prefix: str, kept: Weights) -> None:
    """A loss's class weights are no part of a model's answers, but a matrix may be, or be its averaged weights."""

    def may_matter(key: str, tensor: Tensor) -> bool:
        is_matrix = tensor.is_floating_point() and tensor.squeeze().ndim > 1
        has_bias = key.endswith("weight") and key.removesuffix("weight") + "bias" in left_out
        is_copy = any(key[start:] in kept and torch.equal(kept[key[start:]], tensor) for start in _starts(key))
        return (is_matrix or has_bias) and not is_copy and not _OPTIMIZER_STATE.search(key)

    if layers := [key for key, tensor in left_out.items() if may_matter(key, tensor)]:
        raise InputError(
            f"the checkpoint has weights that the architecture has no place for: {sample_of(layers)}. If the model "
            f"that you ship does not use them, say so with --weights {prefix.removesuffix('.') or _TOP}"
        )


def class_count(weights: Weights, heads: Collection[str]) -> int | None:
    """The outputs of the head: one of `heads`, or under other names the last layer that is called like one."""
    matrices = {key: tensor for key, tensor in weights.items() if key.endswith("weight") and tensor.ndim >= 2}
    called = [key for key in matrices if {"fc", "head", "heads", "classifier", "linear"} & {*key.split(".")}]
    candidates = [key for key in heads if key in weights] or called or list(matrices)
    return len(weights[candidates[-1]]) if candidates else None
