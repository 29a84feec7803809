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
from uapforge.errors import ChoiceError, DiskError, InputError, LimitError, printable
from uapforge.files import origins, perturbations
from uapforge.files.cache import Cache
from uapforge.settings import Settings


def _summary(kind: str, upload: Path, stored: Path) -> dict[str, Any]:
    if kind == "dataset":
        pack_path(upload, stored, Choices.model_validate_json(upload.with_name("choices.json").read_bytes()))
        return Dataset(stored).summary()
    upload.rename(stored)
    if kind == "perturbation":
        delta = perturbations.read(stored)
        origin = origins.read(stored, delta)
        known = origin and {"fitted_on": list(origin.models), "finished": origin.finished, "patch": bool(origin.patch)}
        return {"shape": delta.shape, "linf": float(abs(delta).max())} | (known or {})
    from uapforge.core.inputs import load_model

    model = load_model("the model", stored, Cache(stored.parent / "unpacked", sys.maxsize))
    model.check_output_is_clear()
    return model.summary()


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
