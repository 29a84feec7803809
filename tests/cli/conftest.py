import json
import sys

import pytest

from uapforge.cli import main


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
def remote(served, monkeypatch):
    monkeypatch.setenv("UAPFORGE_URL", served.url)
    monkeypatch.setenv("UAPFORGE_TOKEN", served.settings["token"])
    return served


@pytest.fixture
def task(toy_model, toy_data):
    return f"--model {toy_model} --dataset {toy_data} --budget-gradients 256"
