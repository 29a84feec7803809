"""Gates that the service runs, and the history that they and other jobs leave."""

import json

import pytest

from testbed import toy
from testbed.stack import JOB, Stack, eventually, stocked
from uapforge.errors import ConflictError, InputError, NotFoundError

FAILING = {"model": "toy", "policy": {"spec": {"dataset": "stripes"}, "max_fooling_rate": 0.05}}


@pytest.fixture(scope="module")
def light(tmp_path_factory, cnn):
    """A model whose default attack takes seconds, and images that it can pass on."""
    folder = tmp_path_factory.mktemp("light")
    return toy.write_onnx(folder / "model", cnn), toy.write_npz(folder / "data.npz", 1500)


def ended(stack, request):
    return stack.client.wait_for_gate(stack.client.submit_gate(request).id, 300)


@pytest.mark.parametrize("kind", ["teams"], indirect=True)
def test_a_gate_goes_on_alone_through_kills_on_the_content_that_it_began_with(
    kind, tmp_path, toy_model, toy_data, light
):
    with Stack(tmp_path, kind, lease_seconds=4) as stack:
        client = stocked(stack.start("api"), toy_model, toy_data).client
        first = client.add("model", "candidate", light[0])
        client.add("dataset", "many", light[1])
        policy = {"spec": {"dataset": "many", "xi": "4/255"}, "max_fooling_rate": 0.6}
        gate = client.submit_gate(request := {"model": "candidate", "policy": policy}, "build 7")
        assert client.submit_gate(request, "build 7").id == gate.id
        client.add("model", "candidate", toy_model)
        client.delete("model", "candidate", version=1)
        for conflict in (lambda: client.submit_gate(request, "build 7"), lambda: client.delete("dataset", "many")):
            with pytest.raises(ConflictError):
                conflict()
        stack.start("worker")
        done = eventually(lambda: client.gate(gate.id).jobs[1:] and client.gate(gate.id).jobs[0])
        with pytest.raises(ConflictError, match="unfinished gate"):
            client.delete("job", done.id)
        for name in ("api", "worker"):
            stack.kill(name)
        gate = stack.start("worker").start("api").client.wait_for_gate(gate.id, 300)
        names = [job.name for job in gate.jobs]
        assert gate.status == "passed", gate.finding
        assert names[:4] == ["model-brief", "model-seed0", "model-seed1", "model-seed2"] and len({*names}) == len(names)
        assert (gate.decision.tested.version, gate.decision.tested.files) == (1, first.summary["files"])
        for job in gate.jobs:
            client.delete("job", job.id)
        assert first.summary["files"]["model.onnx"].encode() in client.gate_report(gate.id[:8])


def test_a_gate_that_is_cancelled_or_cannot_run_is_no_pass(stack):
    broken = ended(
        stack, FAILING | {"policy": {"spec": {"dataset": "stripes", "target": "zebra"}, "max_fooling_rate": 1}}
    )
    assert (broken.status, broken.error.kind) == ("error", "bad_input") and "zebra" in broken.finding
    endless = FAILING | {
        "policy": {"spec": {"dataset": "stripes", "budget": {"gradients": 10**6}}, "max_fooling_rate": 1}
    }
    whole, by_job = (stack.client.submit_gate(endless) for _ in range(2))
    assert stack.client.cancel_gate(whole.id).status == "cancelled"
    stack.client.cancel(eventually(lambda: stack.client.gate(by_job.id).jobs[1:])[0].id)
    assert stack.client.wait_for_gate(by_job.id, 60).status == "inconclusive"
    assert all(job.ended for job in stack.client.jobs(gate=whole.id))
    stack.client.delete("gate", by_job.id)
    assert not list(stack.client.jobs(gate=by_job.id))


def test_a_bad_request_is_refused_at_its_field_before_any_work(served):
    def field(**policy):
        reply = served.http.post("/v1/gates", json=FAILING | {"policy": FAILING["policy"] | policy})
        return ".".join(map(str, reply.json()["detail"][0]["loc"][1:]))

    assert field(threats=[{}, {"xi": 10}]) == "policy.threats.1.xi"
    assert field(spec={"dataset": "missing"}) == "policy.spec.dataset"
    assert field(max_regression=0.02) == "baseline"
    with pytest.raises(NotFoundError):
        served.client.submit_gate(
            FAILING | {"baseline_jobs": ["x"], "policy": FAILING["policy"] | {"max_regression": 0}}
        )


def test_a_history_follows_content_and_keeps_the_strongest_attack(stack, light, toy_model):
    client = stack.client
    for folder in (toy_model, light[0]):
        client.add("model", "released", folder)
    spec = {"dataset": "stripes", "xi": "13/255"}
    gate = ended(
        stack, FAILING | {"policy": FAILING["policy"] | {"spec": spec}}
    )  # under the first version's other name
    weak = {"model": "released", "recipe": "classic", "budget": {"gradients": 256}}
    jobs = [client.wait(client.submit(JOB | spec | fields).id, 120) for fields in ({"model": "released"}, weak)]
    history = client.history("released")
    (series,) = (each for each in history.series if each.threat == "at L∞ 13/255")
    old, new = history.versions
    assert (old.gate.id, old.gate.status, new.gate) == (gate.id, "failed", None)
    assert old.measurements[series.id].fooling_rate == gate.decision.checks[0].value
    assert new.measurements[series.id].fooling_rate == jobs[0].result.fooling_rate > jobs[1].result.fooling_rate
    assert series.trend == "unclear" and "released" in [each.name for each in client.histories()]


def test_the_command_comes_back_to_a_gate_and_shows_the_history(cli, served, monkeypatch, tmp_path):
    monkeypatch.setenv("UAPFORGE_URL", served.url)
    monkeypatch.setenv("UAPFORGE_TOKEN", served.settings["token"])
    cli("run --model toy --dataset stripes --xi 12/255 --budget-gradients 512 --out fit")
    assert "a goal" in cli("gate init --from-job fit") and "exists" in cli("gate init --from-job fit", code=2)
    first = cli("gate --policy policy.yaml --model toy --dataset stripes --out first --json", code=1)
    assert cli(f"gate --follow {first['id'][:8]} --out again --json", code=1) == first
    for name in ("gate.md", "gate.html", "gate.xml", "model-seed0/result.json"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "again" / name).read_bytes()
    assert first["id"][:8] in cli("gate list") and "failed" in cli("models history toy") + cli("models history")

    (tmp_path / "policy.yaml").write_text("spec: {xi: 12/255, budget: {gradients: 512}}\nseeds: 1\nmax_regression: 0")
    cli("gate --policy policy.yaml --model toy --dataset stripes --baseline-job fit --out same")
    assert json.loads((tmp_path / "same/gate.json").read_text())["attacks"][-1]["name"] == "baseline-given"
    with pytest.raises(InputError, match="no model named"):
        served.client.history("never")
