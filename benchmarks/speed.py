"""uapforge beside sign-SGD, Cos-UAP, FG-UAP and ART: held-out fooling rate against seconds, on an idle machine."""

import copy
import statistics
from dataclasses import dataclass, replace

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks import baselines, tasks
from benchmarks.zoo_tasks import MOBILENET, R18, R20, VIT
from uapforge.core.inputs import Inputs
from uapforge.core.runtime.devices import choose_device, device_name
from uapforge.local.jobs import load_local_model, run_local
from uapforge.local.tensor_datasets import dataset_of
from uapforge.schemas.spec import JobSpec
from uapforge.settings import Settings

LOOPS = {"sign-SGD": baselines.sign_sgd, "Cos-UAP": baselines.cos_uap, "FG-UAP": baselines.fg_uap}
METHODS = ("uapforge", *LOOPS, "ART")


@dataclass(frozen=True)
class Task:
    model: str
    ours: float
    theirs: float
    """Seconds on two cores: uapforge has to match in the first what any peer reaches in the second."""
    xi: float = 10 / 255
    norm: str = "linf"
    untuned: bool = False
    """No default was chosen on it."""


TASKS = {
    "r20": Task(R20, 2, 20),
    "r20-4": Task(R20, 2, 20, 4 / 255),
    "r20-l2": Task(R20, 2, 20, 1.0, "l2"),
    "r56": Task("cifar10-resnet56", 4, 40, untuned=True),
    "resnet18": Task(R18, 3, 300),
    "resnet50": Task("timm/resnet50.tv_in1k", 3, 300),
    "mobilenet": Task(MOBILENET, 3, 300),
    "resnet18-4": Task(R18, 15, 300, 4 / 255),
    "vit": Task(VIT, 30, 300),
    "swin": Task("timm/swin_tiny_patch4_window7_224.ms_in1k", 30, 300, untuned=True),
}


def plain(arena):
    """The model as anyone would run it: eager, frozen, under autocast, in the usual memory layout."""
    network = copy.deepcopy(arena.network)
    network.takes_channels_last = False
    return baselines.Autocast(network)


def ours(task, arena, seconds, seed):
    load_local_model(arena.reference).derived.clear()  # folding counts in every run's time
    fields = {"norm": task.norm, "xi": task.xi, "seed": seed, "budget": {"seconds": seconds}}
    spec = JobSpec(model=arena.reference, dataset="fit", eval_dataset="token", **fields)
    datasets = {"fit": dataset_of(arena.fitting), "token": dataset_of(arena.held_out[:8])}
    outcome = run_local(spec, Inputs(datasets=datasets))
    return outcome.delta, outcome.result.cost.seconds


def measure(task, arena, method, seed):
    """Each δ with its seconds."""
    if method == "uapforge":
        return [ours(task, arena, task.ours * share, seed) for share in (1 / 3, 1)]
    given = plain(arena), arena.fitting, task.norm, task.xi
    if method == "ART":
        runs = [baselines.art(*given, task.theirs, seed, inner) for inner in ("deepfool", "fgsm")]
        return [max(runs, key=lambda run: arena.fooling_rate(run[0]))]
    marks = [task.theirs * share for share in (1 / 10, 1 / 3, 1)]
    return list(zip(LOOPS[method](*given, marks, seed), marks, strict=True))


def complete(log, data, chosen, methods, seeds):
    """`chosen` are tasks by name."""
    device = choose_device(Settings().device)
    for name, task in chosen.items():
        arena = tasks.Arena.of(data, task.model, 300 if "/" in task.model else 2000)
        if device.type == "cuda":  # loading its libraries and planning each shape takes longer than a whole run
            measure(task, arena, "uapforge", 99)
            measure(replace(task, theirs=0.1), arena, "Cos-UAP", 99)
        for method in methods:
            for seed in range(seeds if method == "uapforge" or task.theirs < 10 else 1):
                if not log.rows(
                    **(key := {"task": name, "method": method, "seed": seed, "device": device_name(device)})
                ):
                    found = measure(task, arena, method, seed)
                    curve = [(round(seconds, 2), round(arena.fooling_rate(delta), 4)) for delta, seconds in found]
                    log.add(key | {"curve": curve})


def marks_of(log, name, method, device):
    """The mean seconds of each mark, with its rates."""
    runs = [row["curve"] for row in log.rows(task=name, method=method, device=device)]
    return [(statistics.fmean(s for s, _ in mark), [rate for _, rate in mark]) for mark in zip(*runs, strict=True)]


def table(log, device, methods=METHODS):
    rows = []
    for name, task in TASKS.items():
        last = {method: marks[-1] for method in METHODS if (marks := marks_of(log, name, method, device))}
        if "uapforge" in last:
            cells = {m: f"{tasks.mean_and_spread(rates)} in {round(s, 1):g} s" for m, (s, rates) in last.items()}
            ahead = [m for m in last if statistics.fmean(last[m][1]) > statistics.fmean(last["uapforge"][1])]
            label = f"`{name}`{' (untuned)' * task.untuned}"
            ahead = ahead or ["none" if len(last) > 1 else "no peer ran"]
            rows.append([label, *(cells.get(method, "not run") for method in methods), ", ".join(ahead)])
    return tasks.markdown(["Task", *methods, "Ahead of uapforge"], rows)


def draw(log, device):
    names = [name for name in TASKS if log.rows(task=name, method="uapforge", device=device)]
    figure = Figure((11, 3.2 * -(-len(names) // 3)), layout="constrained")
    for number, name in enumerate(names):
        axes = figure.add_subplot(-(-len(names) // 3), 3, number + 1)
        for colour, method in enumerate(METHODS):
            marks = marks_of(log, name, method, device)
            rates = [100 * statistics.fmean(rates) for _, rates in marks]
            axes.plot([seconds for seconds, _ in marks], rates, "o-", color=f"C{colour}", label=method)
        axes.set(title=name, xscale="log", xlabel="seconds", ylabel="held-out fooling rate, %")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(tasks.PICTURES / "speed.png", dpi=90)


def main():
    parser = tasks.parser(__doc__)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--quick", action="store_true", help="one task, one seed, no ART: about two minutes")
    arguments, log, device = parser.parse_args(), tasks.Log("speed"), device_name(choose_device(Settings().device))
    if arguments.quick:
        arguments.tasks, arguments.seeds, arguments.methods = ["r20"], 1, METHODS[:-1]
    complete(log, arguments.data, {name: TASKS[name] for name in arguments.tasks}, arguments.methods, arguments.seeds)
    if log.rows(method="uapforge", device=device):
        draw(log, device)
    print(table(log, device))


if __name__ == "__main__":
    main()
