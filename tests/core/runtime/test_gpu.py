import pytest
import torch
from torch import nn

import uapforge
from testbed import toy
from uapforge.core.runtime.cuda_graphs import CudaGraph
from uapforge.core.runtime.fast_network import FastNetwork

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def on_gpu(attack, monkeypatch):
    def run(*arguments, **fields):
        with monkeypatch.context() as patch:
            patch.setenv("UAPFORGE_DEVICE", "cuda")
            return attack(*arguments, **fields)

    return run


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"prior": "surrogate"},
        {"tuning": {"update_on_cpu": True}},
        {"tuning": {"micro_batch": 5}},
        {"recipe": "transfer"},
        {"target": 1},
        {"norm": "l2", "xi": 1.0},
    ],
)
def test_a_gpu_gives_as_strong_a_delta(attack, on_gpu, fields):
    result = on_gpu(**fields).result
    assert "CPU" not in result.provenance.device and result.provenance.plan["cuda_graph"]
    assert result.cost.gradient_images == 768
    assert result.fooling_rate > attack(**fields).result.fooling_rate - 0.15


@pytest.mark.parametrize(
    "fields",
    [
        {"patch": {"size": 8, "shape": "circle", "rotation": 20, "blur": [0, 0.5]}},
        {"task": "multi_label", "target": 1, "target_present": False},
        {"task": "multi_label", "threshold": 0.7},
        {"task": "embedding", "threshold": 0.9},
    ],
)
def test_a_gpu_runs_patches_and_the_other_tasks(attack, on_gpu, fields):
    result = on_gpu(labels=None, **fields).result
    assert "CPU" not in result.provenance.device and result.provenance.plan["cuda_graph"] == ("patch" not in fields)
    assert result.fooling_rate > attack(labels=None, **fields).result.fooling_rate - 0.15


def test_a_model_is_hardened_on_a_gpu(cnn, brief_default, monkeypatch):
    monkeypatch.setenv("UAPFORGE_DEVICE", "cuda")
    fields = {"mean": 0.5, "std": 0.25, "xi": "6/255", "budget": {"gradients": 9600}}
    result = uapforge.harden(toy.brittle(cnn), *toy.stripes(1000, contrast=(10, 16)), **fields).result
    assert result.hardened and "CPU" not in result.after.provenance.device


def test_a_captured_step_gives_the_delta_of_a_plain_one(on_gpu, monkeypatch):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        captured = on_gpu()
        monkeypatch.setattr(FastNetwork, "cuda_graph", lambda self, under_patch: None)
        plain = on_gpu()
    assert captured.result.provenance.plan["cuda_graph"] and not plain.result.provenance.plan["cuda_graph"]
    assert (captured.delta == plain.delta).all()


def test_the_feature_loss_is_captured(on_gpu, many_classes):
    plan = on_gpu(*many_classes, gradients=64).result.provenance.plan
    assert plan["feature_loss"] and plan["cuda_graph"]


def test_a_model_that_cannot_be_captured_is_still_attacked(on_gpu, cnn):
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x if x.sum() < 1e9 else -x)

    result = on_gpu(Branching(cnn)).result
    assert not result.provenance.plan["cuda_graph"] and "cuda_graph" in result.provenance.fallbacks["Branching"]
    assert result.fooling_rate > result.controls.noise + 0.2
    assert on_gpu().result.provenance.plan["cuda_graph"]


def test_a_loaded_model_can_move_between_devices(attack, on_gpu, toy_model):
    rates = [run(extra_models=[str(toy_model)]).result.extra_models[str(toy_model)] for run in (attack, on_gpu, attack)]
    assert rates[0] == rates[2] and min(rates) > 0.2


def test_a_replay_reads_its_new_inputs_and_leaves_earlier_outputs_alone():
    graph = CudaGraph({})
    inputs = [torch.rand(size, device="cuda") for size in (3, 3, 3, 5, 3)]
    outputs = [graph(lambda x: (2 * x,), x)[0] for x in inputs]
    assert graph.captured
    assert all(torch.equal(output, 2 * x) for output, x in zip(outputs, inputs, strict=True))
