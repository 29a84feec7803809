"""What the caller has set in torch changes no result, and is as it was afterwards."""

import contextlib
import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from uapforge.core.models.probes import probe_images
from uapforge.core.runtime import fast_network
from uapforge.local.jobs import load_local_model


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
        assert read() == value
    finally:
        write(before)


STATES = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference mode": torch.inference_mode,
    "no grad": torch.no_grad,
    "products": lambda: setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
    "default dtype": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
}


def precisions():
    backends = torch.backends
    return {each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)}


@pytest.mark.parametrize("state", STATES)
def test_the_callers_state_changes_nothing(attack, cnn, state):
    plain, seen = attack(gradients=128), []
    with STATES[state]():
        watched = copy.deepcopy(cnn)
        watched.register_forward_hook(lambda _, inputs, output: seen.append((output.dtype, precisions())))
        outcome = attack(watched, gradients=128)
    assert np.array_equal(outcome.delta, plain.delta) and outcome.evidence == plain.evidence
    assert outcome.result.breakdown == plain.result.breakdown and seen[-1] == (torch.float32, {"ieee"})


def test_torchs_newer_precision_switches_may_be_set():
    """In a process of its own, since torch cannot take the mix of its two kinds of switch back."""
    code = """
import torch, uapforge
from testbed import toy
torch.backends.cudnn.conv.fp32_precision = "ieee"
torch.backends.cuda.matmul.fp32_precision = "tf32"
uapforge.attack(toy.trained(toy.small_cnn), *toy.stripes(99), mean=0.5, std=0.25, budget={"gradients": 32})
assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision) == ("ieee", "tf32")
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_a_tuned_copy_is_compared_with_its_model_in_whole_float32(toy_model, monkeypatch):
    classifier, seen, agree = copy.copy(load_local_model(str(toy_model))), [], fast_network.agree
    classifier.derived = {}
    monkeypatch.setattr(fast_network, "agree", lambda *outputs: seen.append(precisions()) or agree(*outputs))
    fast_network.accelerate(classifier, probe_images(classifier.shape), "float32")
    assert seen == [{"ieee"}] and torch.backends.cudnn.conv.fp32_precision == "tf32"


SCRIPTED = (
    lambda model: torch.jit.script(model),
    lambda model: torch.jit.trace(model, torch.zeros(1, 3, 16, 16)),
    lambda model: torch.jit.freeze(torch.jit.script(model)),
)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrapped",
    [
        *(SCRIPTED if hasattr(torch.jit, "script") else ()),  # torch 2.16 has no TorchScript
        torch.compile,
        nn.DataParallel,
        lambda model: nn.Sequential(prune.identity(copy.deepcopy(model[0]), "weight"), model[1:]),
    ],
)
def test_a_scripted_or_wrapped_module_is_attacked_like_the_plain_one(attack, cnn, wrapped):
    ours, theirs = attack(wrapped(cnn)).result, attack(cnn).result
    assert ours.clean_accuracy == theirs.clean_accuracy and all(p.requires_grad for p in cnn.parameters())
    assert ours.fooling_rate == pytest.approx(theirs.fooling_rate, abs=0.06)
