"""The samples that batches are drawn from: the fitting images, their mirror images, or fixed crops of them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from uapforge.core.models.classifier import Network
from uapforge.core.problem import Problem
from uapforge.core.runtime import batching
from uapforge.core.runtime.fast_network import FastNetwork
from uapforge.core.snapshots import Stateful


class FittingSet(Stateful):
    """Sample i is of image i modulo their number. Its clean outputs are computed when it is first drawn."""

    STATE = ("passes",)

    def __init__(self, problem: Problem, count: int, crop: int, seed: int, with_energies: bool = False) -> None:
        """`crop` is a side in pixels, or 0 for whole images, of which there are at most two samples each."""
        self.problem, self.with_energies = problem, with_energies
        images, (_, height, width) = problem.images, problem.shape
        self.count = count if crop else min(count, 2 * len(images))
        self.size = (min(crop, height), min(crop, width)) if crop else (height, width)
        self.ids = torch.arange(self.count, device=images.device)
        # The first crop of an image is near its centre, where the object usually is.
        jitter = torch.rand(self.count, 2, generator=torch.Generator().manual_seed(seed)) - 0.5
        jitter[: len(images)] /= 2
        room = torch.tensor([height - self.size[0], width - self.size[1]])
        self._corners = ((0.5 + jitter) * room).long().to(images.device)
        self._windows = images.unfold(2, self.size[0], 1).unfold(3, self.size[1], 1)
        self.outputs = torch.zeros(len(problem.networks), self.count, problem.output_count, device=images.device)
        self.log_energies = torch.zeros_like(self.outputs[..., 0])
        """Of the clean pooled features. Zero unless `with_energies`."""
        self.passes = torch.zeros(self.count, dtype=torch.int32)
        """For each sample, a number that it shares with those that it was computed with. 0 until then."""
        if images.is_cuda:  # asking which are known would make every step wait for the GPU
            self._compute_clean(self.ids)

    def restore(self, snapshot: dict[str, Any]) -> None:
        """The outputs would be most of a checkpoint. Computed again in the same batches, they have the same bits."""
        passes, ids = snapshot["passes"].sort(stable=True)
        for batch in ids.split(passes.unique_consecutive(return_counts=True)[1].tolist()):
            if snapshot["passes"][batch[0]] and not self.passes[batch[0]]:
                self._compute_clean(batch)

    def pixels(self, ids: Tensor) -> Tensor:
        """N×C×H×W uint8."""
        corners = self._corners[ids]
        pixels = self._windows[ids % len(self._windows), :, corners[:, 0], corners[:, 1]]
        if self.count <= len(self._windows):
            return pixels
        mirrored = ids // len(self._windows) % 2 == 1  # an image's second sample, its fourth, and so on
        return torch.where(mirrored[:, None, None, None], pixels.flip(3), pixels)

    def clean(self, ids: Tensor) -> Tensor:
        """The attacked models' outputs without δ: models × N × K."""
        if not ids.is_cuda and len(unknown := ids[self.passes[ids] == 0].unique()):
            first, ahead = int(unknown[0]), max(len(unknown), min(4 * len(ids), batching.chunk_size(self.size, False)))
            if unknown[-1] - first < len(unknown):  # drawn in order, so the next come along: a larger pass is cheaper
                unknown = self.ids[first : first + ahead][self.passes[first : first + ahead] == 0]
            self._compute_clean(unknown)
        return self.outputs[:, ids]

    def outputs_under(self, delta: Tensor | None, model: int = 0) -> Tensor:
        """One attacked model's outputs for all samples, under δ or clean."""
        if delta is None:
            return self.clean(self.ids)[model]
        return self.forward(self.problem.networks[model], self.ids, delta)

    def forward(self, network: Network, ids: Tensor, delta: Tensor | None = None) -> Tensor:
        """A fresh pass, which counts in the job's cost."""
        return torch.cat([self.problem.forward(self.pixels(block), delta, network) for block in ids.split(1024)])

    def outputs_and_energy(self, network: FastNetwork, images: Tensor) -> Tensor:
        """N×(K+1): the outputs, then the log energy."""
        if self.with_energies:
            return torch.column_stack(network.with_log_energy(images))
        return torch.nn.functional.pad(network(images), (0, 1))

    def _compute_clean(self, ids: Tensor) -> None:
        for model, network in enumerate(self.problem.networks):
            both = self.forward(partial(self.outputs_and_energy, network), ids)
            self.outputs[model, ids], self.log_energies[model, ids] = both[:, :-1], both[:, -1]
        self.passes[ids.cpu()] = int(ids[0]) + 1
