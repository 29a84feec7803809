"""Loads the models, datasets and δ that a spec names, keeping recent models in memory."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from uapforge import machine
from uapforge.core.models.classifier import Classifier
from uapforge.core.models.folder import LAYOUT, load_folder
from uapforge.core.runtime.precision import exact_float32
from uapforge.datasets.choices import Choices, path_and_choices
from uapforge.datasets.pack import FORMAT, Dataset, is_pack, pack_path
from uapforge.errors import InputError
from uapforge.files import archives, origins, perturbations
from uapforge.files.cache import Cache
from uapforge.files.perturbations import Delta
from uapforge.schemas.fields import AssetKind
from uapforge.schemas.results import Origin

Locate = Callable[[AssetKind, str], Path | None]
"""Where a name's file or folder is; None for a model on a hub."""

_MODEL_MEMORY_BYTES = min(2**30, machine.memory_bytes() // 8)
_recent_models: OrderedDict[tuple[str, str], Classifier] = OrderedDict()


@dataclass(frozen=True)
class StoredDelta:
    """A δ that a job scores or starts from."""

    delta: Delta
    origin: Origin | None


@dataclass
class Inputs:
    """By the names that the spec uses."""

    models: dict[str, Classifier] = field(default_factory=dict)
    datasets: dict[str, Dataset] = field(default_factory=dict)
    perturbations: dict[str, StoredDelta] = field(default_factory=dict)

    def load_missing(self, references: Iterable[tuple[str, AssetKind, str]], locate: Locate, cache: Cache) -> "Inputs":
        """`references` are those of `JobSpec`."""
        for _, kind, name in references:
            if kind == "model" and name not in self.models:
                self.models[name] = load_model(name, locate(kind, name), cache)
            elif kind == "dataset" and name not in self.datasets:
                reference, choices = path_and_choices(name)
                if path := locate(kind, reference):
                    self.datasets[name] = load_dataset(path, cache, choices)
            elif kind == "perturbation" and name not in self.perturbations and (path := locate(kind, name)):
                self.add_perturbation(name, delta := perturbations.read(path), origins.read(path, delta))
        return self

    def add_perturbation(self, name: str, delta: Delta, origin: Origin | None) -> None:
        self.perturbations[name] = StoredDelta(delta, origin)


def load_dataset(path: Path, cache: Cache, choices: Choices | None = None) -> Dataset:
    made = choices or Choices()
    if not is_pack(path):
        key = (FORMAT, archives.stamp_of(path), made)
        return cache.files(
            key, lambda new: pack_path(path, new / "pack", made), lambda folder: Dataset(folder / "pack")
        )
    if made.made():
        raise InputError("a registered dataset was read when it was added; add it again with these choices")
    return Dataset(path)


@exact_float32()
def load_model(name: str, path: Path | None, cache: Cache) -> Classifier:
    key = (name, archives.stamp_of(path) if path else "")
    if key not in _recent_models:
        _recent_models[key] = _from_path(name, path, key[1], cache) if path else _from_hub(name, cache)
    _recent_models.move_to_end(key)
    while len(_recent_models) > 1 and sum(map(_bytes_of, _recent_models.values())) > _MODEL_MEMORY_BYTES:
        _recent_models.popitem(last=False)
    return _recent_models[key]


def _from_hub(name: str, cache: Cache) -> Classifier:
    from uapforge.core.models.hub import load_hub  # here, as its libraries take seconds to import

    return load_hub(name, cache)


def _from_path(name: str, path: Path, stamp: str, cache: Cache) -> Classifier:
    if path.is_dir():
        return load_folder(name, path)
    if not archives.is_archive(path):
        raise InputError(LAYOUT)
    return cache.files(("model", stamp), partial(archives.unpack, path), partial(load_folder, name))


def _bytes_of(model: Classifier) -> int:
    modules = [model.reference, *model.derived.values()]
    return 2**24 + sum(tensor.nbytes for module in modules for tensor in module.state_dict().values())
