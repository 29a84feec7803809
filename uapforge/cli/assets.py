"""`models …`, `datasets …` and `perturbations …`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, Typer

from uapforge.cli import conversion, display, options
from uapforge.errors import InputError

if TYPE_CHECKING:
    from uapforge.schemas.bodies import Asset
    from uapforge.schemas.fields import AssetKind

_Name = Annotated[str, Argument(help="The name that jobs will use.")]
_Path = Annotated[Path, Argument(help="A file or folder.", exists=True)]


def _commands(kind: "AssetKind") -> Typer:
    app = Typer(help=f"Add, list and delete a server's {kind}s.", no_args_is_help=True)

    @app.command("list", help=f"List the project's {kind}s.")
    def list_all(url: options.Url = None, as_json: options.Json = False) -> None:
        _print(options.connect(url).assets(kind), as_json)

    @app.command(help=f"Show one {kind}, and what of it is not used.")
    def show(name: _Name, url: options.Url = None, as_json: options.Json = False) -> None:
        display.note_what_is_left(asset := options.connect(url).asset(kind, name))
        _print(asset, as_json)

    @app.command(help=f"List all that a {kind}'s name has meant.")
    def versions(name: _Name, url: options.Url = None, as_json: options.Json = False) -> None:
        _print(options.connect(url).versions(kind, name), as_json)

    @app.command(help="Make a name mean an earlier version again.")
    def restore(name: _Name, version: int, url: options.Url = None, as_json: options.Json = False) -> None:
        _print(options.connect(url).restore(kind, name, version), as_json)

    @app.command(help=f"Delete a {kind} that no unfinished job needs, with all its versions.")
    def delete(
        name: _Name,
        version: Annotated[int | None, Option(help="Delete only this earlier version.")] = None,
        url: options.Url = None,
        as_json: options.Json = False,
    ) -> None:
        options.connect(url).delete(kind, name, version)
        what = f"the {kind} {name}" if version is None else f"version {version} of the {kind} {name}"
        display.print_json({"deleted": name}) if as_json else print(f"Deleted {what}")

    return app


models, datasets, perturbations = _commands("model"), _commands("dataset"), _commands("perturbation")


@datasets.command("add")
def add_dataset(
    name: _Name,
    path: _Path,
    split: options.Split = None,
    images_from: options.ImagesFrom = None,
    labels_from: options.LabelsFrom = None,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Upload a folder, zip or tar of images, an .npz, Parquet, or CIFAR-10's binary batches."""
    _upload("dataset", name, path, url, as_json, split=split, images_from=images_from, labels_from=labels_from)


@perturbations.command("add")
def add_perturbation(name: _Name, path: _Path, url: options.Url = None, as_json: options.Json = False) -> None:
    """Upload a δ as .npy or safetensors."""
    _upload("perturbation", name, path, url, as_json)


@models.command("add")
def add_model(
    context: Context,
    name: _Name,
    path: _Path,
    arch: conversion.Arch = None,
    task: options.Task = None,
    mean: conversion.Mean = None,
    std: conversion.Std = None,
    pixel_range: conversion.PixelRange = None,
    channel_order: conversion.ChannelOrder = None,
    input_size: conversion.Size = None,
    crop_pct: conversion.Crop = None,
    interpolation: conversion.Filter = None,
    classes: conversion.Classes = None,
    output: conversion.Output = None,
    weights: conversion.Weights = None,
    transform_input: conversion.TransformInput = None,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Upload a model folder, or a checkpoint or ONNX file after converting it here."""
    described = conversion.stated(context.params)
    if path.is_dir() or not (described or path.suffix.lower() in conversion.SUFFIXES):
        if described:
            raise InputError("a model folder has its settings in config.json; change them there")
        return _upload("model", name, path, url, as_json)
    with tempfile.TemporaryDirectory() as folder:
        conversion.convert(path, Path(folder), described)
        return _upload("model", name, Path(folder), url, as_json)


@models.command()
def convert(
    context: Context,
    path: _Path,
    folder: Annotated[Path, Argument(help="The model folder to write.", file_okay=False)],
    arch: conversion.Arch = None,
    task: options.Task = None,
    mean: conversion.Mean = None,
    std: conversion.Std = None,
    pixel_range: conversion.PixelRange = None,
    channel_order: conversion.ChannelOrder = None,
    input_size: conversion.Size = None,
    crop_pct: conversion.Crop = None,
    interpolation: conversion.Filter = None,
    classes: conversion.Classes = None,
    output: conversion.Output = None,
    weights: conversion.Weights = None,
    transform_input: conversion.TransformInput = None,
) -> None:
    """Make a model folder of a checkpoint or ONNX file, with no server."""
    if folder.exists() and folder.samefile(path.parent):
        raise InputError("the model folder must be another than the file's own")
    conversion.convert(path, folder, conversion.stated(context.params))


@models.command()
def download(
    name: _Name,
    folder: Annotated[Path, Argument(help="The model folder to write.", file_okay=False)],
    url: options.Url = None,
) -> None:
    """Download a model that a hardening job made."""
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty; give a new folder")
    options.connect(url).download_model(name, folder)


def _upload(kind: "AssetKind", name: str, path: Path, url: str | None, as_json: bool, **choices: str | None) -> None:
    from uapforge.cli.remote_runner import Remote

    _print(Remote(options.connect(url)).upload(kind, name, path, **choices), as_json)


def _written(key: str, value: object) -> str:
    from uapforge.schemas.fields import shown_xi

    if isinstance(value, list):
        return (" and " if key == "fitted_on" else "×").join(map(str, value))
    return shown_xi(value) if isinstance(value, float) else str(value)


def _print(found: "Asset | list[Asset]", as_json: bool) -> None:
    def row(asset: "Asset") -> tuple[object, ...]:
        told_apart = ("skipped", "unused", "files", "unconfirmed")
        shown = {key: value for key, value in asset.summary.items() if value and key not in told_apart}
        contents = ", ".join(f"{key} {_written(key, value)}" for key, value in shown.items())
        files = [f"{sha256[:12]} ({name})" for name, sha256 in asset.summary.get("files", {}).items()]
        hashes, size = ", ".join(files) or asset.sha256[:12], f"{asset.size / 1e6:,.1f} MB"
        return asset.name, asset.version, display.date(asset.created_at), hashes, size, contents

    if as_json:
        return display.print_json(found)
    rows = map(row, found if isinstance(found, list) else [found])
    return display.print_table([("NAME", "VERSION", "DATE", "SHA-256", "SIZE", "CONTENTS"), *rows])
