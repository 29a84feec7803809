"""Where a δ came from, kept with it: beside an .npy, inside a safetensors file, or with its job."""

import base64
import hashlib
import json
from pathlib import Path

import numpy as np
import safetensors
from numpy.typing import NDArray
from pydantic import BaseModel

from uapforge.files import perturbations
from uapforge.files.perturbations import Delta
from uapforge.schemas.results import Origin, Result

FILE = "origin.json"
_KEY = "uapforge.origin"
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
        all_images=spec["data_free"] and not spec["start_from"],
        held_out=None if spec["start_from"] else hashes["scored"],
        delta=hashes["delta"],
    )


def read(path: Path, delta: Delta) -> Origin | None:
    """Of `delta`, which is in `path`. What lies beside it counts only if it is about that very δ."""
    found: Origin | None = None
    if not perturbations.is_npy(path):
        with safetensors.safe_open(path, "np") as file:
            found = _if_ours(Origin, (file.metadata() or {}).get(_KEY, ""))
    elif (beside := path.with_name(FILE)).is_file():
        found = _if_ours(Origin, beside.read_bytes())
    elif (beside := path.with_name("result.json")).is_file() and (result := _if_ours(Result, beside.read_bytes())):
        found = of_result(result)
    return found if found and found.delta == sha256_of(delta) else None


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
    notes = {_KEY: bound_to(origin, delta).model_dump_json()} if origin else None
    return perturbations.encode(delta, "safetensors", notes)
