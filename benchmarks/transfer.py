"""What makes δ fool models that it was not fitted on; and which objective serves a job with no images."""

import functools

import torch

from benchmarks import tasks
from uapforge.core.inputs import Inputs
from uapforge.core.threats.additive import tiled
from uapforge.local.jobs import run_local
from uapforge.local.tensor_datasets import dataset_of
from uapforge.schemas.spec import JobSpec

RESNET, MOBILENET = "timm/resnet18.tv_in1k", "timm/mobilenetv3_small_100.lamb_in1k"
VIT, PARTNER = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "timm/resnet18.a1_in1k"
SCORED_ON = (RESNET, MOBILENET, VIT)
GRADIENTS, HELD_OUT = 512, 200
WAYS = {
    "ResNet-18": {},
    "MobileNetV3": {"model": MOBILENET},
    "ViT-Tiny": {"model": VIT},
    "ResNet-18, ensemble prior": {"prior": {"type": "ensemble", "models": [PARTNER]}},
    "ResNet-18, mid-entropy subset": {"prior": {"subset": 96}},
    "ResNet-18 and its `a1` weights at once": {"extra_models": [PARTNER]},
    "ResNet-18, data-free: cosine on synthetic images": {"data_free": True},
    "ResNet-18, data-free: activations under dropout": None,
}
arena_of = functools.cache(tasks.Arena.of)


def by_activations(network, seed, xi=10 / 255):
    """The objective of PD-UA (Liu et al. 2019), without its texture prior, on the same tile, crop and steps."""
    torch.manual_seed(seed)
    norms, tile = [], (torch.rand(3, 32, 32) * 2 - 1).mul(xi / 5).to(network.mean.device).requires_grad_()

    def watch(module, inputs, output):
        norms.append(output.relu().flatten(1).norm(dim=1).log().sum())
        return torch.nn.functional.dropout(output, 0.05)

    hooks = [m.register_forward_hook(watch) for m in network.modules() if isinstance(m, torch.nn.Conv2d)]
    adam = torch.optim.Adam([tile], xi, (0.5, 0.99), maximize=True)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1, 0.03, GRADIENTS // 8)
    for _ in range(GRADIENTS // 8):
        norms.clear()
        adam.zero_grad()
        network((0.5 + tiled(tile, 96, 96)).expand(8, -1, -1, -1))
        sum(norms).backward()
        adam.step()
        schedule.step()
        tile.data.clamp_(-xi, xi)
    for hook in hooks:
        hook.remove()
    return tiled(tile.detach(), 224, 224)


def run(data, key):
    fields = WAYS[key["way"]]
    arena = arena_of(data, (fields or {}).get("model", RESNET), HELD_OUT)
    if fields is None:
        delta = by_activations(arena.network, key["seed"])
    else:
        usual = {"model": RESNET, "dataset": "fit", "eval_dataset": "token", "budget": {"gradients": GRADIENTS}}
        datasets = {"fit": dataset_of(arena.fitting), "token": dataset_of(arena.held_out[:8])}
        delta = run_local(JobSpec(**usual | fields, seed=key["seed"]), Inputs(datasets=datasets)).delta
    return key | {model: round(arena_of(data, model, HELD_OUT).fooling_rate(delta), 4) for model in SCORED_ON}


def main():
    arguments, log = tasks.parser(__doc__).parse_args(), tasks.Log("transfer")
    keys = [{"way": way, "seed": seed} for seed in range(arguments.seeds) for way in WAYS]
    log.complete(keys, functools.partial(run, arguments.data), arguments.processes)
    rows = [[way, *(tasks.mean_and_spread([r[m] for r in log.rows(way=way)]) for m in SCORED_ON)] for way in WAYS]
    print(tasks.markdown(["Fitted on", "ResNet-18", "MobileNetV3", "ViT-Tiny"], rows))


if __name__ == "__main__":
    main()
