"""The peers: plain PyTorch loops with frozen weights, a bank of waves, and ART."""

import contextlib
import itertools
import random
import time
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

from uapforge.core.runtime.devices import has_fast_bfloat16

BATCH = 32


def _projected(delta, norm, xi):
    return delta.clamp(-xi, xi) if norm == "linf" else delta * (xi / delta.norm().clamp_min(1e-12)).clamp(max=1)


class Autocast(torch.nn.Module):
    """A model in bfloat16 autocast, where the hardware has it."""

    def __init__(self, network):
        super().__init__()
        self.network, self.mean = network, network.mean

    def forward(self, images):
        with torch.autocast(images.device.type, torch.bfloat16, enabled=has_fast_bfloat16(images.device)):
            return self.network(images).float()


def _loop(network, images, marks, seed, delta, step):
    """One clean pass, which is not timed, then uniform batches until the last mark."""
    generator, pool = torch.Generator().manual_seed(seed), torch.from_numpy(images).to(delta.device) / 255
    with torch.no_grad():
        clean = torch.cat([network(batch) for batch in pool.split(BATCH)])
    float(clean[-1, 0])  # waits for a GPU
    began = time.perf_counter()
    for mark in marks:
        while time.perf_counter() - began < mark:
            rows = torch.randint(len(pool), (BATCH,), generator=generator)
            step(network((pool[rows] + delta).clamp(0, 1)), clean[rows])
        yield delta.detach().cpu().clone()


def sign_sgd(network, images, norm, xi, marks, seed):
    """Shafahi et al. 2020: sign steps up a clipped cross-entropy."""
    clip, size = (9, xi / 10) if images.shape[-1] < 64 else (12, xi / 4)
    delta = torch.zeros(images.shape[1:], device=network.mean.device, requires_grad=True)

    def step(logits, clean):
        loss = functional.cross_entropy(logits, clean.argmax(1), reduction="none").clamp(max=clip).mean()
        (gradient,) = torch.autograd.grad(loss, delta)
        direction = gradient.sign() if norm == "linf" else gradient / gradient.norm().clamp_min(1e-12)
        delta.data = _projected(delta.data + size * direction, norm, xi)

    return list(_loop(network, images, marks, seed, delta, step))


def cos_uap(network, images, norm, xi, marks, seed):
    """Zhang et al. 2021: Adam down the cosine between clean and perturbed logits."""
    start = torch.randn(images.shape[1:], generator=torch.Generator().manual_seed(seed)) * 1e-4
    delta = start.to(network.mean.device).requires_grad_()
    adam = torch.optim.Adam([delta], 0.01)

    def step(logits, clean):
        adam.zero_grad()
        functional.cosine_similarity(logits, clean).mean().backward()
        adam.step()
        delta.data = _projected(delta.data, norm, xi)

    return list(_loop(network, images, marks, seed, delta, step))


def fg_uap(network, images, norm, xi, marks, seed):
    """Ye et al. 2023: Cos-UAP on the features that the last linear layer takes."""
    taken, head = [], [layer for layer in network.modules() if isinstance(layer, torch.nn.Linear)][-1]

    def features(batch):
        network(batch)
        return taken.pop().float()

    features.mean = network.mean
    with head.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0])):
        return cos_uap(features, images, norm, xi, marks, seed)


def _margin(logits, clean):
    answers = clean.argmax(1, keepdim=True)
    return ((logits.gather(1, answers)[:, 0] - logits.scatter(1, answers, -torch.inf).amax(1)) / 3).sigmoid()


def _tag_entropy(logits, clean):
    return (
        -functional.binary_cross_entropy_with_logits(logits, (clean > 0).float(), reduction="none").sum(1).clamp(max=9)
    )


PLAIN_LOSSES = {
    "single_label": {
        "cross-entropy": lambda z, clean: -functional.cross_entropy(z, clean.argmax(1), reduction="none").clamp(max=9),
        "margin": _margin,
        "cosine": functional.cosine_similarity,
    },
    "multi_label": {
        "cross-entropy": _tag_entropy,
        "margin": lambda z, clean: ((z * clean.sign()).amin(1) / 3).sigmoid(),
        "cosine": functional.cosine_similarity,
    },
    "embedding": {"cosine": functional.cosine_similarity},
}


def toward(target):
    return lambda logits, clean: -logits.log_softmax(1)[:, target]


def plain_loop(network, pixels, threat, loss, gradients, batch=16):
    """A whole δ from near neutral, and Adam with a step that falls to zero from half the bound, or a patch's fifth."""
    generator, steps = torch.Generator().manual_seed(0), gradients // batch
    with torch.no_grad():
        clean = torch.cat([network(some / 255) for some in pixels.split(batch)])
    start = threat.neutral + torch.randn(threat.shape, generator=generator) * threat.scale / 100
    delta = start.to(pixels.device).requires_grad_()
    adam = torch.optim.Adam([delta], betas=(0.5, 0.99))
    for step in range(steps):
        rows = torch.randint(len(pixels), (batch,), generator=generator)
        losses = loss(network(threat.apply(pixels[rows] / 255, delta)), clean[rows])
        (gradient,) = torch.autograd.grad(losses.mean(), delta)
        delta.grad = gradient / gradient.abs().mean().clamp_min(1e-30)
        adam.param_groups[0]["lr"] = threat.scale / (5 if threat.extent else 2) * (1 - step / steps)
        adam.step()
        delta.data = threat.project(delta.data)
    return delta.detach()


def waves(shape):
    """Square waves of ±1 whose period divides 8 px, in all directions, in grey and in green and magenta."""
    rows, columns = torch.arange(shape[1])[:, None], torch.arange(shape[2])
    for down, across, green in itertools.product(range(5), range(-3, 5), (1, -1)):
        if down % 4 or across >= 0:
            wave = torch.cos(torch.pi / 4 * (down * rows + across * columns) + 0.3).sign()
            yield wave * torch.tensor([1, green, 1]).view(3, 1, 1)


def art(network, images, norm, xi, seconds, seed, inner):
    """ART has no clock and hands δ over only at its end, so the model stops it, and δ is its last projection."""
    from art.attacks.evasion import universal_perturbation
    from art.estimators.classification import PyTorchClassifier

    classes = network(torch.zeros(1, *images.shape[1:], device=network.mean.device)).shape[1]
    options = {"clip_values": (0, 1), "device_type": "gpu" if network.mean.is_cuda else "cpu"}
    classifier = PyTorchClassifier(network, torch.nn.CrossEntropyLoss(), images.shape[1:], classes, **options)
    order = np.inf if norm == "linf" else 2
    parameters = {"verbose": False} if inner == "deepfool" else {"eps": xi / 10, "norm": order}
    attack = universal_perturbation.UniversalPerturbation(
        classifier, inner, parameters, 0.0, 10**6, xi, order, BATCH, verbose=False
    )
    pool, project = images.astype(np.float32) / 255, universal_perturbation.projection
    delta = np.zeros_like(pool[:1])

    def kept(*arguments):
        nonlocal delta
        delta = project(*arguments)
        return delta

    def stop(*_):
        if time.perf_counter() - began > seconds:
            raise TimeoutError

    random.seed(seed)
    began = time.perf_counter()
    with (
        mock.patch.object(universal_perturbation, "projection", kept),
        network.register_forward_pre_hook(stop),
        contextlib.suppress(TimeoutError),
    ):
        attack.generate(pool)
    return torch.as_tensor(delta[0]), time.perf_counter() - began


def art_patch(network, images, held_out, side, target, gradients, step_size, batch=4):
    """ART's patch, square and unturned. Gives `held_out` with the patch as ART itself pastes it, and the seconds."""
    from art.attacks.evasion import AdversarialPatchPyTorch
    from art.estimators.classification import PyTorchClassifier

    shape, device = images.shape[1:], "gpu" if network.mean.is_cuda else "cpu"
    classes = network(torch.zeros(1, *shape, device=network.mean.device)).shape[1]
    classifier = PyTorchClassifier(
        network, torch.nn.CrossEntropyLoss(), shape, classes, clip_values=(0, 1), device_type=device
    )
    scale, count = side / shape[-1], 512
    attack = AdversarialPatchPyTorch(
        classifier,
        rotation_max=0.0,
        scale_min=scale,
        scale_max=scale,
        learning_rate=step_size,
        max_iter=gradients // count,
        batch_size=batch,
        patch_shape=(shape[0], side, side),
        patch_type="square",
        verbose=False,
    )
    np.random.seed(0)
    torch.manual_seed(0)
    began = time.perf_counter()
    attack.generate(images[:count].astype(np.float32) / 255, np.full(count, target))
    seconds = time.perf_counter() - began
    pasted = attack.apply_patch(held_out.astype(np.float32) / 255, scale)
    return (pasted * 255).round().astype(np.uint8), seconds
