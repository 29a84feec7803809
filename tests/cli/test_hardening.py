import json
from pathlib import Path

import pytest

from testbed import toy
from uapforge.core.models import cifar


@pytest.fixture
def harden(cli, cnn, toy_data, brief_default, monkeypatch):
    monkeypatch.setitem(cifar.ARCHITECTURES, "toy", toy.small_cnn)
    toy.write_model(Path("own"), network=cnn, architecture="toy")
    return lambda more, code: cli(f"harden --dataset {toy_data} --budget-gradients 64 {more}", code)


def test_a_copy_with_a_fault_exits_with_1_and_is_named_as_rejected(harden):
    printed = harden("--model own --out out", 1)
    assert "Not hardened (no_gain)" in printed and "The rejected copy is" in printed
    assert "Not hardened" in Path("out/report.html").read_text()
    assert {"before", "after"} <= json.loads(Path("out/result.json").read_bytes()).keys()
    assert harden("--model own --out out --seed 1 --json", 1)["spec"]["seed"] == 1
    assert "is the model to harden" in harden("--model out/model --out out", 2)
    assert Path("out/model/model.safetensors").exists()


def test_a_model_that_no_job_left_is_never_replaced(harden):
    Path("out").mkdir()
    Path("own").rename("out/model")
    assert "not from an earlier hardening job" in harden("--model other --out out", 2)
    assert Path("out/model/model.safetensors").exists()


def test_other_commands_refuse_a_hardening_spec(cli, task):
    Path("policy.yaml").write_text("max_fooling_rate: 0.3\nspec: {dataset: d, harden: {}}")
    for command in (
        f"run {task} --set harden={{}}",
        f"sweep {task} --set harden={{}}",
        "gate --model m --policy policy.yaml",
    ):
        assert "remove harden" in cli(f"{command} --out out", 2)
