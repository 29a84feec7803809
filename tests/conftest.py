import json
import os
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
from hypothesis import settings

import uapforge
from testbed import toy
from testbed.stack import Stack, missing_for_teams, stocked
from uapforge.cli import main
from uapforge.core.attacks import recipes

SHARED = Path(__file__).parents[2] / "shared"
SLOW_FILES = {
    f"test_{name}"
    for name in ("commands", "dashboard", "faults", "gate", "gates", "manual", "real_data", "stored_data")
}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# Test processes share the cores, and OpenMP threads that wait for one another are very slow.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of a few hundred processes compiles the package again


def pytest_collection_modifyitems(items):
    """Each file runs in one process, so a slow one that began last would keep the others waiting."""
    items.sort(key=lambda item: item.path.stem not in SLOW_FILES)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and "GPU" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    """No test may touch the settings or data of whoever runs it."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("UAPFORGE_")]:
            patch.delenv(name)
        patch.setenv("UAPFORGE_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("UAPFORGE_DEVICE", "cpu")
        yield


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real data in ../shared is not here")
    return SHARED


@pytest.fixture(scope="session")
def hub():
    """Gives a hub model's name back once it is on disk."""

    def fetched(name):
        try:
            huggingface_hub.hf_hub_download(name, "model.safetensors")
        except Exception as error:
            pytest.skip(f"{name} cannot be downloaded: {error}")
        return name

    return fetched


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    return toy.write_model(tmp_path_factory.mktemp("models") / "toy")


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    return toy.write_npz(tmp_path_factory.mktemp("data") / "stripes.npz")


@pytest.fixture(scope="session")
def cnn():
    return toy.trained(toy.small_cnn)


@pytest.fixture(scope="session", params=["embedded", "teams"])
def kind(request):
    if request.param == "teams" and (missing := missing_for_teams()):
        pytest.skip(f"{missing} is not installed")
    return request.param


@pytest.fixture(scope="session")
def served(tmp_path_factory, toy_model, toy_data):
    """`uapforge serve`, with the model `toy` and the dataset `stripes`."""
    with Stack(tmp_path_factory.mktemp("served"), "embedded") as stack:
        yield stocked(stack.start("serve"), toy_model, toy_data)


@pytest.fixture(scope="session")
def stack(kind, request, tmp_path_factory, toy_model, toy_data):
    """Each deployment in turn, stocked as `served` is."""
    if kind == "embedded":
        yield request.getfixturevalue("served")
        return
    with Stack(tmp_path_factory.mktemp("teams"), kind) as stack:
        yield stocked(stack.start("worker").start("api"), toy_model, toy_data)


@pytest.fixture(scope="session")
def attack(cnn):
    """`uapforge.attack` on the toy task, with any part replaced."""
    usual_images, usual_labels = toy.stripes(600)

    def run(model=cnn, images=usual_images, labels=usual_labels, gradients=768, **fields):
        return uapforge.attack(
            model,
            images,
            labels,
            **{"mean": 0.5, "std": 0.25, "task": "single_label", "budget": {"gradients": gradients}} | fields,
        )

    return run


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command line in this process, which has torch imported already."""
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        monkeypatch.setattr(sys, "argv", ["uapforge", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        printed = capsys.readouterr()
        assert ending.value.code == code, printed
        return json.loads(printed.out) if "--json" in line else printed.out + printed.err

    return run


@pytest.fixture
def short_default(monkeypatch):
    """For gates on the toy task, which needs no more. A gate runs the default attack up to nine times."""
    monkeypatch.setattr(recipes, "default_gradients", lambda shape, slow: 4096)


@pytest.fixture(scope="module")
def brief_default():
    """For hardening, which runs the default attack twice."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recipes, "default_gradients", lambda shape, slow: 32 if shape[1] > 100 else 512)
        yield


@pytest.fixture(scope="session")
def many_classes():
    """A model, large images and no labels: a job that takes the cosine loss."""
    images, _ = toy.stripes(120, shape=(128, 128))
    torch.manual_seed(0)
    network = toy.small_cnn(60)
    return toy.rugged(network, network[-1], images), images, None
