"""The rates that need no attack, which any δ has to beat: noise, the best fixed pattern, and no δ at all."""

import numpy as np
from torch import Tensor

from uapforge.core.evaluation.preflight import Findings
from uapforge.core.evaluation.scorer import Scorer
from uapforge.core.evaluation.split import Subset
from uapforge.core.tasks.task import Answers, Flags
from uapforge.core.threats import patterns
from uapforge.files.perturbations import Delta
from uapforge.intervals import wilson
from uapforge.schemas.results import Controls


def subsample(images: int) -> int:
    """Noise, the best pattern, its choice and the check for overfitting take at most a fifth of a pass each."""
    return min(images, max(32, images // 5))


def measure(scorer: Scorer, subset: Subset, clean: Answers, fooled: Flags, findings: Findings, seed: int) -> Controls:
    """They do not depend on δ, so other seeds and jobs share them, unless the model answers at random."""

    def measured() -> Controls:
        return _without_delta(scorer, subset, clean, findings, seed)

    if findings.varies:
        controls = measured()
    else:
        key = ("controls", scorer.identity(subset), scorer.threat, patterns.BANK, findings.goal.temperature, seed)
        controls = Controls.model_validate_json(scorer.cache.value(key, lambda: measured().model_dump_json().encode()))
    return controls.model_copy(update={"delta": float(fooled[: controls.images].mean())})


def beats_noise(rate: float, images: int, scorer: Scorer, subset: Subset, clean: Answers, seed: int) -> bool:
    """Whether the two intervals lie apart. On a hardened model both rates are low, and a subsample cannot tell."""
    if not rate:
        return False
    noise = scorer.threat.quantise(scorer.threat.noise(seed)).numpy()
    fooled = scorer.task.fooled(clean, scorer.answers(subset, noise))
    return wilson(rate, images)[0] > wilson(float(fooled.mean()), len(subset))[1]


def _without_delta(scorer: Scorer, subset: Subset, clean: Answers, findings: Findings, seed: int) -> Controls:
    count, task, threat = subsample(len(subset)), scorer.task, scorer.threat
    bank = {name: threat.quantise(delta).numpy() for name, delta in threat.patterns(patterns.affordable(count)).items()}

    def rate(delta: Delta | None) -> float:
        return float(task.fooled(clean[:count], scorer.answers(subset[:count], delta)).mean())

    def loss(name: str, rows: slice) -> Tensor:
        """From the far end of the scored images, away from the subsample that measures the best pattern."""
        which = -1 - np.arange(rows.start, rows.stop) % len(subset)
        outputs = scorer.outputs(subset[which], bank[name]).cpu()
        return (task.lead(outputs, clean[which]) / findings.goal.temperature).sigmoid()

    best = patterns.rank(bank, loss, count)[0]
    return Controls(
        images=count,
        delta=0,
        noise=rate(threat.quantise(threat.noise(seed)).numpy()),
        pattern=rate(bank[best]),
        pattern_name=best,
        self_flip=rate(None) if findings.varies else 0.0,
    )
