"""What batches are drawn from: the fitting images or fixed crops and mirror images of them, with their clean logits."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from uapforge.core import features, passes
from uapforge.core.constraint import spread
from uapforge.core.models.classifier import Network
from uapforge.core.state import Stateful
from uapforge.core.task import Task


class Views(Stateful):
    """Clean logits are computed when a view is first drawn, so a short job never passes over all."""

    STATE = ("logits", "log_energies", "known")

    def __init__(self, task: Task, count: int, crop: int, energies: bool = False) -> None:
        self.task, self.energies = task, energies
        images, (_, height, width) = task.images, task.shape
        self.count = count if crop else min(count, 2 * len(images))
        self.size = (min(crop, height), min(crop, width)) if crop else (height, width)
        self.all = torch.arange(self.count, device=images.device)
        # The first crop of an image is near its centre, where the object usually is.
        jitter = torch.rand(self.count, 2, generator=torch.Generator().manual_seed(task.spec.seed)) - 0.5
        jitter[: len(images)] /= 2
        room = torch.tensor([height - self.size[0], width - self.size[1]])
        self._corners = ((0.5 + jitter) * room).long().to(images.device)
        self._windows = images.unfold(2, self.size[0], 1).unfold(3, self.size[1], 1)
        self.logits = torch.zeros(len(task.networks), self.count, task.classes, device=images.device)
        self.log_energies = torch.zeros_like(self.logits[..., 0])
        """Of the pooled features. Zero without `energies`."""
        self.known = torch.zeros(self.count, dtype=torch.bool)
        if images.is_cuda:  # asking which are known would make every step wait for the GPU
            self._learn(self.all)

    def pixels(self, ids: Tensor) -> Tensor:
        corners = self._corners[ids]
        pixels = self._windows[ids % len(self._windows), :, corners[:, 0], corners[:, 1]]
        if self.count <= len(self._windows):
            return pixels
        mirrored = ids // len(self._windows) % 2 == 1  # an image's second view, its fourth, and so on
        return torch.where(mirrored[:, None, None, None], pixels.flip(3), pixels)

    def clean(self, ids: Tensor) -> Tensor:
        """Models × N × K."""
        if not ids.is_cuda and len(unknown := ids[~self.known[ids]].unique()):
            first, ahead = int(unknown[0]), max(len(unknown), min(4 * len(ids), passes.chunk_size(self.size, False)))
            in_order = unknown[-1] - first < len(unknown)  # then the next come along: a larger pass is cheaper an image
            self._learn(self.all[first : first + ahead][~self.known[first : first + ahead]] if in_order else unknown)
        return self.logits[:, ids]

    def outputs(self, network: Network, images: Tensor) -> Tensor:
        """N×(K+1): the logits, then the log energy."""
        return features.with_log_energy(network, images) if self.energies else functional.pad(network(images), (0, 1))

    def forward(self, network: Network, ids: Tensor, delta: Tensor | None = None) -> Tensor:
        whole = None if delta is None else spread(delta, *self.size)
        blocks = (self.pixels(block) for block in ids.split(1024))
        return torch.cat([passes.forward(network, block, self.task.meter, whole) for block in blocks])

    def _learn(self, ids: Tensor) -> None:
        for model, network in enumerate(self.task.networks):
            both = self.forward(partial(self.outputs, network), ids)
            self.logits[model, ids], self.log_energies[model, ids] = both[:, :-1], both[:, -1]
        self.known[ids.cpu()] = True
