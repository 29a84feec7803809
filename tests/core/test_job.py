"""A job as a whole: it repeats, resumes, and reports what plain PyTorch would."""

import numpy as np
import pytest
import torch

from testbed import toy
from uapforge.core.callbacks import Callbacks
from uapforge.core.inputs import Inputs
from uapforge.core.job import run_job
from uapforge.local.jobs import locate
from uapforge.schemas.spec import JobSpec
from uapforge.settings import Settings


def test_the_rate_is_that_of_plain_pytorch_on_8_bit_images(attack, cnn):
    images, labels = toy.stripes(300, seed=5)
    outcome = attack(eval_images=(images, labels))
    clean = toy.unit(images)
    saved = ((clean + torch.from_numpy(outcome.delta)).clamp(0, 1) * 255).round() / 255
    before, after = (cnn((x - 0.5) / 0.25).argmax(1).numpy() for x in (clean, saved))
    result = outcome.result
    assert result.fooling_rate == (before != after).mean() > result.controls.noise + 0.2
    assert (result.clean_accuracy, result.perturbed_accuracy) == ((before == labels).mean(), (after == labels).mean())
    assert result.psnr_db == pytest.approx(-10 * np.log10((saved - clean).square().mean().item()), abs=1e-3)
    assert result.cost.gradient_images == 768
    assert sum(row.images * row.rate for row in result.breakdown.by_class) == pytest.approx((before != after).sum())


def test_one_seed_repeats_exactly_and_another_differs(attack):
    first, again, other = (attack(seed=seed) for seed in (3, 3, 4))
    assert np.array_equal(first.delta, again.delta) and not np.array_equal(first.delta, other.delta)
    assert first.result.provenance.hashes["scored"] == other.result.provenance.hashes["scored"]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"prior": "surrogate", "validate_every": 200},
        {"recipe": "classic", "stop_at": 1.0},
        {"recipe": "transfer", "processing": {"resize": [0.9, 1]}},
        {"patch": {"size": 6, "rotation": 20}},
        {"task": "embedding"},
    ],
)
def test_a_resumed_job_ends_with_the_same_delta(toy_model, toy_data, fields):
    class Keeper(Callbacks):
        def __init__(self):
            self.checkpoints = []

        def resumable(self, step, checkpoint):
            self.checkpoints.append(checkpoint())

    def run(callbacks, checkpoint=None):
        load = lambda: Inputs().load_missing(spec.references(), locate, cache)  # noqa: E731
        return run_job(spec, load, cache, torch.device("cpu"), callbacks, checkpoint)

    spec = JobSpec(model=str(toy_model), dataset=str(toy_data), **{"budget": {"gradients": 768}} | fields)
    cache, keeper = Settings().cache(), Keeper()
    whole = run(keeper)
    resumed = run(Callbacks(), keeper.checkpoints[len(keeper.checkpoints) // 2])
    assert np.array_equal(whole.delta, resumed.delta)
    assert [p.loss for p in whole.curve] == [p.loss for p in resumed.curve]
    assert whole.result.cost.forward_images == resumed.result.cost.forward_images


def test_a_psnr_floor_holds_on_the_scored_images(attack):
    result = attack(min_psnr=33).result
    assert 33 <= result.psnr_db < 33.3 and result.linf <= 10 / 255


def test_a_targeted_delta_pushes_toward_its_class(attack):
    result = attack(target="rising", class_names=toy.CLASSES, xi="24/255").result
    assert result.targeted_success > 0.7
    assert result.breakdown.pushed_toward[0].name == "rising"


def test_a_job_can_start_from_a_stored_delta(attack):
    strong = attack(gradients=2048)
    continued = attack(start_from=strong.delta, gradients=16).result
    assert continued.fooling_rate > strong.result.fooling_rate - 0.1


def test_a_data_free_job_scores_real_images_or_says_that_it_has_none(attack):
    result = attack(data_free=True, xi="24/255").result
    assert result.images == 600 and result.fooling_rate > result.controls.noise
    alone = attack(images=None, labels=None, data_free=True, input_size=(3, 16, 16)).result
    assert alone.scored_on == "synthetic" and alone.has("scored_on_synthetic")


def test_one_channel_and_non_square_inputs_work(attack):
    model = toy.trained(lambda: toy.small_cnn(channels=1), channels=1, shape=(12, 20))
    images, labels = toy.stripes(400, shape=(12, 20))
    outcome = attack(model, images[..., 0], labels, xi="16/255")
    assert outcome.delta.shape == (1, 12, 20) and outcome.result.fooling_rate > 0.3
