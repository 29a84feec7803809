import pytest

from uapforge.pipelines.history import measurement_of, trend_of


@pytest.fixture
def measured(run):
    def of(rate, code=None, hashes=(), **fields):
        result = run(rate, code=code).result
        provenance = result.provenance
        changes = {"spec": provenance.spec | {"budget": {}} | fields, "hashes": provenance.hashes | dict(hashes)}
        return measurement_of("job", result.model_copy(update={"provenance": provenance.model_copy(update=changes)}))

    return of


@pytest.mark.parametrize(
    "weak",
    [{"budget": {"gradients": 64}}, {"tuning": {"step_size": 1e-6}}, {"recipe": "classic"}, {"code": "nan_gradients"}],
)
def test_a_weak_attack_never_shows_a_model_as_better(measured, weak):
    high, low = measured(0.8, **weak)[1], measured(0.2, **weak)[1]
    assert trend_of(measured(0.8)[1], low) == trend_of(low, measured(0.8)[1]) == "unclear"
    assert (trend_of(high, measured(0.2, seed=5)[1]), trend_of(measured(0.2)[1], high)) == ("better", "worse")


def test_a_change_within_the_intervals_is_no_trend(measured):
    assert trend_of(measured(0.31)[1], measured(0.3)[1]) == "unclear"


def test_only_one_threat_on_the_same_images_makes_a_series(measured):
    others = [{"xi": 0.02}, {"target": 1}, {"processing": {"bit_depth": 7}}, {"split_seed": 1}]
    others.append({"hashes": {"dataset dataset": "other"}})
    assert len({measured(0.5, **fields)[0] for fields in [{}, *others]}) == 6
    assert measured(0.5)[0] == measured(0.5, seed=3, model="other", tags=["x"])[0]
    assert measured(0.5, perturbation="stored") is None
