"""What each part of `auto` is worth: zoo tasks without it, beside the zoo's own runs."""

import functools
import statistics
from dataclasses import replace
from unittest import mock

from benchmarks import tasks, zoo
from uapforge.core.attacks import portfolio, schedule
from uapforge.core.attacks.recipes import Recipe

TASKS = ("hardened-10", "pgd-8", "r20-4", "r20-l2")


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
        return key | zoo.fit(data, key["task"], seed=key["seed"])


def main():
    parser = tasks.parser(__doc__)
    parser.set_defaults(seeds=1)
    arguments, log, whole = parser.parse_args(), tasks.Log("ablations"), tasks.Log("zoo")
    keys = [
        {"without": part, "task": name, "seed": seed}
        for part in WITHOUT
        for name in TASKS
        for seed in range(arguments.seeds)
        if "L2" not in part or zoo.TASKS[name].norm == "l2"
    ]
    log.complete(keys, functools.partial(run, arguments.data))

    def change(part, name):
        without, with_it = log.rows(without=part, task=name), whole.rows(task=name, budget={})
        means = [statistics.fmean(row["rate"] for row in rows) for rows in (without, with_it) if rows]
        return f"{100 * (means[0] - means[1]):+.1f}" if len(means) == 2 else ""

    print(tasks.markdown(["Without", *TASKS], [[part, *(change(part, name) for name in TASKS)] for part in WITHOUT]))


if __name__ == "__main__":
    main()
