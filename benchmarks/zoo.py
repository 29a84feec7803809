"""How far `auto` can be relied on: its worst seed on each task of the zoo, beside plain loops and waves."""

import functools
import statistics

import torch

import uapforge
from benchmarks import baselines, tasks
from benchmarks.zoo_tasks import SEARCHES, TASKS, ZOO, Binary, arena_of
from uapforge.core import parts
from uapforge.core.attacks import recipes
from uapforge.core.runtime.fast_network import accelerate
from uapforge.core.threats.processing import process_with_gradients
from uapforge.local.jobs import load_local_model
from uapforge.schemas.spec import JobSpec

QUICK = ("hardened-10", "uat-10", "pgd-8", "r20-4", "r20-l2", "r20-jpeg", "r20-rounded", "r20-int8")
QUICK_SEEDS = 2
LADDER = (2048, 4096, 8192, 16384, 32768)


def fit(data, name, **fields):
    """The held-out rate of a job with defaults, but for `fields`. The job itself scores only a token few images."""
    task, arena = TASKS[name], arena_of(data, name)
    model = arena.network if task.form else arena.reference
    labels = None if task.form is Binary or task.kind != "single_label" else arena.labels
    outcome = uapforge.attack(model, arena.fitting, labels, holdout=8 / len(arena.fitting), **task.fields | fields)
    rate = round(arena.fooling_rate(outcome.delta), 4)
    cost = {"passes": outcome.curve[-1].passes, "gradients": outcome.result.cost.gradient_images}
    return {"gradients_from": outcome.result.gradients_from, "rate": rate, **cost}


def ours(data, key):
    return key | fit(data, key["task"], seed=key["seed"], budget=key["budget"])


def losses_of(task):
    return (
        baselines.PLAIN_LOSSES[task.kind] if task.target is None else {"cross-entropy": baselines.toward(task.target)}
    )


def reference_keys(name, log):
    """A patch or another task has plain loops alone, at as many gradients as the longest default job took."""
    task = TASKS[name]
    loops = [{"task": name, "method": loss} for loss in losses_of(task)]
    if task.patch or task.kind != "single_label":
        taken = max((row["gradients"] for row in log.rows(task=name, budget={})), default=None)
        return [key | {"gradients": taken} for key in loops]
    return [*loops, {"task": name, "method": "waves"}]


def reference(data, key):
    task, arena = TASKS[key["task"]], arena_of(data, key["task"])
    shape = arena.fitting.shape[1:]
    threat = parts.threat_of(JobSpec(model=task.model, dataset="images", **task.fields), shape, None)
    if key["method"] == "waves":
        return key | {
            "rate": round(arena.best_rate([threat.quantise(w * threat.scale) for w in baselines.waves(shape)]), 4)
        }
    network, images = arena.network, torch.from_numpy(arena.fitting).to(arena.device)
    if not task.form:  # the same gradients, sooner
        network = accelerate(load_local_model(arena.reference), images[:4] / 255, None)

    def processed(batch):
        return network(process_with_gradients(batch, arena.processing))

    gradients = key.get("gradients") or recipes.default_gradients(shape, False)
    delta = baselines.plain_loop(processed, images, threat, losses_of(task)[key["method"]], gradients)
    return key | {"rate": round(arena.fooling_rate(threat.quantise(delta)), 4)}


def publish(log, references):
    def rates(name, **budget):
        return [row["rate"] for row in log.rows(task=name, budget=budget)]

    rows = []
    for name, task in TASKS.items():
        if task.queries or not (found := rates(name)):
            continue
        best = max(references.rows(task=name), key=lambda row: row["rate"])
        runs, worst, spread = log.rows(task=name, budget={}), min(found), max(found) - min(found)
        missed = {"reference": worst < best["rate"] - 0.02, "spread": spread > 0.05}
        if task.unmasked and (plain := rates(task.unmasked)):
            allowed = 0.1 if task.form else 0.03
            missed["unmasked"] = statistics.fmean(found) < statistics.fmean(plain) - allowed
        rows.append(
            [
                f"`{name}`{' (untuned)' * task.untuned}",
                f"{100 * best['rate']:.1f} ({best['method']})",
                *(f"{100 * rate:.1f}" for rate in (worst, statistics.fmean(found), spread)),
                f"{statistics.fmean(row['gradients'] for row in runs):,.0f}",
                ", ".join(sorted({row["gradients_from"] for row in runs})),
                ", ".join(target for target in missed if missed[target]) or "none",
            ]
        )
    header = ["Task", "Reference", "Worst seed", "Mean", "Spread", "Gradient images", "Gradients from", "Missed"]
    print(tasks.markdown(header, rows))
    ladders = {name: [rates(name, gradients=gradients) for gradients in LADDER] for name in TASKS}
    rows = [[f"`{name}`", *map(tasks.mean_and_spread, ladder)] for name, ladder in ladders.items() if any(ladder)]
    print(tasks.markdown(["Task", *(f"{gradients:,}" for gradients in LADDER)], rows))
    rows = [
        [name, task.queries, tasks.mean_and_spread(rates(name, queries=task.queries))]
        for name, task in SEARCHES.items()
    ]
    print(tasks.markdown(["Task", "Queries", "Fooled"], rows))


def main():
    parser = tasks.parser(__doc__)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=ZOO)
    parser.add_argument("--quick", action="store_true", help="eight small tasks and two seeds")
    parser.add_argument(
        "--ladder", action="store_true", help="doubling budgets on small inputs, in place of the default"
    )
    arguments = parser.parse_args()
    names, seeds = (QUICK, QUICK_SEEDS) if arguments.quick else (arguments.tasks, arguments.seeds)
    log, references = tasks.Log("zoo"), tasks.Log("zoo-references")

    def budgets(name):
        if arguments.ladder:
            return [{"gradients": gradients} for gradients in LADDER if not TASKS[name].large and name not in SEARCHES]
        return [{"queries": TASKS[name].queries} if name in SEARCHES else {}]

    keys = [
        {"task": name, "budget": budget, "seed": seed}
        for name in names
        for budget in budgets(name)
        for seed in range(min(seeds, 3) if TASKS[name].large else seeds)
    ]
    log.complete(keys, functools.partial(ours, arguments.data), arguments.processes)
    keys = [key for name in names if name not in SEARCHES for key in reference_keys(name, log)]
    references.complete(keys, functools.partial(reference, arguments.data), arguments.processes)
    publish(log, references)


if __name__ == "__main__":
    main()
