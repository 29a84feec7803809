"""How often δ adds and removes each tag, and how well tags agree with labels. Tags and labels are N×K booleans."""

from collections.abc import Sequence

import numpy as np

from uapforge.core.tasks.task import Flags
from uapforge.datasets.classes import Classes
from uapforge.schemas.results import F1, Tagging, TagRates


def tagging(clean: Flags, after: Flags, labels: Flags | None, classes: Classes, thresholds: Sequence[float]) -> Tagging:
    counts = zip(clean.sum(0).tolist(), (after & ~clean).sum(0), (clean & ~after).sum(0), strict=True)
    by_tag = [
        TagRates(
            label=tag,
            name=classes.name(tag),
            threshold=thresholds[tag],
            images=had,
            added=added / (len(clean) - had) if had < len(clean) else None,
            removed=removed / had if had else None,
        )
        for tag, (had, added, removed) in enumerate(counts)
    ]
    return Tagging(by_tag=by_tag, clean_f1=_f1(clean, labels), perturbed_f1=_f1(after, labels))


def _f1(tags: Flags, labels: Flags | None) -> F1 | None:
    if labels is None or not labels.any():
        return None
    right, either, labelled = 2 * (tags & labels).sum(0), tags.sum(0) + labels.sum(0), labels.any(0)
    return F1(micro=right.sum() / either.sum(), macro=np.mean(right[labelled] / either[labelled]))


def kappa(tags: Flags, labels: Flags) -> float:
    """Cohen's, over all tags: 0 for guesses at each tag's own frequency, and 1 without a mistake."""
    given, true = tags.mean(0), labels.mean(0)
    by_chance = float((given * (1 - true) + (1 - given) * true).mean())
    return 1 - float((tags != labels).mean()) / by_chance if by_chance else 1
