"""The pool of universal δ, for a training loop of the caller's own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uapforge.core import parts
from uapforge.core.hardening.pool import Pool
from uapforge.core.threats.processing import process_with_gradients
from uapforge.errors import InputError, parsed
from uapforge.schemas.spec import JobSpec

_FIELDS = ("norm", "xi", "min_psnr", "processing", "seed")
_SLACK = 0.25
"""Bicubic resizing overshoots [0, 1] by less."""


class PerturbationPool:
    """Give the model `perturb(images)` in place of `images`, and call `step()` after each backward pass.

    Batches are N×C×H×W floats of `(x − mean) / std` for x in [0, 1], by default x itself.
    `fields` are the job spec's `norm`, `xi`, `min_psnr`, `processing` and `seed`.
    """

    def __init__(self, mean: float | Sequence[float] = 0, std: float | Sequence[float] = 1, **fields: Any) -> None:
        if unknown := fields.keys() - {*_FIELDS}:
            raise InputError(f"a pool takes mean, std, {', '.join(_FIELDS)}; not {min(unknown)}")
        self._spec = parsed(JobSpec, fields | {"model": "own", "dataset": "own"})
        self._mean, self._std = (torch.as_tensor(each).float().view(1, -1, 1, 1) for each in (mean, std))
        self._pool: Pool | None = None

    def perturb(self, images: Tensor) -> Tensor:
        self._mean, self._std = self._mean.to(images.device), self._std.to(images.device)
        if not self._pool:
            self._pool = self._pool_for(images)
        perturbed = self._pool.perturb(images * self._std + self._mean)
        return ((process_with_gradients(perturbed, self._spec.processing) - self._mean) / self._std).to(images.dtype)

    def step(self) -> None:
        if not self._pool or not self._pool.has_gradients:
            raise InputError("δ has no gradient; call step() after backward() on a loss of perturb(images)")
        self._pool.step()

    def _pool_for(self, images: Tensor) -> Pool:
        if images.ndim != 4 or images.shape[1] not in (1, 3) or not images.is_floating_point():
            raise InputError(f"perturb takes N×C×H×W floats, not {images.dtype} of {tuple(images.shape)}")
        least, most = map(float, (images * self._std + self._mean).aminmax())
        if least < -_SLACK or most > 1 + _SLACK:
            raise InputError(
                f"pixels run from {least:.3g} to {most:.3g}; give the mean and std that they were normalised with"
            )
        channels, height, width = images.shape[1:]
        return Pool(parts.threat_of(self._spec, (channels, height, width), None), images.device, self._spec.seed)
