"""What each prior is worth: held-out fooling rate against passes, the prior's own included."""

import functools

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks import tasks
from uapforge.core.inputs import Inputs
from uapforge.local.jobs import run_local
from uapforge.local.tensor_datasets import dataset_of
from uapforge.schemas.spec import JobSpec

OTHERS = ("margin", "confidence", "boundary", "history", "hybrid", "ensemble", "mc_dropout", "surrogate")
PRIORS = {"uniform": {"type": "uniform"}}
PRIORS |= {f"entropy, top {share}": {"type": "entropy", "topk_ratio": share} for share in (1, 0.25, 0.1)}
PRIORS |= {name: {"type": name, "topk_ratio": 1} for name in OTHERS}
STUDIES = {
    # gradient images, fitting images, held-out images, priors
    "cifar10-resnet20": (8192, 4096, 1500, list(PRIORS)),
    "timm/resnet18.tv_in1k": (1024, 512, 200, ["uniform", "entropy, top 1", "surrogate"]),
}
SHARES = (1 / 8, 1 / 4, 1 / 2, 1)
"""Of the budget, each a job of its own: δ halfway through a job is weaker than that of a job half as long."""
RECIPES = ("auto", "classic")
arena_of = functools.cache(tasks.Arena.of)


def run(data, key):
    gradients, fitting, held_out, _ = STUDIES[key["model"]]
    arena, prior = arena_of(data, key["model"], held_out), dict(PRIORS[key["prior"]])
    if prior["type"] == "ensemble":
        prior["models"] = [tasks.model_reference(data, "cifar10-resnet56")]
    fields = {"recipe": key["recipe"], "seed": key["seed"], "prior": prior, "stop_at": None}
    # A job scores only a token few images; the arena scores every δ on the same ones.
    datasets = {"fit": dataset_of(arena.fitting[:fitting]), "token": dataset_of(arena.held_out[:8])}
    curve = []
    for share in SHARES:
        budget = {"gradients": int(share * gradients)}
        spec = JobSpec(model=arena.reference, dataset="fit", eval_dataset="token", budget=budget, **fields)
        outcome = run_local(spec, Inputs(datasets=datasets))
        curve.append((outcome.curve[-1].passes, round(arena.fooling_rate(outcome.delta), 4)))
    return key | {"curve": curve}


def passes_to_reach(curve, rate):
    """By straight lines between the marks."""
    best = np.maximum.accumulate(curve[:, 1])
    return np.interp(rate, best, curve[:, 0]) if best[-1] >= rate else None


def publish(log):
    figure = Figure((11, 8), layout="constrained")
    rows = {(model, prior): [model.removeprefix("timm/"), prior] for model in STUDIES for prior in STUDIES[model][3]}
    for panels, model in zip(figure.subplots(2, 2), STUDIES, strict=True):
        for axes, recipe in zip(panels, RECIPES, strict=True):
            for prior in STUDIES[model][3]:
                runs = np.array([row["curve"] for row in log.rows(model=model, recipe=recipe, prior=prior)])
                curve, number = runs.mean(0), list(PRIORS).index(prior)
                if prior == "uniform":
                    bar = curve[-2]  # what uniform sampling reaches with half the budget
                needed = passes_to_reach(curve, bar[1])
                ratio = "never" if needed is None else f"{'≤ ' * int(curve[0, 1] > bar[1])}{needed / bar[0]:.2f}"
                rows[model, prior] += [tasks.mean_and_spread(runs[:, -1, 1].tolist()), f"{curve[-1, 0]:,.0f}", ratio]
                style = {"color": f"C{number - 1}" if number else "black", "ls": "--" if number > 10 else "-"}
                axes.errorbar(
                    curve[:, 0], 100 * curve[:, 1], 100 * runs[..., 1].std(0, ddof=1), label=prior, marker=".", **style
                )
            axes.set(
                title=f"{model}, {recipe}",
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
    columns = [f"`{recipe}`: {what}" for recipe in RECIPES for what in ("fooled, %", "passes", "passes to match")]
    print(tasks.markdown(["Model", "Prior", *columns], rows.values()))


def main():
    arguments, log = tasks.parser(__doc__).parse_args(), tasks.Log("priors")
    keys = [
        {"model": model, "recipe": recipe, "prior": prior, "seed": seed}
        for model, study in STUDIES.items()
        for recipe in RECIPES
        for seed in range(arguments.seeds)
        for prior in study[3]
    ]
    log.complete(keys, functools.partial(run, arguments.data))
    publish(log)


if __name__ == "__main__":
    main()
