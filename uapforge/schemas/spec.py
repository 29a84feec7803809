"""The job spec: one frozen model for the API, the CLI, the worker and the docs."""

from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    field_serializer,
    model_validator,
)

from uapforge.errors import InputError
from uapforge.schemas.fields import (
    AssetKind,
    Count,
    Reference,
    Seed,
    Share,
    Strict,
    Text,
    Xi,
    described_as,
    levels_within,
    shown_xi,
)
from uapforge.schemas.options import Budget, Hardening, Norm, Prior, PriorName, Processing, RecipeName, Tuning
from uapforge.schemas.patch import Patch
from uapforge.schemas.tasks import TaskName, Threshold

_CLASSIC_PRIOR = {"type": "entropy", "topk_ratio": 0.25}
_FOR_HARDENING = (
    *("harden", "model", "dataset", "eval_dataset", "norm", "xi", "min_psnr", "processing", "budget", "holdout"),
    *("max_scored", "task", "single_class", "ignore_labels", "seed", "split_seed", "priority", "tags"),
)
THREAT_FIELDS = ("norm", "xi", "min_psnr", "patch", "processing", "target", "target_present")
"""What an attacker may do, and wants."""
_Target = Annotated[
    Annotated[int, Field(ge=0, le=10**7)] | Text, described_as("a class's name, or its index, counted from 0")
]
_Tags = Annotated[
    Annotated[tuple[Text, ...], Field(max_length=32)] | Annotated[dict[Text, Text], Field(max_length=32)],
    described_as("a list of up to 32 tags, or keys and values, each of 1 to 200 printable characters"),
]


class JobSpec(Strict):
    """What to attack, on which images, within which bound."""

    model: Reference
    """A registered name, `timm/NAME`, `torchvision/NAME`, or `OWNER/NAME` on the Hugging Face hub."""
    dataset: Reference | None = None
    """A registered name. Required unless `data_free` is set."""
    eval_dataset: Reference | None = None
    """Images to score on. Without it, a seeded part of `dataset` is held out."""
    norm: Norm = "linf"
    """The norm that bounds δ."""
    xi: Xi = 10 / 255
    """The bound on the [0, 1] pixel scale, as a number or `"10/255"`. `l2` has no default."""
    patch: Patch | None = None
    """Paste a patch on each image, in place of adding a δ within `xi`."""
    prior: Annotated[Prior, BeforeValidator(lambda v: v, json_schema_input_type=PriorName | Prior)] = Prior()
    """A name, or an object with `type` and options. `entropy` under `classic`."""
    recipe: RecipeName = "auto"
    """A named set of defaults for the optimizer."""
    budget: Budget = Budget()
    """How much work the job may spend."""
    stop_at: Share | None = None
    """Stop when a validation split, apart from the scored images, reaches this rate. 0.8 under `classic`."""
    validate_every: Count | None = None
    """Measure the validation split every so many gradient images. Twenty times a job with `stop_at`."""
    min_psnr: Annotated[float, Field(gt=0, le=70)] | None = None
    """A floor in dB on the PSNR of the perturbed images."""
    target: _Target | None = None
    """Push every image toward this class or tag, by index or name."""
    target_present: bool = True
    """For a multi-label model: whether the `target` tag is forced on. `false` forces it off."""
    extra_models: Annotated[tuple[Reference, ...], Field(max_length=8)] = ()
    """More models to attack with the same δ. They need `model`'s input size and classes."""
    fit_on: Reference | None = None
    """A model that gives the gradients, with `model`'s input size and classes. `model` is still the one scored."""
    data_free: bool = False
    """Fit on synthetic images. `dataset`, if given, is only scored."""
    smoke: bool = False
    """A trial on 200 images, 100 steps of 32, that says whether the loss falls."""
    start_from: Reference | None = None
    """Begin at a stored δ: a perturbation's name or a job's id."""
    perturbation: Reference | None = None
    """Fit nothing, and score this stored δ on all of `dataset`: a perturbation's name or a job's id."""
    harden: Hardening | None = None
    """Train a copy of `model` to resist, and attack both; `{}` for the defaults. `budget` is then the training's."""
    resize_perturbation: bool = False
    """Resize a stored δ whose size differs from the model's input."""
    processing: Processing = Processing()
    """What happens to an image before the model sees it."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """The share of `dataset` held out, up to 5,000 images, when there is no `eval_dataset`."""
    max_scored: Count | None = None
    """Score a random sample of at most this many images: sooner, with a wider interval."""
    held_out_only: bool = False
    """With `perturbation`: score only images that a fitting job would hold out, and that δ was not fitted on."""
    task: TaskName | None = None
    """What the model's outputs are, where neither it nor labels confirm that."""
    threshold: Threshold | None = None
    """A tag is on above this probability (0.5): one, a list, or by name. For embeddings, a match's least cosine."""
    single_class: bool = False
    """The images really are of one class, so one answer for all of them is no fault."""
    ignore_labels: bool = False
    """Treat the images as unlabelled."""
    seed: Seed = 0
    """Seeds the optimizer."""
    split_seed: Seed = 0
    """Seeds the held-out split and a patch's placements, apart from `seed` so that runs are scored alike."""
    tuning: Tuning = Tuning()
    """Overrides for what the recipe would choose."""
    reuse: bool = False
    """If the same job on the same weights and images is still in the cache, give its result and attack nothing."""
    priority: Annotated[int, Field(ge=-10, le=10)] = 0
    """Higher goes first among a project's queued jobs."""
    tags: _Tags = ()
    """Words, or keys and values, to filter jobs by."""

    @model_validator(mode="before")
    @classmethod
    def _fill_recipe_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        filled = dict(given)
        if filled.get("patch") is not None and filled.get("xi", 0) is None:
            del filled["xi"]
        if isinstance(filled.get("prior"), str):
            filled["prior"] = {"type": filled["prior"]}
        if filled.get("recipe") == "classic":
            filled.setdefault("stop_at", 0.8)
            if isinstance(prior := filled.get("prior", {}), dict):
                filled["prior"] = _CLASSIC_PRIOR | prior
        return filled

    @field_serializer("xi")
    def _none_for_a_patch(self, xi: float) -> float | None:
        return None if self.patch else xi

    @model_validator(mode="after")
    def _check_patch(self) -> Self:
        if not self.patch:
            return self
        bounds = {"xi": "xi" in self.model_fields_set, "norm": self.norm != "linf", "min_psnr": self.min_psnr}
        if field := next((name for name, given in (bounds | {"tuning.tile": self.tuning.tile}).items() if given), None):
            raise InputError(f"a patch replaces pixels, and only patch.size bounds it; remove {field}, or patch", field)
        if not (self.patch.size or self.perturbation or self.start_from):
            raise InputError("give a side in pixels, such as 48, or a share of the area, such as 0.05", "patch.size")
        return self

    @model_validator(mode="after")
    def _check_bound(self) -> Self:
        if self.norm == "l2" and "xi" not in self.model_fields_set and not self.perturbation:
            raise InputError('norm l2 has no default xi; give one, such as 1.0 or "2000/255"', "xi")
        if self.norm == "linf" and self.xi >= 1:
            raise InputError(f'xi={self.xi:g} covers the whole pixel range; did you mean "{self.xi:g}/255"?', "xi")
        if levels_within(self.xi) < 1:
            raise InputError(f'xi={self.xi:g} changes no 8-bit image; the least that does is "1/255"', "xi")
        return self

    @model_validator(mode="after")
    def _check_form(self) -> Self:
        if self.dataset is None and not self.data_free:
            raise InputError("name a dataset, or set data_free to fit without one", "dataset")
        if self.perturbation:
            for field in ("data_free", "smoke", "start_from", "eval_dataset", "min_psnr", "fit_on"):
                if getattr(self, field) and not (field == "eval_dataset" and self.held_out_only):
                    raise InputError(f"a job that scores a stored perturbation takes no {field}", field)
        if self.target is None and not self.target_present:
            raise InputError("name the tag to force off", "target")
        if self.reuse and self.budget.seconds:
            raise InputError(
                "a job against the clock does not repeat; give a budget of gradients, or no reuse", "reuse"
            )
        if self.fit_on and self.searches:
            raise InputError("a search by forward passes needs no gradients; remove fit_on or budget.queries", "fit_on")
        if self.prior.type == "ensemble" and not (self.prior.models or self.extra_models):
            raise InputError("the ensemble prior needs other models; list them here", "prior.models")
        if self.prior.type != "ensemble" and self.prior.models:
            raise InputError("only the ensemble prior takes models", "prior.models")
        return self

    @model_validator(mode="after")
    def _check_hardening(self) -> Self:
        if not self.harden:
            return self
        for name, field in JobSpec.model_fields.items():
            if name not in _FOR_HARDENING and getattr(self, name) != field.default:
                raise InputError(f"hardening is judged by the default attack, and takes no {name}", name)
        if self.budget.queries:
            raise InputError("training needs gradients; give budget.gradients or budget.seconds", "budget.queries")
        return self

    def check_is_attack(self) -> None:
        if self.harden:
            raise InputError("this takes an attack's spec; remove harden, or use `uapforge harden`", "harden")

    @property
    def searches(self) -> bool:
        """Whether it asks for a search by forward passes alone."""
        return bool(self.budget.queries and not self.budget.gradients)

    def references(self) -> list[tuple[str, AssetKind, str]]:
        """The field, kind and name of each model, dataset and δ that the job reads."""
        fields: list[tuple[str, AssetKind, tuple[str | None, ...]]] = [
            ("model", "model", (self.model,)),
            ("extra_models", "model", self.extra_models),
            ("fit_on", "model", (self.fit_on,)),
            ("prior.models", "model", self.prior.models),
            ("dataset", "dataset", (self.dataset,)),
            ("eval_dataset", "dataset", (self.eval_dataset,)),
            ("start_from", "perturbation", (self.start_from,)),
            ("perturbation", "perturbation", (self.perturbation,)),
        ]
        return [(field, kind, name) for field, kind, names in fields for name in names if name]

    def shortest(self) -> dict[str, Any]:
        """Without the fields that would be filled in the same, so that none outlives a change of recipe or norm."""
        whole, values = self.model_dump(mode="json"), self.model_dump(mode="json")

        def means_the_same() -> bool:
            try:
                return JobSpec.model_validate(values).model_dump(mode="json") == whole
            except ValueError:
                return False

        def prune(block: dict[str, Any]) -> None:
            for field in list(block):
                value = block.pop(field)
                if not means_the_same():
                    block[field] = value
                    if isinstance(value, dict):
                        prune(value)

        prune(values)
        return values

    def as_typed(self, fields: Iterable[str]) -> dict[str, Any]:
        """Those of `fields` that are not defaults, and any bound, as a person would write them."""
        given = self.shortest()
        if not self.patch:
            given["xi"] = shown_xi(self.xi) if self.norm == "linf" else self.xi
        return {field: given[field] for field in fields if field in given}

    def tag_list(self) -> list[str]:
        """Tags as words, with `key=value` for a mapping."""
        tags = self.tags
        return [f"{key}={value}" for key, value in tags.items()] if isinstance(tags, dict) else list(tags)


def with_field(values: dict[str, Any], path: str, value: Any) -> dict[str, Any]:
    """An unvalidated spec with one field set; `path` may reach one level in, as `prior.topk_ratio` does."""
    head, dot, tail = ("prior.topk_ratio" if path == "topk_ratio" else path).partition(".")
    inner = values.get(head)
    if head == "prior" and isinstance(value, str) and not dot:  # keeps the prior's options
        dot, tail = ".", "type"
    if not dot:
        return values | {head: value}
    inner = {"type": inner} if isinstance(inner, str) else inner if isinstance(inner, dict) else {}
    return values | {head: inner | {tail: value}}


def shown_threat(spec: dict[str, Any], with_bound: bool = True) -> str:
    """As in "at L∞ 10/255 after JPEG at quality 50", from a stored spec."""
    if patch := spec.get("patch"):
        bound = f"under a simulated {Patch(**patch).shown()}"
    else:
        bound = f"at L∞ {shown_xi(spec['xi'])}" if spec["norm"] == "linf" else f"at L2 {spec['xi']:.3g}"
        bound += f" and {spec['min_psnr']:g} dB" if spec["min_psnr"] else ""
    return f"{bound * with_bound} {Processing(**spec['processing']).shown()}".strip()


def shown_goal(spec: dict[str, Any]) -> str:
    """The threat, with any target."""
    aim = "toward" if spec.get("target_present", True) else "to remove"
    return shown_threat(spec) + ("" if spec["target"] is None else f", {aim} {spec['target']}")
