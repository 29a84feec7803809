"""The options of `models add` and `models convert`, and the model folder that they make of a file."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from uapforge.cli import display
from uapforge.errors import InputError, sample_of

Arch = Annotated[
    str | None, Option(help="For a checkpoint: resnet18, torchvision/vgg16, cifar_resnet20, my_file.py:Net and so on.")
]
Mean = Annotated[str | None, Option(help="As in training: one value, or one a channel with commas.")]
Std = Annotated[str | None, Option(help="As --mean.")]
PixelRange = Annotated[int | None, Option(help="The value of white before --mean and --std: 1 (default) or 255.")]
ChannelOrder = Annotated[str | None, Option(help="rgb (default) or bgr; --mean and --std are in this order too.")]
Size = Annotated[
    str | None, Option(help="The model's input: 224, 128x256 for height and width, or 1x28x28 with channels.")
]
Crop = Annotated[float | None, Option(help="Resize to input size / this, and crop the centre. Without it, stretch.")]
Filter = Annotated[str | None, Option(help="bilinear (default), bicubic, nearest or lanczos.")]
Classes = Annotated[Path | None, Option(help="A text file with one class name a line, in output order.", exists=True)]
Output = Annotated[str | None, Option(help="The name or position of the class scores, among several outputs.")]
Weights = Annotated[str | None, Option(help="Which of a checkpoint's sets of weights, such as state_dict_ema.")]
TransformInput = Annotated[
    bool | None, Option(help="For torchvision's Inception and GoogLeNet: on, if training began from its weights.")
]

SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".onnx")
_FOR_CHECKPOINTS = ("arch", "weights", "transform_input")


def stated(parameters: dict[str, Any]) -> dict[str, Any]:
    """Those of a command's parameters that describe the model, and were given."""
    others = ("name", "path", "folder", "url", "as_json")
    return {option: value for option, value in parameters.items() if option not in others and value is not None}


def convert(file: Path, folder: Path, options: dict[str, Any]) -> None:
    """Nothing is written unless the whole folder is."""
    from uapforge.schemas.model_config import Description

    sides = _numbers(options, "input_size")
    preprocessing = {key: options.get(key) for key in ("crop_pct", "interpolation", "pixel_range")} | {
        "mean": _numbers(options, "mean"),
        "std": _numbers(options, "std"),
        "input_size": sides * 2 if sides and len(sides) == 1 else sides,
        "channel_order": options.get("channel_order", "").lower() or None,
    }
    given = Description(
        {key: value for key, value in preprocessing.items() if value is not None},
        _class_names(Path(options["classes"])) if "classes" in options else (),
        task=options.get("task"),
        output=options.get("output"),
        weights=options.get("weights"),
        model_args={"transform_input": options["transform_input"]} if "transform_input" in options else {},
    )
    with tempfile.TemporaryDirectory() as draft:
        if file.suffix.lower() == ".onnx":
            from uapforge.files import onnx_files

            if idle := [option.replace("_", "-") for option in _FOR_CHECKPOINTS if option in options]:
                raise InputError(f"an ONNX file holds its own network and weights; leave --{idle[0]} out")
            onnx_files.convert(file, Path(draft), given)
        elif "arch" in options:
            from uapforge.core.models import checkpoint

            if left_out := checkpoint.convert(file, Path(draft), options["arch"], given):
                display.note(f"left out, as no part of the network: {sample_of(left_out, 10)}")
        else:
            raise InputError("a checkpoint does not record its architecture; give --arch")
        folder.mkdir(parents=True, exist_ok=True)
        for made in Path(draft).iterdir():
            if made.is_dir():
                shutil.copytree(made, folder / made.name, dirs_exist_ok=True)
            else:
                shutil.copy(made, folder)


def _class_names(file: Path) -> list[str]:
    try:
        names = [line.strip() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8; save it as that") from None
    if not names:
        raise InputError(f"{file} names no classes")
    return names


def _numbers(options: dict[str, Any], option: str) -> list[Any] | None:
    from uapforge.schemas.fields import fraction

    text = options.get(option)
    try:
        return [fraction(part) for part in re.split(r"[\s,x×]+", text.strip("[]() "))] if text else None
    except ValueError:
        raise InputError(f"--{option.replace('_', '-')} takes numbers between commas, not {text!r}") from None
