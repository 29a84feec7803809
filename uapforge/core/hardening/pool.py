"""The δ that a model trains against. They change with it: training on a fixed one only moves the weakness."""

import torch
from torch import Tensor

from uapforge.core.optimizers import SignSGD, unit_rms
from uapforge.core.snapshots import Stateful
from uapforge.core.threats import patterns
from uapforge.core.threats.threat import Threat

_RESTARTED, _LASTING = (2, 4, 8), (32, 64)
"""The sides of the tiles. One that is as large as the image is a whole δ."""
_RESTART_EVERY = 50
_STEP_SIZE, _MOMENTUM = 0.5, 0.5
_LASTING_PARTS, _CLEAN_PARTS = 3, 5
"""Of a batch, beside one for each restarted δ."""


class Pool(Stateful):
    """Each δ climbs the training loss, from the same backward pass as the weights (Shafahi et al. 2020).

    One δ alone stays in one basin, and leaves the others open. So small tiles, which have few unknowns, find a fine
    pattern within a few steps and then start again elsewhere; and large ones, which need many steps, last.
    """

    STATE = ("deltas", "momenta", "steps", "generator")

    def __init__(self, threat: Threat, device: torch.device, seed: int, lasting_scale: float = 1) -> None:
        self.lasting_scale = lasting_scale
        """The lasting δ are applied at this multiple of themselves."""
        self.threat, self.device, self.generator = threat, device, torch.Generator().manual_seed(seed)
        self.deltas = [self._start(side) for side in (*_RESTARTED, *_LASTING)]
        self.momenta = [torch.zeros_like(delta) for delta in self.deltas]
        self.steps = 0
        self._leaves: list[Tensor] = []

    def perturb(self, images: Tensor) -> Tensor:
        """N×C×H×W images in [0, 1], shared at random between the δ and a part that is left clean."""
        self._leaves = self._leaves or [delta.detach().requires_grad_() for delta in self.deltas]
        restarted = self._leaves[: len(_RESTARTED)]
        lasting = [self.lasting_scale * leaf for leaf in self._leaves[len(_RESTARTED) :]]
        choices = [*restarted, *lasting * _LASTING_PARTS, *[None] * _CLEAN_PARTS]
        order = torch.randperm(len(choices), generator=self.generator).tolist()
        parts = zip(images.tensor_split(len(choices)), (choices[position] for position in order), strict=True)
        return torch.cat([part if delta is None else self.threat.apply(part, delta) for part, delta in parts])

    @property
    def has_gradients(self) -> bool:
        return bool(self._leaves) and self._leaves[0].grad is not None

    def step(self) -> None:
        """After the backward passes of a batch."""
        self.steps += 1
        for number, leaf in enumerate(self._leaves):
            assert leaf.grad is not None
            gradient = unit_rms(leaf.grad.nan_to_num(0, 0, 0))
            self.momenta[number] = gradient.lerp(self.momenta[number], _MOMENTUM)
            direction = SignSGD(self.threat.is_box).direction(self.momenta[number])
            self.deltas[number] = self.threat.project(leaf.detach() + _STEP_SIZE * self.threat.scale * direction)
        for number, side in enumerate(_RESTARTED):  # in turn
            if self.steps % _RESTART_EVERY == number * _RESTART_EVERY // len(_RESTARTED):
                self.deltas[number] = self._start(side)
        self._leaves = []

    def _start(self, side: int) -> Tensor:
        wave = patterns.at_random(self.threat.shape, self.generator)[:, :side, :side]
        return self.threat.project(wave * self.threat.scale).to(self.device)
