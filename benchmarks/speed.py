"""uapforge beside sign-SGD, Cos-UAP and ART: held-out fooling rate against seconds, on an idle machine."""

import copy
import statistics
import time
from dataclasses import dataclass

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks import baselines, tasks
from uapforge.core.inputs import Inputs
from uapforge.core.runtime.devices import choose_device, device_name
from uapforge.local.jobs import load_local_model, run_local
from uapforge.local.tensor_datasets import dataset_of
from uapforge.schemas.spec import JobSpec
from uapforge.settings import Settings

# In multiples of t: what uapforge has to match after t.
CIFAR = {"sign-SGD": 10, "Cos-UAP": 5, "ART": 100}
CNN = {"sign-SGD": 60, "Cos-UAP": 30, "ART": 100}
VIT = {"sign-SGD": 5, "Cos-UAP": 3}
OURS = (1, 3)
LOOPS = {"sign-SGD": baselines.sign_sgd, "Cos-UAP": baselines.cos_uap}
METHODS = ("uapforge", *LOOPS, "ART")


@dataclass(frozen=True)
class Task:
    model: str
    peers: dict
    norm: str = "linf"
    xi: float = 10 / 255
    untuned: bool = False
    """No default was chosen on it."""


TASKS = {
    "r20": Task("cifar10-resnet20", CIFAR),
    "r20-4": Task("cifar10-resnet20", CIFAR, xi=4 / 255),
    "r20-l2": Task("cifar10-resnet20", CIFAR, "l2", 1.0),
    "r56": Task("cifar10-resnet56", CIFAR, untuned=True),
    "r56-4": Task("cifar10-resnet56", CIFAR, xi=4 / 255, untuned=True),
    "r56-l2": Task("cifar10-resnet56", CIFAR, "l2", 1.0),
    "resnet18": Task("timm/resnet18.tv_in1k", CNN),
    "resnet50": Task("timm/resnet50.tv_in1k", CNN),
    "resnet50-a1": Task("timm/resnet50.a1_in1k", CNN, untuned=True),
    "mobilenet": Task("timm/mobilenetv3_small_100.lamb_in1k", CNN),
    "vit": Task("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", VIT),
}
# t is given for these two; another model's is scaled by the time of its plain forward pass.
UNITS = ("cifar10-resnet20", "timm/resnet18.tv_in1k")


def plain(data, name, device):
    """The model as anyone would run it: eager, frozen, float32, in the usual memory layout."""
    network = copy.deepcopy(load_local_model(tasks.model_reference(data, name)).reference).to(device)
    network.takes_channels_last = False
    return network


@torch.no_grad()
def unit_seconds(data, task, arena, units, device):
    def cost(name):
        network, batch = plain(data, name, device), torch.from_numpy(arena.fitting[:32]).to(device) / 255
        times = []
        for _ in range(3):
            began = time.perf_counter()
            network(batch).cpu()
            times.append(time.perf_counter() - began)
        return min(times)

    name, seconds = UNITS["/" in task.model], units["/" in task.model]
    return seconds if name == task.model else round(seconds * cost(task.model) / cost(name), 1)


def ours(task, arena, seconds, seed):
    load_local_model(arena.reference).derived.clear()  # folding counts in every run's time
    fields = {"norm": task.norm, "xi": task.xi, "seed": seed, "budget": {"seconds": seconds}}
    spec = JobSpec(model=arena.reference, dataset="fit", eval_dataset="token", **fields)
    datasets = {"fit": dataset_of(arena.fitting), "token": dataset_of(arena.held_out[:8])}
    outcome = run_local(spec, Inputs(datasets=datasets))
    return outcome.delta, outcome.result.cost.seconds


def measure(data, task, arena, method, t, seed, device):
    """Each δ with its seconds."""
    if method == "uapforge":
        return [ours(task, arena, multiple * t, seed) for multiple in OURS]
    network, seconds = plain(data, task.model, device), task.peers[method] * t
    if method == "ART":
        runs = [
            baselines.art(network, arena.fitting, task.norm, task.xi, seconds, seed, i) for i in ("deepfool", "fgsm")
        ]
        return [max(runs, key=lambda run: arena.fooling_rate(run[0]))]
    loop, marks = LOOPS[method], [seconds / 3, seconds]
    return list(zip(loop(network, arena.fitting, task.norm, task.xi, marks, seed), marks, strict=True))


def publish(log, device, picture):
    names = [name for name in TASKS if log.rows(task=name, method="uapforge", device=device)]
    if not names:
        return
    figure, rows = Figure((11, 3.2 * -(-len(names) // 3)), layout="constrained"), []
    for number, name in enumerate(names):
        axes, task, cells, rates = figure.add_subplot(-(-len(names) // 3), 3, number + 1), TASKS[name], [], {}
        for colour, method in enumerate(("uapforge", *CIFAR)):
            runs = [row["curve"] for row in log.rows(task=name, method=method, device=device)]
            marks = list(zip(*runs, strict=True))
            means = [[statistics.fmean(values) for values in zip(*mark, strict=True)] for mark in marks]
            axes.plot([s for s, _ in means], [100 * r for _, r in means], "o-", color=f"C{colour}", label=method)
            for mark in [0, -1] if method == "uapforge" else [-1]:
                shown = (
                    runs and f"{tasks.mean_and_spread([r for _, r in marks[mark]])} in {round(means[mark][0], 1):g} s"
                )
                cells.append(shown or ("not run" if method in task.peers else ""))
            if runs:
                rates[method] = means[0 if method == "uapforge" else -1][1]
        missed = [method for method, rate in rates.items() if rate > rates["uapforge"]]
        rows.append([f"`{name}`{' (untuned)' * task.untuned}", *cells, ", ".join(missed) or "none"])
        axes.set(title=name, xscale="log", xlabel="seconds", ylabel="held-out fooling rate, %")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(tasks.PICTURES / picture, dpi=90)
    print(tasks.markdown(["Task", "uapforge, t", "uapforge, 3t", *CIFAR, "Ahead of uapforge at t"], rows))


def main():
    parser = tasks.parser(__doc__)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS, help="ART takes most of the time")
    parser.add_argument("--t", nargs=2, type=float, default=(2, 5), help="seconds, on ResNet-20 and on ResNet-18")
    parser.add_argument("--quick", action="store_true", help="two tasks, one seed, no ART: about two minutes")
    arguments, device = parser.parse_args(), choose_device(Settings().device)
    if arguments.quick:
        arguments.tasks, arguments.seeds, arguments.methods = ["r20", "vit"], 1, METHODS[:-1]
    log, machine = tasks.Log("speed"), device_name(device)
    for name in arguments.tasks:
        task = TASKS[name]
        arena = tasks.Arena.of(arguments.data, task.model, 300 if "/" in task.model else 2000)
        earlier = log.rows(task=name, device=machine)
        t = earlier[0]["t"] if earlier else unit_seconds(arguments.data, task, arena, arguments.t, device)
        if device.type == "cuda":  # loading its libraries takes longer than a whole run
            ours(task, arena, t, 99)
            measure(arguments.data, task, arena, "Cos-UAP", t / 30, 99, device)
        for seed in range(arguments.seeds):
            for method in ("uapforge", *task.peers):
                key = {"task": name, "method": method, "seed": seed, "device": machine}
                if method in arguments.methods and not log.rows(**key):
                    found = measure(arguments.data, task, arena, method, t, seed, device)
                    curve = [(round(seconds, 2), round(arena.fooling_rate(delta), 4)) for delta, seconds in found]
                    log.add(key | {"t": t, "curve": curve})
    kind = "cuda" if device.type == "cuda" else torch.backends.cpu.get_cpu_capability().lower()
    publish(log, machine, f"speed-{kind}.png")


if __name__ == "__main__":
    main()
