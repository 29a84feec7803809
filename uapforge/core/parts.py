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
from uapforge.core.models.backbones import backbone_of
from uapforge.core.models.classifier import Classifier
from uapforge.core.tasks.embedding.task import Embedding
from uapforge.core.tasks.multi_label.task import MultiLabel, thresholds_of
from uapforge.core.tasks.single_label.task import SingleLabel
from uapforge.core.tasks.task import Task
from uapforge.core.threats.additive import Additive
from uapforge.core.threats.patch import Pasted
from uapforge.core.threats.stored import delta_shape, fitted_to, patch_of
from uapforge.core.threats.threat import Shape, Threat
from uapforge.datasets.decoded import Decoded
from uapforge.errors import InputError
from uapforge.files.cache import Cache
from uapforge.files.perturbations import Delta, levels_of
from uapforge.schemas.options import Budget
from uapforge.schemas.spec import JobSpec
from uapforge.schemas.tasks import TaskName


@dataclass(frozen=True)
class Parts:
    spec: JobSpec
    """With the patch that a stored δ turns out to be, and its size in pixels."""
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
    task = _task_name(spec, inputs.models[spec.model])
    if task == "embedding":
        inputs = replace(inputs, models={name: backbone_of(model) for name, model in inputs.models.items()})
    attacked = _attacked_models(spec, inputs, task)
    for model in inputs.models.values():
        model.to(device)
    shape = attacked[0].shape
    spec = _with_patch(spec, inputs, shape)
    tasks, stored, attack = tasks_of(spec, attacked), _stored(spec, inputs, shape), _attack(spec, shape)
    wanted = attack.images_wanted(shape, device.type == "cuda") if attack else (0, 0)
    images = split_of(spec, inputs, cache, wanted, stored)
    images.scored.labels(tasks[0])  # refuses those that do not fit the model, before any image is decoded
    images.scored[:32].pixels(device)  # decodes them for preflight, whose time counts
    fitting, validation = images.fitting.pixels(device), images.validation.pixels(device)
    delta = stored.delta if stored else None
    stand_in = tasks_of(spec, [attacked[0], inputs.models[spec.fit_on]])[1] if spec.fit_on else None
    threat = threat_of(spec, shape, delta)
    return Parts(spec, inputs, tasks, stand_in, threat, attack, delta, images, fitting, validation)


def default_gradients(spec: JobSpec, shape: Shape) -> int:
    return recipes.default_gradients(shape, slow=not spec.patch and (spec.target is not None or bool(spec.min_psnr)))


def tasks_of(spec: JobSpec, attacked: list[Classifier]) -> list[Task]:
    """The first model says what the task is, unless the spec does."""
    task, threshold, checks = _task_name(spec, attacked[0]), spec.threshold, (spec.single_class, spec.ignore_labels)
    given = {
        "target": spec.target is not None and task == "embedding",
        "target_present": not spec.target_present and task != "multi_label",
        "threshold": threshold is not None and task == "single_label",
        "prior": task != "single_label" and (spec.prior.type == "boundary" or spec.prior.subset),
    }
    if field := next((name for name, is_idle in given.items() if is_idle), None):
        what = "the boundary prior or prior.subset" if field == "prior" else field
        raise InputError(f"{what} does not apply to the task {task}; remove it, or set task", field)
    if task == "embedding":
        if isinstance(threshold, tuple | dict):
            raise InputError("for embeddings, give one number: the least cosine of a match", "threshold")
        return [Embedding(model, threshold, *checks) for model in attacked]
    target = None if spec.target is None else attacked[0].class_index(spec.target, "target")
    if task == "multi_label":
        thresholds = thresholds_of(attacked[0], threshold)
        return [MultiLabel(model, thresholds, target, spec.target_present, *checks) for model in attacked]
    return [SingleLabel(model, target, bool(spec.task), *checks) for model in attacked]


def _task_name(spec: JobSpec, subject: Classifier) -> TaskName:
    return spec.task or subject.task or "single_label"


def threat_of(spec: JobSpec, shape: Shape, stored: Delta | None) -> Threat:
    if spec.patch:
        return Pasted(delta_shape(spec.patch, shape), spec.patch, shape[1] * shape[2], spec.split_seed)
    if spec.perturbation and stored is not None:
        return Additive.enclosing(stored, spec.norm)
    return Additive.within(shape, spec.norm, spec.xi, spec.min_psnr)


def _with_patch(spec: JobSpec, inputs: Inputs, shape: Shape) -> JobSpec:
    stored = inputs.perturbations.get(spec.perturbation or spec.start_from or "")
    if not (patch := patch_of(spec.patch, stored.delta, stored.origin) if stored else spec.patch):
        return spec
    if spec.start_from and not spec.patch:
        raise InputError(f"{spec.start_from} is a patch; to go on from it, set patch.size to {patch.size}", "patch")
    return spec.model_copy(update={"patch": patch.model_copy(update={"size": delta_shape(patch, shape)[1]})})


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


def _attacked_models(spec: JobSpec, inputs: Inputs, task: TaskName) -> list[Classifier]:
    """Once all of the job's models are known to suit each other."""
    attacked = [inputs.models[name] for name in (spec.model, *spec.extra_models)]
    model = attacked[0]
    for name, other in inputs.models.items():
        if not spec.task and other.task not in (None, task):
            raise InputError(f"{other.name} is a model of the task {other.task}, and {model.name} is not", "task")
        only_ranks = other not in attacked and name != spec.fit_on and task == "single_label"
        if task == "embedding" and other is not model:
            raise InputError(
                f"the embeddings of {other.name} cannot be compared with those of {model.name}; fit δ on one model, "
                "and evaluate it on the other"
            )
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
    delta = fitted_to(inputs.perturbations[name].delta, spec.patch, shape, spec.resize_perturbation)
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
