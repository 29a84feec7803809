import pytest


@pytest.fixture
def remote(served, monkeypatch):
    monkeypatch.setenv("UAPFORGE_URL", served.url)
    monkeypatch.setenv("UAPFORGE_TOKEN", served.settings["token"])
    return served


@pytest.fixture
def task(toy_model, toy_data):
    return f"--model {toy_model} --dataset {toy_data} --budget-gradients 256"
