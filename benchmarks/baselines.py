"""The peers: two plain float32 PyTorch loops with frozen weights, and ART. Each gives δ at the marked seconds."""

import contextlib
import random
import time
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

BATCH = 32


def _projected(delta, norm, xi):
    return delta.clamp(-xi, xi) if norm == "linf" else delta * (xi / delta.norm().clamp_min(1e-12)).clamp(max=1)


def _loop(network, images, marks, seed, delta, step):
    """One clean pass, which counts in the time, then uniform batches until the last mark."""
    began, generator = time.perf_counter(), torch.Generator().manual_seed(seed)
    pool = torch.from_numpy(images[: 2000 if images.shape[-1] < 64 else 500]).to(delta.device) / 255
    with torch.no_grad():
        clean = torch.cat([network(batch) for batch in pool.split(BATCH)])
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
