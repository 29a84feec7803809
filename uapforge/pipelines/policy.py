"""A gate's policy: its limits, and the attacks that it stands for."""

import math
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from uapforge.errors import InputError, parsed
from uapforge.schemas.fields import Strict, is_plain_json
from uapforge.schemas.options import Budget, Norm, Prior, Tuning
from uapforge.schemas.spec import THREAT_FIELDS, JobSpec

SHORTCUTS = ("perturbation", "smoke", "data_free", "stop_at", "start_from")
"""Fields that make a job something else than one whole attack."""
_DEFAULT_SEEDS = 3
_BRIEF_GRADIENTS, _BRIEF_SCORED = 256, 100
_MOST_HELD_OUT = 0.5
_BOUND = {"norm", "xi", "min_psnr"}


def _written_out(limit: object) -> object:
    """An unset variable leaves a limit empty, and YAML reads `on` and `no` as numbers."""
    if limit is None or isinstance(limit, bool):
        raise ValueError("this limit has no number; give one from 0 to 1, or remove its line")
    try:
        text = str(limit).strip()
        share = round(float(text[:-1]) / 100, 12) if text.endswith("%") else float(text)
    except ValueError:
        raise ValueError("give a share from 0 to 1, or a percentage such as 25%") from None
    if 1 < share <= 100 and not text.endswith("%"):
        raise ValueError(f"a limit is a share from 0 to 1; did you mean {share:g}%?")
    return share


Limit = Annotated[
    Annotated[float, Field(ge=0, le=1)] | None, BeforeValidator(_written_out, json_schema_input_type=float | str)
]


class Limits(Strict):
    max_fooling_rate: Limit = None
    """For the strongest of every δ and the controls. With a `target`, for the share sent to it."""
    min_clean_accuracy: Limit = None
    """Needs labels."""
    min_perturbed_accuracy: Limit = None
    """Under the δ that lowers it most. Needs labels, and no `target`."""
    max_regression: Limit = None
    """How much higher the fooling rate may be than the baseline's, beyond seed noise."""

    @model_serializer(mode="wrap")
    def _without_empty_fields(self, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        """One that was not given would be refused when read again. A return type would hide the schema."""
        return {name: value for name, value in dump(self).items() if value is not None or name in self.model_fields_set}

    def limits(self) -> dict[str, float]:
        return self.model_dump(include=set(Limits.model_fields))


class Threat(Limits):
    """One of a policy's threats. Its fields replace those of the policy's `spec`, and its limits the policy's."""

    norm: Norm | None = None
    xi: Any = None
    min_psnr: Any = None
    patch: dict[str, Any] | None = None
    processing: dict[str, Any] | None = None
    target: Any = None
    target_present: bool | None = None

    def over(self, spec: dict[str, Any]) -> dict[str, Any]:
        own = {field: getattr(self, field) for field in THREAT_FIELDS if field in self.model_fields_set}
        return {field: value for field, value in spec.items() if not self.replaces(field)} | own

    def replaces(self, field: str) -> bool:
        given = self.model_fields_set
        if field == "patch":
            return bool(given & {"patch", *_BOUND})
        return field in THREAT_FIELDS and (field in given or (field in _BOUND and "patch" in given))


class Policy(Limits):
    """What a model must meet. A limit is a share from 0 to 1, or a percentage such as `25%`."""

    spec: dict[str, Any] = {}
    """The job spec to attack with, without `model`."""
    threats: Annotated[tuple[Threat, ...], Field(max_length=8)] = ()
    """Several threats to pass under, in place of the one in `spec`."""
    seeds: Annotated[int, Field(ge=1, le=20)] = _DEFAULT_SEEDS
    """Attacks on each model under each threat."""

    @model_validator(mode="after")
    def _check_something_is_asked(self) -> Self:
        if not (self.threats or self.limits()):
            raise ValueError("the policy sets no limit, so it could never fail")
        for number, threat in enumerate(self.threats):
            if not (self.limits() | threat.limits()).keys() - {"min_clean_accuracy"}:
                raise InputError("no limit applies to this threat", f"threats.{number}.max_fooling_rate")
        return self

    def check(self, model: str, at: str = "") -> None:
        """Refuses what could not be run or trusted, before any work. `at` is the policy's path in a request."""
        if not is_plain_json(self.model_dump()):
            raise InputError("a policy must be plain JSON: no dates, NaN or lone surrogates")
        for field in self.spec:
            if self.threats and all(threat.replaces(field) for threat in self.threats):
                message = f"every threat replaces spec.{field}, which would go untested; make it a threat, or remove it"
                raise InputError(message, f"{at}spec.{field}")
        if self.threats:
            common = {field: value for field, value in self.spec.items() if field not in THREAT_FIELDS}
            parsed(JobSpec, common | {"model": model}, at=f"{at}spec")
        for number, policy in enumerate(self.for_each_threat()):
            policy.specs(model, f"{at}threats.{number}" if self.threats else f"{at}spec")

    def for_each_threat(self) -> list["Policy"]:
        """Policies with one threat each, in their `spec`. The methods below are for those."""
        changes = ({"spec": threat.over(self.spec), "threats": ()} | threat.limits() for threat in self.threats)
        return [self.model_copy(update=change) for change in changes] or [self]

    def specs(self, model: str, at: str = "spec") -> list[JobSpec]:
        """The policy's own attacks."""
        if empty := [field for field in _empty_fields(self.spec) if field != "stop_at"]:
            raise InputError(f"{at}.{empty[0]} is empty; give it a value, or remove its line")
        first = parsed(JobSpec, {"stop_at": None} | self.spec | {"model": model}, at=at)
        first.check_is_attack()
        if first.budget.seconds:
            raise InputError("a slow machine would pass a weak model; give the gate a budget of gradients")
        if shortcuts := [field for field in SHORTCUTS if getattr(first, field)]:
            raise InputError(f"a gate needs a full attack; remove {shortcuts[0]} from its spec")
        if first.target is not None and self.min_perturbed_accuracy is not None:
            raise InputError("a δ with a target does not lower accuracy most; limit that under a threat without one")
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
