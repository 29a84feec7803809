"""Checks an upload in a process of its own, so that no file can take the API down or make it import torch.

`python -m uapforge.service.upload_check KIND FOLDER` reads FOLDER/upload and FOLDER/choices.json, and writes
FOLDER/stored and FOLDER/verdict.json.
"""

import json
import sys
from pathlib import Path
from typing import Any

from uapforge import machine
from uapforge.datasets.choices import Choices
from uapforge.datasets.pack import Dataset, pack_path
from uapforge.errors import ChoiceError, DiskError, InputError, LimitError, parsed, printable
from uapforge.files import archives, origins, perturbations
from uapforge.files.cache import Cache
from uapforge.schemas.model_config import Conversion
from uapforge.settings import Settings

_CONVERSION = "conversion.json"
"""Beside a checkpoint or an ONNX file, with the options that it is to be converted by."""


def _summary(kind: str, upload: Path, stored: Path) -> dict[str, Any]:
    if kind == "dataset":
        pack_path(upload, stored, Choices.model_validate_json(upload.with_name("choices.json").read_bytes()))
        return Dataset(stored).summary()
    if kind == "perturbation":
        upload.rename(stored)
        delta = perturbations.read(stored)
        origin = origins.read(stored, delta)
        known = origin and {"fitted_on": list(origin.models), "finished": origin.finished, "patch": bool(origin.patch)}
        return {"shape": delta.shape, "linf": float(abs(delta).max())} | (known or {})
    return _model_summary(upload, stored)


def _model_summary(upload: Path, stored: Path) -> dict[str, Any]:
    from uapforge.core.inputs import load_model
    from uapforge.core.models.folder import LAYOUT

    if not archives.is_archive(upload):
        raise InputError(LAYOUT)
    archives.unpack(upload, folder := upload.with_name("unpacked"))
    if (folder / _CONVERSION).is_file():
        source, folder = folder, upload.with_name("converted")
        left_out = _convert(source, folder)
        archives.zip_folder(folder, stored)
    else:
        left_out = []
        upload.rename(stored)
    model = load_model("the model", folder, Cache(upload.with_name("cache"), sys.maxsize))
    model.check_output_is_clear()
    unused = [{"name": printable(name), "reason": "no part of the network"} for name in left_out[:20]]
    return model.summary() | ({"unused": unused, "unused_count": len(left_out)} if left_out else {})


def _convert(source: Path, target: Path) -> list[str]:
    from uapforge.core.models import conversion, own_code
    from uapforge.core.models.folder import read_json

    options = parsed(Conversion, read_json(source / _CONVERSION))
    if own_code.is_named_by(options.arch or ""):
        raise InputError("a server runs none of your code; convert this model with `uapforge models add`", "arch")
    files = [file for file in source.iterdir() if file.is_file() and file.name != _CONVERSION]
    file, *others = [file for file in files if file.suffix.lower() == ".onnx"] or files or [source]
    if others or file == source:
        raise InputError("send one checkpoint, or one ONNX file with its external data")
    target.mkdir()
    return conversion.convert(file, target, options)


def main(kind: str, folder: Path) -> None:
    machine.limit_memory(Settings().job_memory_bytes)
    try:
        verdict: dict[str, Any] = {"summary": _summary(kind, folder / "upload", folder / "stored")}
    except ChoiceError as error:
        verdict = {"question": [printable(error.doubt), error.option, [*map(printable, error.choices[:1000])]]}
    except InputError as error:
        verdict = {"refusal": printable(str(error)), "past_limit": isinstance(error, LimitError)}
    except (OSError, DiskError):
        raise  # the server's trouble, such as a full disk
    except Exception as error:  # a library's reaction to a malformed file
        verdict = {
            "refusal": printable(f"the {kind} cannot be loaded: {type(error).__name__}: {error}"),
            "past_limit": False,
        }
    (folder / "verdict.json").write_text(json.dumps(verdict).replace(f"{folder}/", ""))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
