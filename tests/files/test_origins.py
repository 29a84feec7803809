"""A stored δ knows its fitting images, and no score that is called held out has them."""

import numpy as np
import pytest

from testbed import toy
from uapforge.files import origins, perturbations

IMAGES, LABELS = toy.stripes(600)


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
