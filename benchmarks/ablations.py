"""What each part of `auto` is worth: the same jobs with and without it."""

import contextlib
import functools
import statistics
from dataclasses import replace
from unittest import mock

from benchmarks import tasks, zoo
from uapforge.core.attacks import portfolio, recipes
from uapforge.core.attacks.recipes import Recipe

SMALL, LARGE = ("hardened-10", "pgd-8", "r20-4", "r20-l2"), ("resnet18-10", "resnet18-4", "mobilenet-4", "vit-10")


def after(owner, method, change):
    original = getattr(owner, method)
    return mock.patch.object(owner, method, lambda *given: change(original(*given)))


def everywhere(**changes):
    def change(plan):
        rounds = tuple(replace(each, changes=each.changes | changes) for each in plan.rounds)
        return replace(plan, starts=tuple(replace(start, **changes) for start in plan.starts), rounds=rounds)

    return after(Recipe, "plan", change)


WITHOUT = {
    "nothing": contextlib.nullcontext(),
    "the warm-up": everywhere(warm_up=0),
    "starts from patterns": everywhere(start="noise"),
    "trials": after(Recipe, "plan", lambda plan: plan.only()),
    "gathering a pattern under L2": mock.patch.object(portfolio, "_window", lambda *_: 1),
    "the mixed loss": mock.patch.object(recipes, "_from_afar", lambda loss: loss),
    "tiles on crops": everywhere(tile=0, crop=0, step_size=1),
    "the gradient at 0.85 δ": everywhere(delta_scale=1),
    "the feature loss": everywhere(feature_loss=False),
    "the smaller tile": everywhere(tile=32),
    "the second tile": after(Recipe, "plan", lambda plan: replace(plan, starts=plan.starts[:1])),
    "the round on whole images": after(Recipe, "plan", lambda plan: replace(plan, rounds=plan.rounds[:-1])),
}
TABLES = {
    "small-short": (SMALL, 2048, ("the warm-up", "starts from patterns", "gathering a pattern under L2")),
    "small": (SMALL, 12288, ("the warm-up", "starts from patterns", "trials")),
    "few-classes": ((*SMALL[:3], "ten-classes-4"), 1024, ("the mixed loss",)),
    "large-short": (
        LARGE[:3],
        256,
        ("tiles on crops", "the warm-up", "the gradient at 0.85 δ", "the feature loss", "the smaller tile"),
    ),
    "large": (LARGE[1:], 4096, ("the second tile", "the round on whole images")),
}
"""Tasks, gradient images, and the parts that such a job has."""


def run(data, key):
    with WITHOUT[key["without"]]:
        return key | zoo.fit(data, key["task"], seed=key["seed"], budget=key["budget"])


def main():
    parser = tasks.parser(__doc__)
    parser.add_argument("--tables", nargs="*", choices=TABLES, default=list(TABLES))
    arguments, log = parser.parse_args(), tasks.Log("ablations")
    tables = [TABLES[name] for name in arguments.tables]
    keys = [
        {"task": name, "budget": {"gradients": gradients}, "seed": seed, "without": part}
        for seed in range(arguments.seeds)
        for names, gradients, parts in tables
        for name in names
        for part in ("nothing", *parts)
        if "L2" not in part or "l2" in name
    ]
    log.complete(keys, functools.partial(run, arguments.data), arguments.processes)
    for names, gradients, parts in tables:
        keys = [{"task": name, "budget": {"gradients": gradients}} for name in names]
        rows = [[part, *(change(log, part, **key) for key in keys)] for part in parts]
        print(tasks.markdown([f"Without, at {gradients:,}", *(f"`{name}`" for name in names)], rows))


def change(log, part, **key):
    sides = (log.rows(without=each, **key) for each in (part, "nothing"))
    means = [statistics.fmean(row["rate"] for row in rows) for rows in sides if rows]
    return f"{100 * (means[0] - means[1]):+.1f}" if len(means) == 2 else ""


if __name__ == "__main__":
    main()
