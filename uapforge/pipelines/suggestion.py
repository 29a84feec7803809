"""A first policy for a model, from results on it."""

import json
import math
from collections.abc import Sequence

from uapforge.errors import InputError, printable
from uapforge.intervals import wilson
from uapforge.pipelines.checks import attack_doubt, measures_of, subject_of
from uapforge.pipelines.policy import SHORTCUTS, Policy
from uapforge.schemas.options import Hardening
from uapforge.schemas.results import Result
from uapforge.schemas.spec import THREAT_FIELDS, JobSpec
from uapforge.schemas.tasks import ceiling

_SEEDS = 0.03
"""How much more the strongest of a gate's seeds and budgets may fool than one job did."""
_SET_UP = ("task", "threshold", "single_class", "holdout", "split_seed")


def _fooling_limit(result: Result) -> tuple[float, list[str]]:
    """With its reasons. A limit near the ceiling would pass any model, so a weak one gets a goal instead."""
    rate, images = max(measures_of(result))
    low, high = wilson(rate, images)
    holds = min(1, math.ceil(100 * (high + _SEEDS)) / 100)
    found = [f"{rate:.1%} {subject_of(result)} (95%: {low:.1%} to {high:.1%})."]
    found += [f"That may read too low, as {doubt}"] if (doubt := attack_doubt([result])) else []
    most = ceiling(result.classes) if result.classes and result.targeted_success is None else 1
    if rate < most / 2:
        return holds, [*found, "This limit holds the model near that, with room for the interval and other seeds."]
    goal = "That is weak, so this limit is a goal, half of that rate. The model fails it until it is hardened."
    return math.floor(50 * rate) / 100, [*found, goal]


def _accuracy_limit(result: Result) -> tuple[float, list[str]] | None:
    if (accuracy := result.clean_accuracy) is None:
        return None
    images, loss = result.accuracy_images or result.images, Hardening().max_accuracy_loss
    limit = math.floor(100 * wilson(max(0, accuracy - loss), images)[0]) / 100
    room = f"This leaves room for the interval, and for the {100 * loss:g} points that hardening may cost."
    return limit, [f"{accuracy:.1%} of {images:,} clean images are right.", room]


def suggested_policy(results: Sequence[Result]) -> Policy:
    """With a threat for each result."""
    for result in results:
        if shortcut := next((field for field in SHORTCUTS if result.provenance.spec[field]), None):
            raise InputError(f"limits need a full attack, and this job has {shortcut}; give another")
    specs = [JobSpec.model_validate(result.provenance.spec) for result in results]
    threats = [
        spec.as_typed(THREAT_FIELDS) | {"max_fooling_rate": _fooling_limit(result)[0]}
        for spec, result in zip(specs, results, strict=True)
    ]
    accuracy = min(filter(None, map(_accuracy_limit, results)), default=None)
    floor = {"min_clean_accuracy": accuracy[0]} if accuracy else {}
    return Policy.model_validate({"spec": specs[0].as_typed(_SET_UP), "threats": threats} | floor)


def commented_policy(results: Sequence[Result]) -> str:
    """The same as YAML, with the reason for each limit."""
    policy, spec = suggested_policy(results), results[0].provenance.spec

    def comments(lines: Sequence[str], indent: str = "") -> list[str]:
        return [f"{indent}# {printable(' '.join(line.split()))}" for line in lines]

    def field(name: str, value: object) -> str:
        return f"{name}: {json.dumps(value, ensure_ascii=False)}"

    lines = comments([f"Suggested from results of {spec['model']} on {spec['dataset']}. The limits are yours to set."])
    lines += [
        "",
        "# A model must pass under each threat. One may have xi, norm, processing, patch and target.",
        "threats:",
    ]
    for threat, result in zip(policy.threats, results, strict=True):
        first, *others = (field(*pair) for pair in threat.over({}).items())
        lines += [f"  - {first}", *(f"    {line}" for line in others), *comments(_fooling_limit(result)[1], "    ")]
        lines.append(f"    {field('max_fooling_rate', threat.max_fooling_rate)}")
    lines += ["  # - {xi: 4/255, processing: {jpeg_quality: 75}, max_fooling_rate: 0.1}"]
    lines += ["  # - {patch: {size: 0.05}, max_fooling_rate: 0.3}", ""]
    if accuracy := min(filter(None, map(_accuracy_limit, results)), default=None):
        lines += [*comments(accuracy[1]), field("min_clean_accuracy", accuracy[0]), ""]
    else:
        lines += [
            "# With labelled images, set min_clean_accuracy too: a model that answers badly can be hard to fool.",
            "",
        ]
    lines += [
        "# To fail a model that is easier to fool than the last release, given as --baseline:",
        "# max_regression: 0.02",
    ]
    lines += ["", field("spec", policy.spec)] if policy.spec else []
    return "\n".join(lines) + "\n"
