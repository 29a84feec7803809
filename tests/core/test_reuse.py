import copy

import numpy as np
import pytest
import torch

from testbed import toy
from uapforge.core.evaluation.scorer import Scorer
from uapforge.errors import InputError

IMAGES, LABELS = toy.stripes(600)


@pytest.fixture(scope="module")
def first(attack):
    return attack(gradients=64, reuse=True)


def test_the_same_job_is_not_attacked_again(attack, first):
    again = attack(gradients=64, reuse=True, tags=["second"])
    assert again.result.provenance.reused and not first.result.provenance.reused
    assert again.result.provenance.spec["tags"] == ["second"]
    assert (again.delta == first.delta).all() and again.result.cost == first.result.cost
    assert (again.curve, again.evidence, again.origin) == (first.curve, first.evidence, first.origin)
    assert not attack(gradients=64).result.provenance.reused


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"xi": "9/255"},
        {"std": 0.26},
        {"labels": np.r_[(LABELS[:1] + 1) % 4, LABELS[1:]]},
        {"images": np.concatenate([IMAGES[:1] // 2, IMAGES[1:]])},
    ],
    ids=lambda change: next(iter(change)),
)
def test_any_other_input_is_attacked_afresh(attack, first, change):
    assert not attack(gradients=64, reuse=True, **change).result.provenance.reused


def test_the_same_weights_under_other_code_are_attacked_afresh(attack, first, cnn):
    changed = copy.deepcopy(cnn)
    changed.register_forward_hook(lambda module, inputs, logits: logits + torch.eye(logits.shape[1])[0] / 10)
    assert not attack(changed, gradients=64, reuse=True).result.provenance.reused


def test_a_job_against_the_clock_cannot_be_reused(attack):
    with pytest.raises(InputError, match="does not repeat"):
        attack(budget={"seconds": 1}, reuse=True)


def test_seeds_share_their_controls_and_other_bounds_do_not(attack, monkeypatch, tmp_path):
    def scored(**fields):
        passes = []
        with monkeypatch.context() as patch:
            outputs = Scorer.outputs
            patch.setattr(Scorer, "outputs", lambda *given: passes.append(len(given[1])) or outputs(*given))
            return attack(gradients=64, split_seed=9, **fields).result.controls, sum(passes)

    scored(xi="12/255")
    (own, more), (shared, fewer) = scored(seed=1), scored(seed=2)
    monkeypatch.setenv("UAPFORGE_HOME", str(tmp_path))
    assert shared == scored(seed=2)[0] and fewer < more - 2 * own.images
