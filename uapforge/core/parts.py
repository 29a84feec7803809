"""Reads a spec into a job's parts. Each form of a task, a threat or an attack is chosen here, and nowhere else."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from uapforge.core.attacks import recipes
from uapforge.core.attacks.attack import Attack
from uapforge.core.attacks.gradient import GradientAttack
from uapforge.core.evaluation import synthetic
from uapforge.core.evaluation.split import Split, SplitRule, split
from uapforge.core.inputs import Inputs, StoredDelta
from uapforge.core.models.classifier import Classifier
from uapforge.core.tasks.single_label.task import SingleLabel, class_index
from uapforge.core.tasks.task import Task
from uapforge.core.threats import eight_bit
from uapforge.core.threats.additive import Additive
from uapforge.core.threats.threat import Shape, Threat
from uapforge.datasets.decoded import Decoded
from uapforge.errors import InputError
from uapforge.files.cache import Cache
from uapforge.files.perturbations import Delta, levels_of
from uapforge.schemas.options import Budget
from uapforge.schemas.spec import JobSpec


@dataclass(frozen=True)
class Parts:
    inputs: Inputs
    tasks: list[Task]
    """One for each attacked model. The first is the job's subject."""
    stand_in: Task | None
    """Of the model that gives the gradients in the subject's place."""
    threat: Threat
    attack: Attack | None
    """None if the job only scores `stored`."""
    stored: Delta | None
    """The δ to score or to start from."""
    split: Split
    fitting: Tensor
    validation: Tensor
    """Those images of the split, decoded and on the device."""


def make_parts(spec: JobSpec, inputs: Inputs, cache: Cache, device: torch.device) -> Parts:
    attacked = _attacked_models(spec, inputs)
    for model in inputs.models.values():
        model.to(device)
    shape = attacked[0].shape
    tasks, stored, attack = tasks_of(spec, attacked), _stored(spec, inputs, shape), _attack(spec, shape)
    wanted = attack.images_wanted(shape, device.type == "cuda") if attack else (0, 0)
    images = split_of(spec, inputs, cache, wanted, stored)
    images.scored.labels(tasks[0])  # refuses those that do not fit the model, before any image is decoded
    images.scored.images.prepare(images.scored.rows[:32])  # for preflight, whose time counts
    fitting, validation = images.fitting.pixels(device), images.validation.pixels(device)
    delta = stored.delta if stored else None
    stand_in = replace(tasks[0], model=inputs.models[spec.fit_on]) if spec.fit_on else None
    return Parts(inputs, [*tasks], stand_in, threat_of(spec, shape, delta), attack, delta, images, fitting, validation)


def default_gradients(spec: JobSpec, shape: Shape) -> int:
    return recipes.default_gradients(shape, slow=spec.target is not None or spec.min_psnr is not None)


def tasks_of(spec: JobSpec, attacked: list[Classifier]) -> list[SingleLabel]:
    target = None if spec.target is None else class_index(attacked[0], spec.target)
    return [SingleLabel(model, target, bool(spec.task), spec.single_class, spec.ignore_labels) for model in attacked]


def threat_of(spec: JobSpec, shape: Shape, stored: Delta | None) -> Threat:
    if spec.perturbation and stored is not None:
        return Additive.enclosing(stored, spec.norm)
    return Additive.within(shape, spec.norm, spec.xi, spec.min_psnr)


def _attack(spec: JobSpec, shape: Shape) -> Attack | None:
    if spec.perturbation:
        return None
    recipe = recipes.Recipe(spec.recipe, spec.smoke, spec.data_free, spec.tuning, spec.prior)
    gradients = recipe.gradient_budget(spec.budget, default_gradients(spec, shape), 1 + len(spec.extra_models))
    return GradientAttack(
        recipe,
        gradients,
        spec.budget.seconds,
        spec.budget.queries,
        spec.budget == Budget(),
        spec.stop_at,
        spec.validate_every,
        spec.seed,
    )


def _attacked_models(spec: JobSpec, inputs: Inputs) -> list[Classifier]:
    """Once all of the job's models are known to suit each other."""
    attacked = [inputs.models[name] for name in (spec.model, *spec.extra_models)]
    model = attacked[0]
    for name, other in inputs.models.items():
        if not spec.task:
            other.check_task_is_supported()
        only_ranks = other not in attacked and name != spec.fit_on
        if other.shape != model.shape or not (only_ranks or other.classes.count == model.classes.count):
            raise InputError(
                f"{other.name} takes {other.shape} and has {other.classes.count} classes, but {model.name} "
                f"takes {model.shape} and has {model.classes.count}; use models that agree"
            )
    return attacked


def _stored(spec: JobSpec, inputs: Inputs, shape: Shape) -> StoredDelta | None:
    """As an 8-bit image of that shape would take it."""
    if not (name := spec.perturbation or spec.start_from):
        return None
    delta = eight_bit.fitted_to(inputs.perturbations[name].delta, shape, spec.resize_perturbation)
    return replace(inputs.perturbations[name], delta=(levels_of(delta) / 255).astype(np.float32))


def split_of(spec: JobSpec, inputs: Inputs, cache: Cache, wanted: tuple[int, int], stored: StoredDelta | None) -> Split:
    model = inputs.models[spec.model]
    real = [
        Decoded(inputs.datasets[name], model.transform, cache) for name in (spec.dataset, spec.eval_dataset) if name
    ]
    made_up = Decoded(synthetic.dataset(model.shape, cache), model.transform, cache) if spec.data_free else None
    holdout = None if spec.perturbation and not spec.held_out_only else spec.holdout
    most_scored = spec.max_scored or (recipes.SMOKE_IMAGES if spec.smoke else None)
    rule = SplitRule(holdout, *wanted, most_scored, spec.split_seed, spec.seed)
    return split(real, made_up, rule, stored)
