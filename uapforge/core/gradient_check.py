"""Finds a form of a model whose gradients lead somewhere. A defence that only hides them must not read as robust."""

import contextlib
from collections.abc import Iterator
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
_OF_PROMISE = (0.03, 10)
"""The least and most that the true fall may be of what the gradient predicts. Networks bend, but not so far."""
_FEWEST_VALUES = 12_000
"""In the images that decide. With fewer, a random direction does well too often."""
_MOST_IMAGES = 8


def with_usable_gradients(task: Task, network: FastNetwork, pixels: Tensor, cost: CostCounter) -> FastNetwork | None:
    """`network`, the same with gradients straight through its steps, or None. `pixels` are real images."""
    images, forms = batching.to_float(pixels[:_MOST_IMAGES]), [network]
    probes = images if network.module.head == "softmax" else images[:1]  # a softmax may saturate on only some
    cost.count(forward=len(probes))
    with _may_leave_torch():
        if straight_through.has_steps(network.module, probes):
            forms.insert(0, replace(network, straight_through=True))
    for form in forms:
        with _may_leave_torch():
            if _leads_somewhere(task, form.unpacked(), images, cost):
                return form
    return None


@contextlib.contextmanager
def _may_leave_torch() -> Iterator[None]:
    """A model that goes through NumPy, or detaches its outputs, raises when it is asked for a gradient."""
    try:
        yield
    except (RuntimeError, TypeError, ValueError) as error:
        if batching.is_out_of_memory(error):
            raise


def _leads_somewhere(task: Task, network: FastNetwork, images: Tensor, cost: CostCounter) -> bool:
    """Whether a step down the gradient lowers the answer's lead clearly more than a random one. Stops once it has."""
    totals, generator = torch.zeros(4), torch.Generator().manual_seed(0)
    for count, image in enumerate(images.split(1), 1):
        totals += _falls(task, network, image, generator).nan_to_num(0, 0, 0)
        cost.count(forward=4)  # the gradient is the work of two, and no part of the gradient budget
        lead, promised, fall, by_chance = totals.tolist()
        least, most = (share * promised for share in _OF_PROMISE)
        enough = count * image.numel() >= _FEWEST_VALUES or count == len(images)
        # A step that takes the whole lead has done its work, whatever it promised.
        if enough and max(_TIMES_CHANCE * by_chance, min(least, lead)) < fall < most:
            return True
    return False


def _falls(task: Task, network: FastNetwork, image: Tensor, generator: torch.Generator) -> Tensor:
    """The lead; and its fall in one step as the gradient promises, down the gradient, and in a random direction."""

    def outputs_of(images: Tensor) -> Tensor:
        with torch.random.fork_rng([images.device] if images.is_cuda else []):  # a random model draws alike each time
            return network(images)

    leaf = image.clone().requires_grad_()
    with torch.enable_grad():
        outputs = outputs_of(leaf)
        answers = task.answers(outputs.detach())
        lead = task.lead(outputs, answers).sum()
        gradient = torch.autograd.grad(lead, leaf)[0].nan_to_num(0, 0, 0)

    @torch.no_grad()
    def fall(signs: Tensor) -> float:
        return float(lead - task.lead(outputs_of((image - _STEP * signs).clamp(0, 1)), answers))

    chance = torch.randn(image.shape, generator=generator).sign().to(image.device)
    return torch.tensor([lead.item(), _STEP * gradient.abs().sum().item(), fall(gradient.sign()), abs(fall(chance))])
