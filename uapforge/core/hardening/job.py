"""A hardening job: attack a model, train a copy of it, and attack that afresh.

Both attacks are ordinary jobs on the same held-out images, which training never sees. The second is on the copy as it
loads from the files that the user gets.
"""

import math
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from uapforge.core import parts, snapshots
from uapforge.core.callbacks import Callbacks
from uapforge.core.cost import CostCounter
from uapforge.core.evaluation import per_image
from uapforge.core.evaluation.scorer import Scorer
from uapforge.core.evaluation.split import Subset
from uapforge.core.hardening import faults
from uapforge.core.hardening.stages import Stages
from uapforge.core.hardening.training import Plan, Training
from uapforge.core.inputs import Inputs
from uapforge.core.job import run_job
from uapforge.core.models.classifier import Classifier
from uapforge.core.runtime.module_copies import unwrapped_copy
from uapforge.core.runtime.precision import exact_float32, fast_float32
from uapforge.core.runtime.shared_cores import sharing_cores
from uapforge.errors import InputError, SetupError
from uapforge.files.cache import Cache
from uapforge.files.perturbations import Delta
from uapforge.pipelines.checks import OUTDONE, RETRY_FACTORS
from uapforge.schemas.hardening import HardeningOutcome, HardeningResult
from uapforge.schemas.options import Budget
from uapforge.schemas.results import CurvePoint, Result
from uapforge.schemas.spec import JobSpec


@exact_float32()
def run_hardening(
    spec: JobSpec,
    load: Callable[[], Inputs],
    cache: Cache,
    device: torch.device,
    callbacks: Callbacks,
    checkpoint: bytes | None = None,
) -> HardeningOutcome:
    assert spec.harden
    callbacks.phase("loading")
    inputs = load()
    original = inputs.models[spec.model]
    _check_trainable(original)
    if (task := spec.task or original.task) not in (None, "single_label"):
        raise InputError(f"only single-label classifiers can be hardened, and the task here is {task}", "task")
    original.to(device)
    images = parts.split_of(spec, inputs, cache, (sys.maxsize, 0), None)
    plan = Plan.of(original.shape, spec.budget, spec.harden)
    attacks = (plan.gradients or math.inf) / parts.default_gradients(spec, original.shape)
    stages = Stages(callbacks, checkpoint, attacks, plan.seconds)
    done, threat = stages.done, parts.threat_of(spec, original.shape, None)

    def scorer_of(model: Classifier) -> Scorer:
        return Scorer(parts.tasks_of(spec, [model])[0], threat, spec.processing, cache, CostCounter(callbacks.alive))

    def attack(stage: str, model: Classifier, seed: int, gradients: int | None = None) -> tuple[Result, Delta]:
        fields = {"harden": None, "model": model.name, "budget": Budget(gradients=gradients), "seed": seed}
        given = replace(inputs, models={model.name: model})
        outcome = run_job(spec.model_copy(update=fields), lambda: given, cache, device, stages, stages.begin(stage))
        return _with_per_image(outcome.result, outcome.delta, scorer_of(model), images.scored), outcome.delta

    if "before" not in done:
        first, delta = attack("before", original, _fresh(spec.seed, 1))
        done["before"] = {"result": first.model_dump_json(), "delta": torch.from_numpy(delta)}
    before = Result.model_validate_json(done["before"]["result"])
    if before.gradients_from != "model":
        raise SetupError(
            f"{original.name} rounds its input or hides its gradients, so it cannot be trained as it is; "
            "harden the network without that step, and give a step on the input as processing"
        )
    if "weights" not in done:
        saved = stages.begin("training")
        done |= _train(Training(plan, original, threat, images.fitting, spec.processing, spec.seed), stages, saved)
    trained, files = _saved_and_loaded(original, done["weights"])
    try:
        after = _with_retries(lambda budget: attack("after", trained, _fresh(spec.seed, 2), budget)[0], done)
    except SetupError as error:  # the original passed the same checks
        finding = str(error).partition(". ")[0]
        raise SetupError(f"the model collapsed in training: {finding}. Lower harden.learning_rate") from error

    scorer, scored = scorer_of(trained), images.scored
    clean = scorer.cached_clean_answers(scored)
    changed = float(scorer.task.fooled(scorer_of(original).cached_clean_answers(scored), clean).mean())
    transferred = float(scorer.task.fooled(clean, scorer.answers(scored, done["before"]["delta"].numpy())).mean())
    found = [*faults.of_answers(spec.harden, before, after, changed), *faults.of_attacks(before, after, transferred)]
    result = HardeningResult(
        hardened=not found,
        faults=found,
        before=before,
        after=after,
        changed_answers=changed,
        transferred_rate=transferred,
        spec=spec.model_dump(mode="json"),
        plan=done["plan"],
    )
    return HardeningOutcome(result, [CurvePoint(**row) for row in done["curve"]], files, trained.summary())


def _with_retries(attack: Callable[[int | None], Result], done: dict[str, Any]) -> Result:
    """The strongest result. While that is no better than a control, the attack runs again with a larger budget."""

    def strongest() -> Result:
        return max(results, key=lambda result: result.fooling_rate)

    results = [Result.model_validate_json(each) for each in done.setdefault("after", [])]
    for factor in (None, *RETRY_FACTORS)[len(results) :]:
        if results and not strongest().has(OUTDONE):
            break
        results.append(attack(factor and factor * results[0].provenance.plan["gradients"]))
        done["after"].append(results[-1].model_dump_json())
    return strongest()


def _check_trainable(model: Classifier) -> None:
    if not model.save or not any(True for _ in model.reference.parameters()):
        raise InputError(
            f"{model.name} has no PyTorch weights to train, as an ONNX file or a function has none. Send the "
            "checkpoint that it was made from (`uapforge models add NAME FILE --arch ARCH`); or, if its "
            "architecture is your own, give the nn.Module to `uapforge.harden`",
            "model",
        )


def _fresh(seed: int, stage: int) -> int:
    """For an attack: apart from the training's seed, and from the first few, which a gate takes."""
    return (seed + 1000 * stage) % 2**31


@sharing_cores()
def _train(training: Training, stages: Stages, checkpoint: bytes | None) -> dict[str, Any]:
    training.cost.on_work = stages.alive
    if checkpoint:
        training.restore(snapshots.loads(checkpoint))
    with fast_float32():
        for point in training.run():
            stages.point(point, training.spent, None)
            stages.resumable(training.steps, lambda: snapshots.dumps(training.snapshot()))
    weights = training.finish()
    took = {"gradients": training.cost.gradient_images, "seconds": training.cost.seconds}
    return {
        "weights": weights,
        "curve": training.rows,
        "steps": training.steps,
        "plan": asdict(training.plan) | took | {"images": len(training.images), "crop": training.crop},
    }


def _saved_and_loaded(original: Classifier, weights: dict[str, torch.Tensor]) -> tuple[Classifier, dict[str, bytes]]:
    assert original.save
    network = unwrapped_copy(original.reference.get_submodule("network")).cpu()
    network.load_state_dict(weights)
    with tempfile.TemporaryDirectory() as folder:
        model = original.save(network, f"the copy of {original.name}"[:200], Path(folder))
        return model, {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def _with_per_image(result: Result, delta: Delta, scorer: Scorer, scored: Subset) -> Result:
    """A job leaves that attack out where δ fools most images anyway."""
    if result.per_image or result.gradients_from != "model":
        return result
    measured = per_image.measure(
        scorer, scorer.task.model.reference, scored, scorer.cached_clean_answers(scored), delta
    )
    return result.model_copy(update={"per_image": measured})
