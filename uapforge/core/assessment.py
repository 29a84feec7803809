"""Puts a job's result together from what the scorer measures."""

from importlib.metadata import version

import numpy as np
from numpy.typing import NDArray

from uapforge.core import diagnostics, preflight, recipes, scoring
from uapforge.core.breakdown import breakdown
from uapforge.core.constraint import Constraint
from uapforge.core.devices import device_name
from uapforge.core.fitting import Fit
from uapforge.core.label_order import other_order
from uapforge.core.meter import Meter
from uapforge.core.setup import Setup
from uapforge.core.split import Part
from uapforge.files import origins, perturbations
from uapforge.files.cache import Cache
from uapforge.files.perturbations import Delta
from uapforge.intervals import wilson
from uapforge.schemas.results import Cost, Evidence, Provenance, Result, Source


def assess(
    setup: Setup, delta: Delta, fit: Fit | None, findings: preflight.Findings, cost: Cost, cache: Cache, meter: Meter
) -> tuple[Result, Evidence]:
    spec, scored, labels = setup.spec, setup.split.scored, setup.labels
    scorer, *others = (scoring.Scorer(spec, model, setup.device, meter) for model in setup.attacked)
    clean = scorer.answers(scored) if findings.varies else scorer.cached_clean_answers(scored, cache)
    if not scored.synthetic:  # preflight saw only a sample
        preflight.check_answers(spec, setup.model, clean, labels)
    after = scorer.answers(scored, delta)
    fooled, levels = clean.classes != after.classes, perturbations.levels_of(delta)
    right = None if labels is None else (clean.classes == labels, after.classes == labels)
    targeted, elsewhere = setup.target is not None, (clean.classes != setup.target) & (labels != setup.target)
    sent = elsewhere & (after.classes == setup.target)
    result = Result(
        fooling_rate=fooled.mean(),
        ci95=wilson(float(fooled.mean()), len(scored)),
        images=len(scored),
        scored_on=setup.split.scored_on,
        classes=setup.model.classes.count,
        perturbation=setup.stored_origin and Source(**dict(setup.stored_origin)),
        error_rate=right and 1 - right[1].mean(),
        clean_accuracy=right and right[0].mean(),
        perturbed_accuracy=right and right[1].mean(),
        targeted_success=sent.sum() / max(1, elsewhere.sum()) if targeted else None,
        targeted_images=elsewhere.sum() if targeted else None,
        extra_models={other.model.name: other.fooling_rate(scored, delta) for other in others},
        linf=np.abs(levels).max() / 255,
        l2=np.linalg.norm(levels / 255),
        psnr_db=scoring.psnr(scored, delta),
        stop_reason="evaluated" if not fit else "stop_at" if fit.tracker.reached else "budget",
        loss_fell=fit and diagnostics.loss_fell(fit.tracker),
        late_gain=fit and diagnostics.late_gain(fit.tracker),
        controls=scorer.controls(scored, clean, fooled, _bound(setup, delta), findings.temperature, findings.varies),
        breakdown=breakdown(clean, after, labels, setup.model.classes),
        diagnostics=[*diagnostics.of_stored_delta(setup), *diagnostics.of_data(setup)],
        cost=cost,
        provenance=_provenance(setup, delta, fit),
    )
    order = None if labels is None else other_order(clean.classes, labels, setup.model.classes)
    result.diagnostics.extend(diagnostics.of_result(spec, result, setup.model.classes.count, findings.varies, order))
    if fit:
        result.diagnostics.extend(diagnostics.of_fit(spec, fit, result))
        result.diagnostics.extend(diagnostics.of_saturation(setup.model, clean))
    if fit and not spec.data_free:
        drawn = _most_drawn(setup.split.fitting, fit, max(12, scoring.subsample(len(scored)) // 2))
        result.diagnostics.extend(diagnostics.of_overfitting(result, scorer.fooling_rate(drawn, delta), len(drawn)))
    return result, Evidence(
        fooled=_bits(fooled),
        sent_to_target="".join(np.where(elsewhere, list(_bits(sent)), "-")) if targeted else None,
        correct_clean=right and _bits(right[0]),
        correct_perturbed=right and _bits(right[1]),
        examples=scorer.examples(scored, delta, clean, after),
    )


def _bound(setup: Setup, delta: Delta) -> Constraint:
    """What the controls may use: the job's bound, or a stored δ's own norm."""
    if not setup.spec.perturbation:
        return Constraint.of(setup.spec, setup.model.shape)
    peak = float(np.abs(delta).max())
    return Constraint(peak, peak) if setup.spec.norm == "linf" else Constraint(1, float(np.sqrt(np.mean(delta**2))))


def _most_drawn(fitting: Part, fit: Fit, count: int) -> Part:
    draws = fit.descent.sampler.draws
    views = draws.argsort(descending=True, stable=True)[: min(count, int(draws.count_nonzero()))]
    return Part(fitting.images, fitting.rows[np.unique(views.cpu().numpy() % len(fitting))])


def _provenance(setup: Setup, delta: Delta, fit: Fit | None) -> Provenance:
    hashes = {f"model {name}": model.sha256 for name, model in setup.inputs.models.items()}
    hashes |= {f"dataset {name}": dataset.sha256 for name, dataset in setup.inputs.datasets.items()}
    hashes |= {"scored": setup.split.scored.sha256, "delta": origins.sha256_of(delta)}
    return Provenance(
        spec=setup.spec.model_dump(mode="json"),
        plan=fit.plan if fit else {},
        hashes=hashes,
        files={name: model.files for name, model in setup.inputs.models.items()},
        datasets={name: dataset.summary(20) for name, dataset in setup.inputs.datasets.items()},
        recipe_version=recipes.VERSION,
        default_gradients=recipes.default_gradients(setup.spec, setup.model.shape),
        versions={package: version(package) for package in ("uapforge", "torch", "timm", "pillow")},
        device=device_name(setup.device),
    )


def _bits(flags: NDArray[np.bool_]) -> str:
    return (flags.astype(np.uint8) + ord("0")).tobytes().decode()
