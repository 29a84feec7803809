import pytest
from hypothesis import given
from hypothesis import strategies as st

from uapforge.errors import InputError, parsed
from uapforge.schemas.fields import levels_within
from uapforge.schemas.spec import JobSpec

BASE = {"model": "m", "dataset": "d"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"xi": 10}, 'xi: .*did you mean "10/255"'),
        ({"xi": 1}, 'did you mean "1/255"'),
        ({"xi": 0.003}, "changes no 8-bit image"),
        ({"xi": "ten"}, "xi: 'ten' is not a number"),
        ({"xi": "1/0"}, "xi: "),
        ({"xi": float("nan")}, "xi: "),
        ({"norm": "l2"}, "xi: norm l2 has no default"),
        ({"epsilon": 1}, "epsilon: unknown field"),
        ({"prior": "entrpy"}, "prior.type: .*'entropy'"),
        ({"prior": "ensemble"}, "prior.models: "),
        ({"dataset": None}, "dataset: name a dataset"),
        ({"tags": ["a\0"]}, "printable characters"),
        ({"perturbation": "p", "smoke": True}, "smoke: "),
    ],
)
def test_a_bad_spec_names_the_field_and_the_fix(fields, message):
    with pytest.raises(InputError, match=message):
        parsed(JobSpec, BASE | fields)


def test_classic_has_the_defaults_first_described():
    spec = JobSpec(**BASE, recipe="classic")
    assert (spec.prior.type, spec.prior.topk_ratio, spec.stop_at) == ("entropy", 0.25, 0.8)


@pytest.mark.parametrize("fields", [{}, {"recipe": "classic", "stop_at": None}, {"norm": "l2", "xi": "2000/255"}])
def test_a_stored_spec_reads_back_the_same(fields):
    spec = JobSpec(**BASE, **fields)
    assert JobSpec.model_validate(spec.model_dump(mode="json")) == spec


@given(st.integers(1, 254))
def test_a_fraction_of_255_is_that_many_levels(levels):
    assert levels_within(JobSpec(**BASE, xi=f"{levels}/255").xi) == levels


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"recipe": "classic"},
        {"recipe": "classic", "stop_at": None, "prior": {"type": "uniform"}},
        {"norm": "l2", "xi": 10 / 255},
        {"patch": {"size": 6}, "processing": {"jpeg_quality": [60, 90]}},
        {"harden": {}},
    ],
)
def test_the_shortest_spec_has_only_what_was_given(given):
    given = {"model": "m", "dataset": "d"} | given
    assert JobSpec.model_validate(JobSpec(**given).model_dump(mode="json")).shortest() == given


@pytest.mark.parametrize(
    "given",
    [
        {"tags": ["a\tb"]},
        {"tags": "one"},
        {"target": -1},
        {"threshold": "high"},
        {"processing": {"jpeg_quality": [0, 5]}},
        {"patch": {"size": 4, "scale": 9}},
    ],
)
def test_a_bad_value_of_several_forms_gets_one_sentence(given):
    with pytest.raises(InputError, match=r"^[a-z_.]+: give [^\n\[]+$"):
        parsed(JobSpec, {"model": "m", "dataset": "d"} | given)
