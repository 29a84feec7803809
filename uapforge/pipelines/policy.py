"""A gate's policy: its limits, and the attacks that it stands for."""

import math
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from uapforge.errors import InputError, parsed
from uapforge.schemas.fields import Strict
from uapforge.schemas.options import Budget, Prior, Tuning
from uapforge.schemas.spec import JobSpec

SHORTCUTS = ("perturbation", "smoke", "data_free", "stop_at", "start_from")
"""Fields that make a job something else than one whole attack."""
_DEFAULT_SEEDS = 3
_BRIEF_GRADIENTS, _BRIEF_SCORED = 256, 100
_MOST_HELD_OUT = 0.5


def _written_out(limit: object) -> object:
    """An unset variable leaves a limit empty, and YAML reads `on` and `no` as numbers."""
    if limit is None or isinstance(limit, bool):
        raise ValueError("this limit has no number; give one from 0 to 1, or remove its line")
    return limit


Limit = Annotated[Annotated[float, Field(ge=0, le=1)] | None, BeforeValidator(_written_out)]


class Policy(Strict):
    """What a model must meet. Rates are fractions."""

    spec: dict[str, Any] = {}
    """The job spec to attack with, without `model`."""
    seeds: Annotated[int, Field(ge=1, le=20)] = _DEFAULT_SEEDS
    """Attacks on each model with that spec."""
    max_fooling_rate: Limit = None
    """For the strongest of every δ and the controls. With a `target`, for the share sent to it."""
    min_clean_accuracy: Limit = None
    """Needs labels."""
    min_perturbed_accuracy: Limit = None
    """Under the δ that lowers it most. Needs labels, and no `target`."""
    max_regression: Limit = None
    """How much higher that rate may be than the baseline's, beyond seed noise."""

    @model_validator(mode="after")
    def _check_something_is_asked(self) -> Self:
        if not self.model_dump(exclude={"spec", "seeds"}, exclude_none=True):
            raise ValueError("the policy sets no limit, so it could never fail")
        return self

    def specs(self, model: str) -> list[JobSpec]:
        """The policy's own attacks."""
        if empty := [field for field in _empty_fields(self.spec) if field != "stop_at"]:
            raise InputError(f"spec.{empty[0]} is empty; give it a value, or remove its line")
        first = parsed(JobSpec, {"stop_at": None} | self.spec | {"model": model}, "spec")
        first.check_is_attack()
        if first.budget.seconds:
            raise InputError("a slow machine would pass a weak model; give the gate a budget of gradients")
        if shortcuts := [field for field in SHORTCUTS if getattr(first, field)]:
            raise InputError(f"a gate needs a full attack; remove {shortcuts[0]} from its spec")
        if first.target is not None and self.min_perturbed_accuracy is not None:
            raise InputError("a δ with a target is not the one that lowers accuracy most; use two policies")
        return [first.model_copy(update={"seed": first.seed + offset}) for offset in range(self.seeds)]

    def brief_spec(self, model: str) -> JobSpec | None:
        """A short form of the default attack, to run first. None if it could fail no limit, or would save no time."""
        own = self.specs(model)[0]
        limits = self.max_fooling_rate, self.min_clean_accuracy, self.min_perturbed_accuracy
        if limits == (None, None, None) or own.searches or (own.budget.gradients or math.inf) <= 4 * _BRIEF_GRADIENTS:
            return None
        changes = {"budget": Budget(gradients=_BRIEF_GRADIENTS), "max_scored": _BRIEF_SCORED, "seed": own.seed}
        return self.default_specs(model, 0)[0].model_copy(update=changes)

    def default_specs(self, model: str, default_gradients: int) -> list[JobSpec]:
        """The attacks that every pass rests on: the policy's threat and images, and nothing of how it attacks.

        Only a larger budget carries over, and the settings that save memory without changing a step.
        """
        own = self.specs(model)[0]
        changes = {
            "recipe": "auto",
            "prior": Prior(),
            "budget": own.budget if (own.budget.gradients or 0) >= default_gradients else Budget(),
            "tuning": Tuning(micro_batch=own.tuning.micro_batch, update_on_cpu=own.tuning.update_on_cpu),
            "extra_models": (),
            "fit_on": None,
            "validate_every": None,
            "holdout": min(own.holdout, _MOST_HELD_OUT),
        }
        return [own.model_copy(update=changes | {"seed": seed}) for seed in range(_DEFAULT_SEEDS)]


def _empty_fields(values: dict[str, Any]) -> list[str]:
    inner = [
        f"{key}.{field}" for key, value in values.items() if isinstance(value, dict) for field in _empty_fields(value)
    ]
    return [key for key, value in values.items() if value is None] + inner
