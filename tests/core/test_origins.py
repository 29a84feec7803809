"""A stored δ knows its fitting images, and no score that is called held out has them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed import toy
from uapforge.core.inputs import Inputs
from uapforge.core.setup import set_up
from uapforge.errors import SetupError
from uapforge.files import origins, perturbations
from uapforge.local.jobs import load_local_model
from uapforge.local.tensor_datasets import dataset_of
from uapforge.schemas.spec import JobSpec
from uapforge.settings import Settings

IMAGES, LABELS = toy.stripes(600)
JOBS = st.fixed_dictionaries(
    {
        "split_seed": st.integers(0, 3),
        "holdout": st.sampled_from([0.2, 0.5]),
        "stop_at": st.sampled_from([None, 0.9]),
        "dataset": st.sampled_from(["first", "more", "last"]),
        "eval_dataset": st.sampled_from([None, None, "last"]),
    }
)


@pytest.fixture(scope="module")
def datasets():
    return {
        name: dataset_of(IMAGES[rows])
        for name, rows in {"first": np.s_[:40], "more": np.s_[:41], "last": np.s_[30:90]}.items()
    }


@settings(max_examples=40)
@given(chain=st.lists(JOBS, min_size=2, max_size=4))
def test_along_a_chain_of_jobs_no_held_out_image_was_ever_fitted_on(toy_model, datasets, chain):
    model, fitted, origin = load_local_model(str(toy_model)), set(), None
    for fields in chain:
        inputs = Inputs({"toy": model}, datasets)
        inputs.add_perturbation("earlier", np.full(model.shape, 0.01, np.float32), origin)
        spec = JobSpec(model="toy", start_from=origin and "earlier", **fields)
        try:
            setup = set_up(spec, inputs, Settings().cache(), model.reference.mean.device)
        except SetupError as error:
            assert "none" in str(error)
            continue
        fitted |= {*setup.split.fitting.digests, *setup.split.validation.digests}
        assert setup.split.scored_on == "held_out" and not fitted & set(setup.split.scored.digests)
        origin = setup.origin()


@pytest.fixture(scope="module")
def first(attack):
    return attack(gradients=128)


def test_starting_from_a_delta_under_another_split_holds_out_what_it_never_saw(attack, first):
    again = attack(start_from=first.delta, split_seed=1, gradients=32).result
    assert (again.scored_on, again.images) == ("held_out", 180) and again.has("overlap")
    same = attack(start_from=first.delta, gradients=32).result
    assert same.provenance.hashes["scored"] == first.result.provenance.hashes["scored"] and not same.has("overlap")


def test_a_delta_of_unknown_origin_is_never_called_held_out(attack):
    foreign = np.full((3, 16, 16), 0.02)
    started = attack(start_from=foreign, gradients=32)
    for fields in ({"perturbation": foreign, "held_out_only": True}, {"start_from": started.delta, "gradients": 32}):
        result = attack(**fields).result
        assert result.scored_on == started.result.scored_on == "dataset" and result.has("origin_unknown")


def test_scoring_all_images_says_how_many_were_fitted_on(attack, first):
    result = attack(perturbation=first.delta).result
    assert result.scored_on == "dataset" and "420 of the 600" in result.diagnostics[0].message
    assert list(result.perturbation.models) == ["Sequential"] and result.perturbation.finished
    others, labels = toy.stripes(100, seed=4)
    assert attack(images=others, labels=labels, perturbation=first.delta).result.scored_on == "held_out"


def test_an_origin_beside_another_delta_is_not_believed(first, tmp_path):
    (tmp_path / "origin.json").write_text(first.origin.model_dump_json())
    for delta, expected in ((first.delta, first.origin), (-first.delta, None)):
        np.save(file := tmp_path / "perturbation.npy", delta)
        assert origins.read(file, perturbations.read(file)) == expected


@pytest.mark.parametrize("name", ["origin.json", "result.json"])
def test_a_users_own_file_beside_a_delta_is_no_obstacle(first, tmp_path, name):
    (tmp_path / name).write_text('{"accuracy": 0.9}')
    np.save(file := tmp_path / "perturbation.npy", first.delta)
    assert origins.read(file, first.delta) is None
