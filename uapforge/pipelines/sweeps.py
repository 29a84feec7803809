"""A sweep: the jobs that a request stands for, and what their results say together."""

import itertools
import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from uapforge import limits
from uapforge.errors import InputError, parsed
from uapforge.schemas.bodies import ENDED, Headline, Status
from uapforge.schemas.fields import Reference, Seed, Share, Strict, Text, Xi, is_plain_json, shown_xi
from uapforge.schemas.patch import PatchSize, shown_size
from uapforge.schemas.results import CurvePoint, Record, ScoredOn
from uapforge.schemas.spec import JobSpec, with_field
from uapforge.schemas.tasks import ceiling

_GRADIENTS = 4096
_LEVELS = (1, 2, 4, 6, 8, 12, 16)
_AREAS = (0.01, 0.02, 0.05, 0.1, 0.2)
SIZE = "patch.size"
_ONLY_FOR_FITTING = (
    "xi",
    "norm",
    "prior",
    "topk_ratio",
    "recipe",
    "budget",
    "stop_at",
    "validate_every",
    "tuning",
    "fit_on",
)


class SweepSpec(Strict):
    """Many jobs at one budget, summed up over seeds."""

    spec: dict[str, Any]
    """The job spec's common fields. The budget is 4,096 gradient images unless it is given."""
    form: Literal["grid", "transfer", "robustness"] = "grid"
    """`transfer` scores each model's δ on each other; `robustness` runs over `xis`, or a patch's `sizes`."""
    grid: Annotated[dict[Text, Annotated[list[Any], Field(min_length=1)]], Field(max_length=8)] = {}
    """Values for spec fields, such as `prior` or `prior.topk_ratio`. Every combination runs."""
    models: Annotated[tuple[Reference, ...], Field(max_length=16)] = ()
    """For `transfer`."""
    xis: Annotated[tuple[Xi, ...], Field(max_length=64)] = ()
    """For `robustness`. Under `linf`, 1, 2, 4, 6, 8, 12 and 16 over 255 unless given."""
    sizes: Annotated[tuple[PatchSize, ...], Field(max_length=64)] = ()
    """For `robustness` against a patch, as `patch.size`. 1, 2, 5, 10 and 20% of the area unless given."""
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1, max_length=100)] = (0, 1, 2)
    """Each cell runs once with each."""
    reach: Share = 0.5
    """Report the passes needed to reach this validation rate."""

    @model_validator(mode="after")
    def _check_storable(self) -> Self:
        if not is_plain_json([self.spec, self.grid]):
            raise ValueError("spec and grid must be plain JSON, without NaN or lone surrogates")
        return self

    @property
    def bound(self) -> str:
        """The field that `robustness` runs over."""
        return SIZE if self.sizes or self.spec.get("patch") is not None else "xi"


@dataclass(frozen=True)
class Member:
    """A job of a sweep: which cell it belongs to, and how it fares."""

    id: str
    cell: dict[str, Any]
    status: Status
    headline: Headline | None
    curve: Sequence[CurvePoint]
    error: str | None


class Cell(Record):
    values: dict[str, Any]
    label: str
    """Those values, as a person would write them."""
    jobs: list[str]
    rates: list[float]
    """Fooling rates of the jobs that succeeded."""
    mean: float | None
    spread: float | None
    """Standard deviation over seeds."""
    targeted_success: float | None = None
    """The mean, if the cell has a target."""
    scored_on: ScoredOn | None = None
    """`held_out` only if that holds for every job."""
    classes: int | None = None
    diagnostics: list[str] = []
    """The codes that any of its jobs has."""
    curve: list[tuple[float, float]]
    """Mean validation rate against passes: forward and gradient images together. Empty if not measured."""
    passes_to_reach: float | None
    errors: list[str]

    @property
    def attacked_rate(self) -> float | None:
        return self.mean if self.targeted_success is None else self.targeted_success

    @property
    def half(self) -> float:
        """Half of the rate that can be reached: of two balanced classes, only one can be sent to the other."""
        return 0.5 if self.targeted_success is not None or not self.classes else ceiling(self.classes) / 2


class Sweep(Record):
    id: str
    status: Status
    request: SweepSpec
    jobs: int
    ended_jobs: int
    cells: list[Cell]
    xi_for_half: float | None
    """For `robustness`: the smallest ξ tried that fools half of the images that can be fooled."""
    size_for_half: int | float | None = None
    """The same for a patch's size."""
    created_at: datetime | None = None
    """On a server."""


def shown_value(key: str, value: Any, norm: str | None) -> str:
    if key == SIZE and isinstance(value, int | float):
        return shown_size(value)
    if key == "xi" and isinstance(value, float):
        return shown_xi(value, norm or "linf")
    return value if isinstance(value, str) else json.dumps(value)


def expand(sweep: SweepSpec, new_id: Callable[[], str]) -> list[tuple[str, dict[str, Any], JobSpec]]:
    """Each job's id, cell and spec. A job that scores another's δ comes after it."""
    grid = _grid(sweep)
    seeds = grid.pop("seed", list(sweep.seeds))
    if sweep.spec.get("perturbation") or any(grid.get("perturbation", ())):
        _check_stored_delta_can_vary(sweep, grid)
    count = math.prod(map(len, grid.values())) * len(seeds) * max(1, len(sweep.models))
    if count > limits.SWEEP_JOBS:
        raise InputError(f"the sweep has {count:,} jobs, and may have {limits.SWEEP_JOBS:,}; split it", "grid")
    jobs = []
    for seed, values in itertools.product(seeds, itertools.product(*grid.values())):
        cell = dict(zip(grid, values, strict=True))
        spec, source = _spec_of(sweep, cell | {"seed": seed}), new_id()
        jobs.append((source, cell | ({"scored_on": spec.model} if sweep.models else {}), spec))
        jobs += [
            (new_id(), cell | {"scored_on": other}, _transferred(spec, source, other))
            for other in sweep.models
            if other != spec.model
        ]
    return jobs


def _grid(sweep: SweepSpec) -> dict[str, list[Any]]:
    if (sweep.form == "transfer") != (len(set(sweep.models)) > 1) or len(sweep.models) == 1:
        raise InputError("the transfer form, and only that, takes two or more models", "models")
    for field, path in (("xis", "xi"), ("sizes", SIZE)):
        if getattr(sweep, field) and sweep.form != "robustness":
            raise InputError(f"only the robustness form takes {field}; elsewhere put {path} in the grid", field)
    if sweep.form != "grid" and sweep.grid:
        raise InputError(f"the {sweep.form} form takes no grid", "grid")
    if sweep.form == "robustness" and sweep.bound == SIZE:
        if sweep.xis:
            raise InputError("only its size bounds a patch; give sizes in place of xis", "xis")
        if len({size < 1 for size in sweep.sizes}) > 1:
            raise InputError("give all sizes in pixels, or all as shares of the area", "sizes")
        return {SIZE: sorted(set(sweep.sizes)) or [*_AREAS]}
    if sweep.form == "robustness":
        if not sweep.xis and sweep.spec.get("norm") == "l2":
            raise InputError("under l2, list the bounds to try", "xis")
        return {"xi": sorted(set(sweep.xis)) or [level / 255 for level in _LEVELS]}
    return {"model": list(dict.fromkeys(sweep.models))} if sweep.models else dict(sweep.grid)


def _check_stored_delta_can_vary(sweep: SweepSpec, grid: dict[str, list[Any]]) -> None:
    """Or every row would show the same δ under another heading."""
    idle = [path for path in grid if path.partition(".")[0] in _ONLY_FOR_FITTING]
    if idle or sweep.form == "transfer":
        varied = f"{idle[0]} would change nothing" if idle else "it is not fitted on each model"
        remedy = "use start_from to fit from it, or a grid over what is scored, such as model or processing"
        raise InputError(f"a stored perturbation is scored as it is, so {varied}; {remedy}", "spec.perturbation")


def _spec_of(sweep: SweepSpec, cell: dict[str, Any]) -> JobSpec:
    values = {"stop_at": None} | sweep.spec  # an early stop would make budgets unequal
    for path, value in sorted(cell.items()):
        values = with_field(values, path, value)
    spec = parsed(JobSpec, {"budget": {"gradients": _GRADIENTS}} | values, at="spec")
    spec.check_is_attack()
    if sweep.form == "grid" and not spec.validate_every and not spec.perturbation:
        return spec.model_copy(update={"validate_every": max(1, (spec.budget.gradients or _GRADIENTS) // 8)})
    return spec


def _transferred(fitted: JobSpec, source: str, model: str) -> JobSpec:
    kept = fitted.model_dump(
        include={"norm", "xi", "target", "processing", "holdout", "split_seed", "seed", "priority", "tags"}
        | {"single_class", "ignore_labels", "resize_perturbation", "task", "max_scored"}
        | {"patch", "threshold", "target_present"}
    )
    scored = {"dataset": fitted.dataset, "eval_dataset": fitted.eval_dataset, "held_out_only": True}
    if fitted.data_free:
        scored = {"dataset": fitted.eval_dataset or fitted.dataset}
    if not scored["dataset"]:
        raise InputError("a transfer sweep needs a dataset to score on, even if it fits on none", "spec.dataset")
    return parsed(JobSpec, kept | scored | {"model": model, "perturbation": source}, at="spec")


def summarise(sweep_id: str, sweep: SweepSpec, members: Sequence[Member], created_at: datetime | None = None) -> Sweep:
    groups: dict[str, list[Member]] = {}
    for member in members:
        groups.setdefault(json.dumps(member.cell), []).append(member)
    cells = [_cell(group, sweep) for group in groups.values()]
    statuses = {member.status for member in members}
    by_precedence: tuple[Status, ...] = ("running", "queued", "failed", "cancelled")
    status: Status = next((s for s in by_precedence if s in statuses), "succeeded")
    halved = [c.values[sweep.bound] for c in cells if sweep.form == "robustness" and (c.attacked_rate or 0) >= c.half]
    return Sweep(
        id=sweep_id,
        status="running" if status == "queued" and len(statuses) > 1 else status,
        request=sweep,
        created_at=created_at,
        jobs=len(members),
        ended_jobs=sum(member.status in ENDED for member in members),
        cells=cells,
        xi_for_half=min(halved, default=None) if sweep.bound == "xi" else None,
        size_for_half=min(halved, default=None) if sweep.bound == SIZE else None,
    )


def _cell(members: list[Member], sweep: SweepSpec) -> Cell:
    values = members[0].cell
    norm = (sweep.spec | values).get("norm")
    headlines = [member.headline for member in members if member.headline]
    rates, places = [each.fooling_rate for each in headlines], {each.scored_on for each in headlines}
    sent = [each.targeted_success for each in headlines if each.targeted_success is not None]
    curves = [
        [(p.passes, p.validation_rate) for p in m.curve if p.validation_rate is not None] for m in members if m.headline
    ]
    curve = [
        (statistics.fmean(passes for passes, _ in points), statistics.fmean(rate for _, rate in points))
        for points in zip(*curves, strict=False)
    ]
    return Cell(
        values=values,
        label=", ".join(f"{key}={shown_value(key, value, norm)}" for key, value in values.items()) or "all",
        jobs=[member.id for member in members],
        rates=rates,
        mean=statistics.fmean(rates) if rates else None,
        spread=statistics.stdev(rates) if len(rates) > 1 else None,
        targeted_success=statistics.fmean(sent) if sent else None,
        scored_on="dataset" if len(places) > 1 else next(iter(places), None),
        classes=max((each.classes or 0 for each in headlines), default=0) or None,
        diagnostics=sorted({code for each in headlines for code in each.diagnostics}),
        curve=curve,
        passes_to_reach=next((passes for passes, rate in curve if rate >= sweep.reach), None),
        errors=sorted({member.error for member in members if member.error}),
    )
