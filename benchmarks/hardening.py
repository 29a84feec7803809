"""`harden` beside other ways to spend its gradients, each judged on images that it never saw."""

import itertools
import statistics
import time
from contextlib import nullcontext
from unittest import mock

import torch

import uapforge
from benchmarks import baselines, tasks
from uapforge.core.hardening import job, training
from uapforge.core.runtime import batching
from uapforge.core.threats.additive import Additive
from uapforge.settings import Settings

MODELS = {"r20": "cifar10-resnet20", "r56": "cifar10-resnet56", "resnet18": "timm/resnet18.tv_in1k"}
SHORT = 16_000
PGD_STEPS = 3


class Shared:
    """Shafahi et al. 2020: one whole δ on every image, with the pool's step."""

    def __init__(self, threat, device):
        self.threat, self.delta = threat, torch.zeros(threat.shape, device=device, requires_grad=True)

    def perturb(self, images):
        return self.threat.apply(images, self.delta)

    def step(self):
        if self.delta.grad is not None:
            self.delta.data = self.threat.project(self.delta.data + self.threat.scale / 2 * self.delta.grad.sign())
            self.delta.grad = None


class OneDelta(training.Training):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.pool = Shared(self.pool.threat, self.device)


class PerImage(training.Training):
    """Madry et al. 2018: a δ for each image, whose steps count toward the budget."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.pool.perturb = self.perturb

    def perturb(self, images):
        threat = self.pool.threat
        delta = threat.scale * (2 * torch.rand(images.shape, generator=self.generator) - 1).to(images.device)
        answers = batching.forward(self.teacher, images, self.cost).argmax(1)
        for _ in range(PGD_STEPS):
            loss = torch.nn.functional.cross_entropy(
                self.student(threat.apply(images, delta.requires_grad_())), answers
            )
            delta = threat.project(delta.detach() + threat.scale / 2 * torch.autograd.grad(loss, delta)[0].sign())
            self.cost.count(gradient=len(images))
        return threat.apply(images, delta)


class ByEntropy(training.Training):
    """Images drawn in proportion to the original's entropy, with the sampler's cap of ten times the mean."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        outputs = batching.forward(self.teacher, self.images.pixels(self.device), self.cost)
        entropy = torch.special.entr(outputs.softmax(1)).sum(1).cpu()
        self.weights = entropy.clamp(max=10 * entropy.mean())

    def draw(self, count):
        return self.images[torch.multinomial(self.weights, count, True, generator=self.generator).numpy()]


METHODS = {
    "harden": None,
    "clean_weight 4": None,
    "one δ": OneDelta,
    "per-image PGD": PerImage,
    "entropy prior": ByEntropy,
}


def datasets(data, task):
    if task == "resnet18":
        return {"images": data / "data/nips2017"}
    return {"images": data / "data/cifar10-train.npz", "eval_images": data / "data/cifar10-test.npz"}


def other_attacks(data, task, folder):
    """The plain loops at four times the default budget, the waves, and the search. None saw a scored image."""
    arena, given = tasks.Arena.of(data, MODELS[task], 5000, folder), datasets(data, task)
    threat, pixels = Additive.within(arena.fitting.shape[1:], "linf", 10 / 255), torch.from_numpy(arena.fitting)
    rates = {
        name: arena.fooling_rate(baselines.plain_loop(arena.network, pixels.to(arena.device), threat, loss, 4 * 12288))
        for name, loss in baselines.PLAIN_LOSSES["single_label"].items()
    }
    rates["waves"] = arena.best_rate([wave * threat.scale for wave in baselines.waves(threat.shape)])
    return rates | {"search": uapforge.attack(folder, **given, budget={"queries": 50_000}).result.fooling_rate}


def run(data, key, with_others):
    method, began = METHODS[key["method"]], time.perf_counter()
    with mock.patch.object(job, "Training", method) if method else nullcontext():
        fields = {"budget": {"gradients": key["gradients"]}, "seed": key["seed"]}
        fields |= {"clean_weight": 4} if key["method"] == "clean_weight 4" else {}
        outcome = uapforge.harden(
            tasks.model_reference(data, MODELS[key["task"]]), **datasets(data, key["task"]), **fields
        )
    result, seconds = outcome.result, time.perf_counter() - began
    sides = result.before, result.after
    row = {
        "fooled": [side.fooling_rate for side in sides],
        "accuracy": [side.clean_accuracy for side in sides],
        "calibration": [side.breakdown.calibration_error for side in sides],
        "per_image": result.after.per_image.fooling_rate,
        "faults": [fault.code for fault in result.faults],
        "seconds": seconds,
        "training_seconds": result.plan["seconds"],
        "device": result.after.provenance.device,
    }
    folder = Settings().cache().files(result.after.provenance.hashes, outcome.save, lambda kept: kept)
    return key | row | ({"others": other_attacks(data, key["task"], folder)} if with_others else {})


def table(rows):
    def kind(row):
        return row["task"], row["method"], row["gradients"] or 0, row["device"]

    def change(runs, measure):
        return " → ".join(tasks.mean_and_spread([run[measure][side] for run in runs]) for side in (0, 1))

    lines = []
    for (task, method, gradients, device), group in itertools.groupby(sorted(rows, key=kind), kind):
        runs = list(group)
        others = [(rate, name) for run in runs for name, rate in run.get("others", {}).items()]
        line = [f"`{task}`", method, f"{gradients:,}" if gradients else "default", len(runs)]
        line += [change(runs, measure) for measure in ("fooled", "accuracy", "calibration")]
        line += [f"{100 * max(others)[0]:.1f} ({max(others)[1]})" if others else ""]
        lines.append([*line, f"{statistics.fmean(run['seconds'] for run in runs):.0f}", device])
    header = ["Model", "Training", "Gradient images", "Seeds", "Fooled", "Accuracy", "Calibration error"]
    return tasks.markdown([*header, "Best other attack", "Seconds", "Device"], lines)


def main():
    parser = tasks.parser(__doc__)
    parser.add_argument("--tasks", nargs="*", default=list(MODELS), choices=MODELS)
    parser.add_argument("--methods", nargs="*", default=list(METHODS), choices=METHODS, help=f"at {SHORT:,} gradients")
    arguments, log = parser.parse_args(), tasks.Log("hardening")
    rows = [(task, "harden", None) for task in arguments.tasks] + [("r20", each, SHORT) for each in arguments.methods]
    for seed, (task, method, gradients) in itertools.product(range(arguments.seeds), rows):
        if not log.rows(**(key := {"task": task, "method": method, "gradients": gradients, "seed": seed})):
            log.add(run(arguments.data, key, with_others=(task, gradients, seed) == ("r20", None, 0)))
    print(table(log.rows()))


if __name__ == "__main__":
    main()
