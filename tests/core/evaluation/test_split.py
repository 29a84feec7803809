"""No image is in two parts of a split, nor held out from a δ that was fitted on it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed import toy
from tests.core.strategies import seeds
from uapforge.core.evaluation.split import SplitRule, split
from uapforge.core.inputs import Inputs
from uapforge.core.parts import make_parts
from uapforge.core.provenance import origin_of
from uapforge.datasets.decoded import Decoded
from uapforge.datasets.pictures import Transform
from uapforge.errors import SetupError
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
            parts = make_parts(spec, inputs, Settings().cache(), model.device)
        except SetupError as error:
            assert "none" in str(error)
            continue
        fitted |= {*parts.split.fitting.digests, *parts.split.validation.digests}
        assert parts.split.scored_on == "held_out" and not fitted & set(parts.split.scored.digests)
        origin = origin_of(parts)


def test_overlap_is_found_by_content_and_left_out(attack):
    fresh, _ = toy.stripes(100, seed=9)
    result = attack(eval_images=toy.unit(np.concatenate([IMAGES[:40], fresh]))).result
    assert result.images == 100 and result.has("overlap")
    with pytest.raises(SetupError, match="none is left"):
        attack(eval_images=IMAGES)


RULES = st.builds(
    SplitRule,
    holdout=st.floats(0.01, 0.99),
    most_fitting=st.integers(1, 100),
    most_validation=st.integers(0, 20),
    most_scored=st.none() | st.integers(1, 50),
    split_seed=seeds,
    seed=seeds,
)


@settings(max_examples=200)
@given(RULES, st.sampled_from([["first"], ["last"], ["first", "last"], ["last", "more"], ["first", "more"]]), seeds)
def test_the_parts_of_a_split_share_no_image_and_only_the_fitting_ones_follow_the_seed(datasets, rule, names, seed):
    real = [Decoded(datasets[name], Transform((3, 16, 16), (16, 16)), Settings().cache()) for name in names]
    one, other = (split(real, None, each, None) for each in (rule, replace(rule, seed=seed)))
    parts = [part.pixels("cpu").flatten(1) for part in (one.fitting, one.validation, one.scored)]
    assert len(torch.cat(parts).unique(dim=0)) == sum(map(len, parts))
    assert 0 < len(one.fitting) <= rule.most_fitting and len(one.scored) and one.scored_on == "held_out"
    assert (one.scored.sha256, one.validation.sha256) == (other.scored.sha256, other.validation.sha256)
