"""The manual's commands, snippets, links and generated tables."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml

from testbed import toy
from uapforge.core.hardening import training
from uapforge.core.models import cifar
from uapforge.files.archives import sha256_of
from uapforge.schemas.model_config import ModelConfig
from uapforge.schemas.spec import JobSpec

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
HARDENING = ROOT / "docs/hardening.md"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def desk(tmp_path_factory, toy_model, cnn):
    """The files that the manual speaks of."""
    folder = tmp_path_factory.mktemp("desk")
    shutil.copytree(ROOT / "examples", folder / "examples")
    toy.write_class_folders(folder / "photos", *toy.stripes(1200))
    torch.save(safetensors.torch.load_file(toy_model / "model.safetensors"), folder / "last.ckpt")
    light = toy.write_onnx(folder / "my-model", cnn, class_names=toy.CLASSES)  # a gate runs six default attacks
    # Another model, as far as hashes go, that is no harder to fool.
    config = shutil.copytree(light, folder / "last-release") / "config.json"
    config.write_text(config.read_text().replace('"std"', '"interpolation": "bicubic", "std"'))
    return folder


def test_the_readme_goes_from_a_checkpoint_to_a_passed_gate(cli, cnn, brief_default, monkeypatch):
    """In this process, where a toy can stand for an architecture, and need less training than a real model."""
    monkeypatch.setitem(cifar.ARCHITECTURES, "toy", toy.small_cnn)
    monkeypatch.setattr(training, "_FOR_SMALL", (9600, *training._FOR_SMALL[1:]))
    images, labels = toy.stripes(1000, contrast=(10, 16))
    toy.write_class_folders(Path("photos"), images, labels)
    torch.save((model := toy.brittle(cnn)).state_dict(), "last.ckpt")
    Path("classes.txt").write_text("\n".join(toy.CLASSES))
    (story,) = (code for language, code in blocks(README) if language == "sh")
    story = re.sub(r"--mean .*", "--mean 0.5 --std 0.25 --input-size 16", story.replace("\\\n", ""))
    gates, mean, std = [], 0.5, 0.25
    for line in story.replace("cifar_resnet20", "toy").replace("8/255", "6/255").splitlines():
        command, _, comment = line.removeprefix("uapforge ").partition("#")
        gates += re.findall("Gate: (.*)", cli(command, int("exits 1" in comment)))
    assert gates == ["failed", "passed"]
    loader = [((toy.unit(images[:32]) - mean) / std, torch.from_numpy(labels[:32]))]
    names = {"model": model, "images": images, "labels": labels, "mean": mean, "std": std, "loader": loader}
    for language, code in blocks(HARDENING):
        if language == "python":
            exec(code, names | {"optimizer": torch.optim.SGD(model.parameters(), 0.01)})
        elif language == "json":
            assert JobSpec.model_validate_json(code).harden


@pytest.mark.parametrize("service", ["GitHub", "GitLab"])
def test_the_ci_examples_gate_a_checkpoint_and_an_onnx_file(service, desk, served, cli, monkeypatch):
    """Their own commands, with a toy's architecture and normalisation, and a policy that fails it at once."""
    (example,) = (
        code
        for _, code in blocks(ROOT / "docs/ci-gates.md")
        if ("GITHUB" if service == "GitHub" else "CI_PIPE") in code
    )
    job = (steps := yaml.safe_load(example)).get("jobs", steps)["robustness"]
    convert, gate = (
        line
        for line in job.get("script") or [step.get("run", "") for step in job["steps"]]
        if line.startswith("uapforge")
    )
    Path("build").mkdir()
    shutil.copy(desk / "last.ckpt", "build/model.ckpt")
    shutil.copy(desk / "my-model/model.onnx", "build/model.onnx")
    Path("classes.txt").write_text("\n".join(toy.CLASSES))
    Path("policy.yaml").write_text("spec: {xi: 16/255}\nmax_fooling_rate: 0.05")
    monkeypatch.setenv("UAPFORGE_URL", served.url)
    monkeypatch.setenv("UAPFORGE_TOKEN", served.settings["token"])
    served.client.add("dataset", "photos", desk / "photos")
    toys = re.sub(r"--mean .*", "--mean 0.5 --std 0.25 --input-size 16", convert).replace("resnet18", "cifar_resnet20")
    cli(toys.removeprefix("uapforge"))
    first, again = (cli(gate.removeprefix("uapforge") + " --json", code=1) for _ in range(2))
    shipped = Path(convert.split()[3])
    assert first == again and first["tested"]["files"] == {shipped.name: sha256_of(shipped)}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in (README, HARDENING) and blocks(page)], ids=lambda page: page.name
)
def test_the_examples_run(page, desk, served, cnn, monkeypatch):
    """`bash` blocks start servers or install things, and are left out."""
    monkeypatch.chdir(desk)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for name in ("home", "token"):
        monkeypatch.setenv(f"UAPFORGE_{name.upper()}", str(served.settings[name]))
    images, labels = toy.stripes(600)
    for language, code in blocks(page):
        if language == "sh":
            script = code.replace("http://127.0.0.1:8000", served.url).replace("timm/resnet18.tv_in1k", "toy")
            run = subprocess.run(["bash", "-euo", "pipefail", "-c", script], capture_output=True, text=True)
            assert run.returncode == 0, run.stdout + run.stderr
        elif language == "python":
            exec(code, {"model": cnn, "images": toy.unit(images), "labels": labels})
        elif language == "json":
            (ModelConfig if "architecture" in code else JobSpec).model_validate(json.loads(code))
        elif language == "yaml":
            assert isinstance(yaml.safe_load(code), dict)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_are_current_and_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    assert runpy.run_path(str(ROOT / "docs/reference.py"))["regenerated"](text) == text, (
        "run `python docs/reference.py`"
    )
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or re.search(
            f"^#+ {anchor.replace('-', ',?.')}$", file.read_text("utf-8").replace("`", ""), re.I | re.M
        ), anchor
