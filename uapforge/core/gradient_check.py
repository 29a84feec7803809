"""Finds a form of a model whose gradients lead somewhere. A defence that only hides them must not read as robust."""

from dataclasses import replace

import torch
from torch import Tensor

from uapforge.core.cost import CostCounter
from uapforge.core.models import straight_through
from uapforge.core.runtime import batching
from uapforge.core.runtime.fast_network import FastNetwork
from uapforge.core.tasks.task import Task

_STEP = 2 / 255
"""Large enough to cross any rounding to 8 bits."""
_TIMES_CHANCE = 3
_OF_PROMISE = 0.02
"""Of the fall that the gradient itself predicts. Real networks bend, but keep far more than this."""
_MOST_IMAGES = 8


def with_usable_gradients(task: Task, network: FastNetwork, pixels: Tensor, cost: CostCounter) -> FastNetwork | None:
    """`network`, the same with gradients straight through its steps, or None. `pixels` are real images."""
    images = batching.to_float(pixels[:_MOST_IMAGES])
    forms = [network]
    if straight_through.has_steps(network.module, images[: max(1, batching.chunk_size(images.shape[2:], False) // 8)]):
        forms.insert(0, replace(network, straight_through=True))
    return next((form for form in forms if _leads_somewhere(task, form, images, cost)), None)


def _leads_somewhere(task: Task, network: FastNetwork, images: Tensor, cost: CostCounter) -> bool:
    """Whether a step down the gradient lowers the answer's lead clearly more than a random one. Stops once it has."""
    totals, generator = torch.zeros(3), torch.Generator().manual_seed(0)
    for image in images.split(1):
        totals += _falls(task, network, image, generator).nan_to_num(0, 0, 0)
        cost.count(forward=6)  # the gradient is the work of two, and no part of the gradient budget
        promised, fall, by_chance = totals.tolist()
        if fall > max(_TIMES_CHANCE * by_chance, _OF_PROMISE * promised):
            return True
    return False


def _falls(task: Task, network: FastNetwork, image: Tensor, generator: torch.Generator) -> Tensor:
    """Of the lead, between a step up and a step down: as the gradient promises, along it, and in a random direction."""

    def outputs_of(images: Tensor) -> Tensor:
        with torch.random.fork_rng([images.device] if images.is_cuda else []):  # a random model draws alike each time
            return network(images)

    leaf = image.clone().requires_grad_()
    try:
        with torch.enable_grad():
            outputs = outputs_of(leaf)
            answers = task.answers(outputs.detach())
            (gradient,) = torch.autograd.grad(task.lead(outputs, answers).sum(), leaf)
    except (RuntimeError, TypeError, ValueError) as error:  # it detaches, or leaves torch
        if batching.is_out_of_memory(error):
            raise
        return torch.zeros(3)

    @torch.no_grad()
    def fall(signs: Tensor) -> float:
        up, down = (task.lead(outputs_of((image + way * _STEP * signs).clamp(0, 1)), answers) for way in (1, -1))
        return float(up - down)

    chance = torch.randn(image.shape, generator=generator).sign().to(image.device)
    return torch.tensor(
        [2 * _STEP * float(gradient.abs().sum()), fall(gradient.nan_to_num(0).sign()), abs(fall(chance))]
    )
