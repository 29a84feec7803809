"""What an attacker does who may fit a δ to each image: a model that resists one universal δ rarely resists that."""

import numpy as np
import torch

from uapforge.core.evaluation.scorer import Scorer
from uapforge.core.evaluation.split import Subset
from uapforge.core.models.classifier import Network
from uapforge.core.optimizers import SignSGD
from uapforge.core.problem import is_large
from uapforge.core.runtime import batching
from uapforge.core.tasks.task import Answers
from uapforge.files.perturbations import Delta
from uapforge.schemas.results import PerImage

_STEPS = 10


def measure(scorer: Scorer, network: Network, scored: Subset, clean: Answers, universal: Delta) -> PerImage:
    """Projected gradient descent (Madry et al. 2018) from the universal δ. `network` gives only the gradients."""
    subset, task, threat = scored[: 16 if is_large(scorer.task.model.shape) else 64], scorer.task, scorer.threat
    images, clean = batching.to_float(subset.pixels(task.model.device)), clean[: len(subset)]
    deltas = torch.from_numpy(universal).to(images.device).repeat(len(images), 1, 1, 1)
    fooled = np.zeros(len(subset), bool)

    @torch.enable_grad()
    def gradients(rows: slice) -> torch.Tensor:
        leaf = deltas[left[rows]].requires_grad_()
        leads = task.lead(network(threat.apply(images[left[rows]], leaf, subset.rows[left[rows]])), clean[left[rows]])
        scorer.cost.count(gradient=len(leaf))
        return torch.autograd.grad(leads.sum(), leaf)[0].nan_to_num(0, 0, 0)

    chunks = batching.Chunks(batching.chunk_size(images.shape[2:], images.is_cuda))
    for step in range(_STEPS + 1):
        left = np.flatnonzero(~fooled).tolist()
        delivered = torch.stack([threat.quantise(delta) for delta in deltas[left]]).cpu().numpy()
        fooled[left] = task.fooled(clean[left], scorer.answers(subset[~fooled], delivered))
        if step == _STEPS or not (left := np.flatnonzero(~fooled).tolist()):
            break
        for row, gradient in zip(left, torch.cat(chunks.map(gradients, len(left))), strict=True):
            direction = SignSGD(threat.is_box).direction(gradient)
            deltas[row] = threat.project(deltas[row] - threat.scale * (1 - step / _STEPS) * direction)
    return PerImage(fooling_rate=fooled.mean(), images=len(subset))
