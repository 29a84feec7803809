"""Where a δ came from, kept with it: beside an .npy, inside a safetensors or PNG file, or with its job."""

import base64
import hashlib
import json
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel

from uapforge.files import perturbations
from uapforge.files.perturbations import ORIGIN_KEY, Delta
from uapforge.schemas.options import Processing
from uapforge.schemas.patch import Patch
from uapforge.schemas.results import Origin, Result

FILE = "origin.json"
Digests = NDArray[np.bytes_]
"""Of images' pixels, as a packed dataset has them."""


def _short(digests: Digests) -> NDArray[np.uint64]:
    """64 bits tell millions of images apart."""
    return np.frombuffer(bytes.fromhex(digests.astype("S16").tobytes().decode()), "<u8")


def _images(origin: Origin | None) -> NDArray[np.uint64]:
    data = base64.b64decode(origin.images if origin else "")
    return np.frombuffer(data, "<u8", len(data) // 8)


def with_images(earlier: Origin | None, digests: Digests) -> str:
    """The `images` of a δ that starts as `earlier` and is then fitted on these."""
    return base64.b64encode(np.union1d(_images(earlier), _short(digests)).astype("<u8").tobytes()).decode()


def was_fitted_on(origin: Origin | None, digests: Digests) -> NDArray[np.bool_]:
    """For each image, as far as is known."""
    return np.isin(_short(digests), _images(origin)) if origin else np.zeros(len(digests), np.bool_)


def sha256_of(delta: Delta) -> str:
    return hashlib.sha256(perturbations.encode(delta)).hexdigest()


def of_result(result: Result) -> Origin | None:
    """For a job from before origins were kept. Its result names only the images that it held out."""
    spec, hashes = result.provenance.spec, result.provenance.hashes
    if result.stop_reason == "evaluated":
        return None
    return Origin(
        models={name: hashes[f"model {name}"] for name in (spec["model"], *spec["extra_models"])},
        processing=spec["processing"],
        finished=True,
        patch=spec.get("patch"),
        all_images=spec["data_free"] and not spec["start_from"],
        held_out=None if spec["start_from"] else hashes["scored"],
        delta=hashes["delta"],
    )


def read(path: Path, delta: Delta) -> Origin | None:
    """Of `delta`, which is in `path`. What lies beside it counts only if it is about that very δ."""
    kind, candidates = perturbations.format_of(path), list[Origin | None]()
    names = (FILE, path.name.partition("perturbation")[0][:200] + FILE)  # downloads start with their job's name
    if kind != "safetensors" and (files := [file for file in map(path.with_name, names) if file.is_file()]):
        candidates += [_if_ours(Origin, file.read_bytes()) for file in files]
    elif kind == "npy" and (beside := path.with_name("result.json")).is_file():
        candidates.append(of_result(result) if (result := _if_ours(Result, beside.read_bytes())) else None)
    if kind != "npy":
        candidates.append(_if_ours(Origin, perturbations.notes_in(path).get(ORIGIN_KEY, "")))
    return next((found for found in candidates if found and found.delta == sha256_of(delta)), None)


def _if_ours[Model: BaseModel](kind: type[Model], text: str | bytes) -> Model | None:
    """A user's own file may have the same name. The origin is then unknown, and results say so."""
    try:
        return kind.model_validate(json.loads(text))
    except (ValueError, RecursionError):
        return None


def bound_to(origin: Origin, delta: Delta) -> Origin:
    return origin.model_copy(update={"delta": sha256_of(delta)})


def as_safetensors(delta: Delta, origin: Origin | None) -> bytes:
    """One file that holds both."""
    notes = {ORIGIN_KEY: bound_to(origin, delta).model_dump_json()} if origin else None
    return safetensors.numpy.save({"delta": np.ascontiguousarray(delta)}, notes)


def patch_png(delta: Delta, patch: Patch, origin: Origin | None) -> bytes:
    """It is made to be passed around, so it says how it is placed, and names no model or image."""
    known = Origin(models={}, processing=Processing(), finished=origin.finished if origin else True, patch=patch)
    return perturbations.as_png(delta, patch, {ORIGIN_KEY: bound_to(known, delta).model_dump_json()})
