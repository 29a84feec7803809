"""The folder that a command writes into."""

import contextlib
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from uapforge.errors import InputError

DELTA, PATCH, ORIGIN = "perturbation.npy", "perturbation.png", "origin.json"
FILES = {DELTA, PATCH, ORIGIN, "result.json", "curve.csv", "report.html", "evidence.json"}
"""What a job leaves."""
GATE_FILES = {"gate.json", "gate.xml", "gate.md", "gate.html"}
MODEL = "model"
_MODEL_FILES = ("config.json", "model.safetensors", "preprocessor_config.json")


def clear(out: Path, names: Iterable[str] = FILES) -> None:
    """Before a run, so that a failure cannot leave an older result to be read as its own."""
    out.mkdir(parents=True, exist_ok=True)
    for name in names:
        if name != PATCH or _is_a_jobs_patch(out / name):
            (out / name).unlink(missing_ok=True)


def _is_a_jobs_patch(file: Path) -> bool:
    """Such a PNG holds its origin. Any other is the user's."""
    if not file.is_file():
        return False
    from uapforge.files.perturbations import ORIGIN_KEY  # here, as NumPy would slow the start of every command

    return f"iTXt{ORIGIN_KEY}".encode() in file.read_bytes()


def clear_for_model(out: Path, original: str) -> None:
    """Before a hardening job. Only a model that such a job left here may be replaced."""
    folder, result = out / MODEL, out / "result.json"
    if folder.exists() and any(folder.iterdir()):
        if Path(original).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{folder} is the model to harden, which is never changed; give another --out")
        if not (result.is_file() and re.match(rb'\s*\{\s*"hardened"', result.read_bytes())):
            raise InputError(f"{folder} is not from an earlier hardening job; move it, or give another --out")
        for name in _MODEL_FILES:
            (folder / name).unlink(missing_ok=True)
    clear(out)


def clear_gate_runs(out: Path) -> None:
    """A gate that fails early runs few attacks, and an older gate's must not be read as the others."""
    for folder in filter(Path.is_dir, out.iterdir()):
        if re.fullmatch(r"threat-\d", folder.name):
            clear_gate_runs(folder)
        elif re.fullmatch(r"model-((default-)?seed\d+|(budget|retry-seed\d+)-x\d|brief)", folder.name):
            clear(folder)
        else:
            continue
        with contextlib.suppress(OSError):  # it has files of the user's
            folder.rmdir()


def promote_lone_brief_run(out: Path, seed: int) -> None:
    """A gate always leaves the folder of its first seed. If the brief attack was all that ran, that has its files."""
    brief, first = out / "model-brief", out / f"model-seed{seed}"
    if (brief / "result.json").exists() and not (first / "result.json").exists():
        shutil.copytree(brief, first, dirs_exist_ok=True)


def clear_all_but_delta(out: Path) -> None:
    """For a job that reads the folder's own δ. In an older folder, only result.json says where that came from."""
    from uapforge.files import origins, perturbations  # here, as NumPy would slow the start of every command

    try:
        if (out / DELTA).is_file() and (origin := origins.read(out / DELTA, perturbations.read(out / DELTA))):
            (out / ORIGIN).write_text(origin.model_dump_json(indent=2), "utf-8")
    finally:
        clear(out, FILES - {DELTA, PATCH, ORIGIN})
