"""What each part of `auto` is worth: zoo tasks without it, beside the zoo's own runs."""

import functools
import statistics
from dataclasses import replace
from unittest import mock

from benchmarks import tasks, zoo
from uapforge.core.attacks import portfolio, schedule
from uapforge.core.attacks.recipes import Recipe

TASKS = ("hardened-10", "pgd-8", "r20-4", "r20-l2")
SHORT = {"gradients": 2048}


def after(owner, method, change):
    original = getattr(owner, method)
    return mock.patch.object(owner, method, lambda *given: change(original(*given)))


def starts(change):
    return after(Recipe, "plan", lambda plan: replace(plan, starts=tuple(map(change, plan.starts))))


WITHOUT = {
    "the enlarged δ": mock.patch.object(schedule, "_WARM_UP_DELTA_SCALE", 1),
    "the smoothed loss": after(schedule.Hyperparameters, "step", lambda step: replace(step, smoothing=0)),
    "saturation": starts(lambda start: replace(start, saturation=1)),
    "starts from patterns": starts(lambda start: replace(start, start="noise")),
    "the cosine start": starts(lambda start: replace(start, loss="margin")),
    "trials": after(Recipe, "plan", lambda plan: plan.only()),
    "gathering a pattern under L2": mock.patch.object(portfolio, "_window", lambda *_: 1),
}


def run(data, key):
    with WITHOUT[key["without"]]:
        return key | zoo.fit(data, key["task"], seed=key["seed"], budget=key["budget"])


def main():
    arguments, log, whole = tasks.parser(__doc__).parse_args(), tasks.Log("ablations"), tasks.Log("zoo")
    short = [part for part in WITHOUT if part not in ("trials", "the cosine start")]  # it has neither
    for budget, parts, seeds in (({}, WITHOUT, 1), (SHORT, short, arguments.seeds)):
        runs = [{"task": name, "budget": budget, "seed": seed} for name in TASKS for seed in range(seeds)]
        whole.complete(runs, functools.partial(zoo.ours, arguments.data))
        keys = [key | {"without": part} for part in parts for key in runs if "L2" not in part or "l2" in key["task"]]
        log.complete(keys, functools.partial(run, arguments.data))
        rows = [[part, *(change(log, whole, part, task=name, budget=budget) for name in TASKS)] for part in parts]
        print(tasks.markdown(["Without", *TASKS], rows))


def change(log, whole, part, **key):
    sides = log.rows(without=part, **key), whole.rows(**key)
    means = [statistics.fmean(row["rate"] for row in rows) for rows in sides if rows]
    return f"{100 * (means[0] - means[1]):+.1f}" if len(means) == 2 else ""


if __name__ == "__main__":
    main()
