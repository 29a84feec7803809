"""Measures δ on the scored images, beside its controls, and gathers what to doubt."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from uapforge.core.attacks.attack import AttackReport
from uapforge.core.evaluation import controls, diagnostics, per_image, preflight
from uapforge.core.evaluation.scorer import Scorer
from uapforge.core.evaluation.split import Split, Subset
from uapforge.core.models.classifier import Network
from uapforge.core.tasks.task import Flags
from uapforge.datasets.pack import Dataset
from uapforge.errors import SetupError
from uapforge.files.perturbations import Delta
from uapforge.intervals import wilson
from uapforge.schemas.results import Diagnostic, Evidence, Scores, Source


def assess(
    delta: Delta,
    report: AttackReport | None,
    scorers: Sequence[Scorer],
    split: Split,
    datasets: Mapping[str, Dataset],
    findings: preflight.Findings,
    differentiable: Network | None,
) -> tuple[Scores, Evidence]:
    """`report` is None for a stored δ. There is a scorer for each attacked model, and the first is the subject.

    `differentiable` is what gave the attack its gradients, if anything did.
    """
    (scorer, *others), scored, task = scorers, split.scored, scorers[0].task
    labels = scored.labels(task)
    clean = scorer.answers(scored) if findings.varies else scorer.cached_clean_answers(scored)
    if not scored.synthetic:  # preflight saw only a sample
        preflight.check_answers(task, clean, labels)
    scorer = replace(scorer, task=(task := task.among(clean)))
    after = scorer.answers(scored, delta)
    fooled, comparison = task.fooled(clean, after), task.compare(clean, after, labels)
    correct, target = comparison.correct, comparison.target
    judged = np.ones_like(fooled) if comparison.judged is None else comparison.judged
    sent = comparison.targeted_success
    if report and target and not target[0].any():
        raise SetupError(f"all {len(scored)} scored images meet the target even without δ; give images that do not")
    low = (fooled.mean() if sent is None else sent) < 0.5
    scores = Scores(
        fooling_rate=fooled.mean(),
        ci95=wilson(float(fooled.mean()), len(scored)),
        images=len(scored),
        scored_on=split.scored_on,
        task=task.name,
        perturbation=split.origin and Source(**dict(split.origin)),
        error_rate=correct and 1 - correct[1][judged].mean(),
        clean_accuracy=correct and correct[0][judged].mean(),
        perturbed_accuracy=correct and correct[1][judged].mean(),
        accuracy_images=correct and judged.sum(),
        targeted_success=sent,
        targeted_images=target and target[0].sum(),
        extra_models={other.task.model.name: other.fooling_rate(scored, delta) for other in others},
        **scorer.threat.size_of(delta),
        psnr_db=scorer.psnr(scored, delta),
        stop_reason=report.stop_reason if report else "evaluated",
        gradients_from=report and report.gradients_from,
        loss_fell=report and report.loss_fell,
        late_gain=report and report.late_gain,
        controls=controls.measure(scorer, scored, clean, fooled, findings, split.rule.split_seed),
        per_image=per_image.measure(scorer, differentiable, scored, clean, delta) if differentiable and low else None,
        **comparison.figures,
        diagnostics=[*diagnostics.of_split(split, attacked=bool(report)), *diagnostics.of_datasets(datasets)],
    )
    from_noise, judged_on = report.rate_from_noise if report else (0, 0)
    descends = partial(controls.beats_noise, from_noise, judged_on, scorer, scored, clean, split.rule.split_seed)
    scores.diagnostics.extend(diagnostics.of_scores(scores, findings.varies, descends))
    scores.diagnostics.extend(task.diagnostics(clean, labels, scored.synthetic, attacked=bool(report)))
    scores.diagnostics.extend(_of_attack(report, scorer, split.fitting, scores) if report else ())
    return scores, Evidence(
        fooled=_bits(fooled),
        sent_to_target=target and _bits(target[1], target[0]),
        correct_clean=correct and _bits(correct[0], judged),
        correct_perturbed=correct and _bits(correct[1], judged),
        examples=scorer.examples(scored, delta, clean, after),
    )


def _of_attack(report: AttackReport, scorer: Scorer, fitting: Subset, scores: Scores) -> Iterator[Diagnostic]:
    yield from report.diagnostics
    yield from diagnostics.of_gradient_source(report.gradients_from)
    if not fitting.synthetic:
        used = fitting[np.unique(report.most_used[: max(12, controls.subsample(scores.images) // 2)])]
        rate = scores.fooling_rate if scores.targeted_success is None else scores.targeted_success
        yield from diagnostics.of_overfitting(rate, lambda: scorer.attacked_rate(used, report.delta), len(used))


def _bits(flags: Flags, counted: Flags | bool = True) -> str:
    return np.where(counted, flags + ord("0"), ord("-")).astype(np.uint8).tobytes().decode()
