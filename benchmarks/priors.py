"""What each prior is worth: held-out fooling rate against passes, the prior's own included."""

import contextlib
import functools

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks import ablations, tasks, zoo
from uapforge.core.attacks.recipes import Plan, Recipe

PRIORS = {"uniform": {"type": "uniform"}, "entropy, top quarter": {"type": "entropy", "topk_ratio": 0.25}}
OTHERS = ("entropy", "margin", "confidence", "boundary", "history", "hybrid", "ensemble", "mc_dropout", "surrogate")
PRIORS |= {name: {"type": name} for name in OTHERS}
TASKS = ("r20-10", "hardened-10")
LOOPS = {
    # priors, and budgets: each is a job of its own, as δ halfway through a job is weaker than that of a shorter job
    "auto": (list(PRIORS), (512, 1024, 2048)),
    "plain cross-entropy": (list(PRIORS)[:2], (1024, 2048, 4096)),
}
PLAIN = {"loss": "cross_entropy", "start": "noise", "step_size": 0.5, "warm_up": 0}


def run(data, key):
    prior, curve = dict(PRIORS[key["prior"]]), []
    if prior["type"] == "ensemble":
        prior["models"] = [tasks.model_reference(data, "cifar10-resnet56")]
    plain = ablations.after(Recipe, "plan", lambda plan: Plan(plan.only(**PLAIN).starts))
    with contextlib.nullcontext() if key["loop"] == "auto" else plain:
        for gradients in LOOPS[key["loop"]][1]:
            found = zoo.fit(data, key["task"], seed=key["seed"], prior=prior, budget={"gradients": gradients})
            curve.append((found["passes"], found["rate"]))
    return key | {"curve": curve}


def passes_to_reach(curve, rate):
    """By straight lines between the marks."""
    if not len(reached := np.flatnonzero(curve[:, 1] >= rate)):
        return None
    passes, rates = curve[max(0, reached[0] - 1) : reached[0] + 1].T
    return np.interp(rate, rates, passes)


def publish(log):
    figure = Figure((11, 8), layout="constrained")
    rows = {(loop, prior): [loop, prior] for loop, (priors, _) in LOOPS.items() for prior in priors}
    for panels, task in zip(figure.subplots(2, 2), TASKS, strict=True):
        for axes, loop in zip(panels, LOOPS, strict=True):
            for prior in LOOPS[loop][0]:
                runs = np.array([row["curve"] for row in log.rows(task=task, loop=loop, prior=prior)])
                curve, number = runs.mean(0), list(PRIORS).index(prior)
                if prior == "uniform":
                    bar = passes_to_reach(curve, curve[-2, 1]), curve[-2, 1]  # with half the budget
                needed = passes_to_reach(curve, bar[1])
                ratio = "never" if needed is None else f"{'≤ ' * int(curve[0, 1] > bar[1])}{needed / bar[0]:.2f}"
                rows[loop, prior] += [tasks.mean_and_spread(runs[:, -1, 1].tolist()), f"{curve[-1, 0]:,.0f}", ratio]
                style = {"color": f"C{number - 1}" if number else "black"}
                axes.errorbar(
                    curve[:, 0], 100 * curve[:, 1], 100 * runs[..., 1].std(0, ddof=1), label=prior, marker=".", **style
                )
            axes.set(
                title=f"{task}, {loop}",
                xscale="log",
                xlabel="forward + gradient images",
                ylabel="held-out fooling rate, %",
            )
            axes.xaxis.set_major_locator(LogLocator(2))
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.xaxis.set_minor_formatter("")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    tasks.PICTURES.mkdir(exist_ok=True)
    figure.savefig(tasks.PICTURES / "priors.png", dpi=90)
    columns = [f"`{task}`: {what}" for task in TASKS for what in ("fooled, %", "passes", "passes to match")]
    print(tasks.markdown(["Loop", "Prior", *columns], rows.values()))


def main():
    arguments, log = tasks.parser(__doc__).parse_args(), tasks.Log("priors")
    keys = [
        {"task": task, "loop": loop, "prior": prior, "seed": seed}
        for seed in range(arguments.seeds)
        for task in TASKS
        for loop, (priors, _) in LOOPS.items()
        for prior in priors
    ]
    log.complete(keys, functools.partial(run, arguments.data), arguments.processes)
    publish(log)


if __name__ == "__main__":
    main()
