"""What a step lowers for an embedding model. Embeddings are N×D; `clean` are the same images' without δ."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from uapforge.schemas.options import LossName

SAME = 1e-5
"""Cosines closer than this differ only by rounding."""


@dataclass(frozen=True)
class MatchGoal:
    """Nearer to another image than to its own clean embedding; or else, under `threshold`."""

    gallery: Tensor
    """Unit embeddings of some fitting images, which stand in for the scored ones."""
    threshold: float | None
    temperature: float
    targeted: ClassVar[bool] = False
    skips_uncounted: ClassVar[bool] = False

    def margins(self, embeddings: Tensor, clean: Tensor) -> Tensor:
        return lead(embeddings, clean, self.gallery, self.threshold) / self.temperature

    def loss(self, name: LossName, embeddings: Tensor, clean: Tensor) -> Tensor:
        own = functional.cosine_similarity(embeddings, clean)
        if name == "cosine":
            return own.exp()
        if name == "cross_entropy":  # of picking the image itself from the gallery
            similarities = torch.column_stack([own, to_others(embeddings, clean, self.gallery)])
            return (similarities / self.temperature).log_softmax(1)[:, 0]
        near = self.margins(embeddings, clean).sigmoid()
        return near if name == "margin" else own.exp() + near

    def counted(self, clean: Tensor) -> Tensor:
        return torch.ones(len(clean), dtype=torch.bool, device=clean.device)

    def probabilities(self, embeddings: Tensor) -> Tensor:
        """Of the image itself and each of the gallery's, so an image with close neighbours is uncertain."""
        similarities = functional.pad(to_others(embeddings, embeddings, self.gallery), (1, 0), value=1)
        return (similarities / self.temperature).softmax(1)


def to_others(embeddings: Tensor, clean: Tensor, gallery: Tensor) -> Tensor:
    """N×G cosines, with −1 where the gallery has the image itself."""
    is_own = functional.normalize(clean) @ gallery.T > 1 - SAME
    return (functional.normalize(embeddings) @ gallery.T).masked_fill(is_own, -1)


def lead(embeddings: Tensor, clean: Tensor, gallery: Tensor, threshold: float | None) -> Tensor:
    """By how much each image still matches its own clean embedding."""
    rival = to_others(embeddings, clean, gallery).amax(1) if threshold is None else threshold
    return functional.cosine_similarity(embeddings, clean) - rival
