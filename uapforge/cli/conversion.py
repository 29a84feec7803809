"""The options of `models add` and `models convert`, and the model folder that they make of a file."""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from uapforge.cli import display
from uapforge.errors import InputError, parsed, sample_of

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


def stated(parameters: dict[str, Any]) -> dict[str, Any]:
    """Those of a command's parameters that describe the model, and were given."""
    others = ("name", "path", "folder", "url", "as_json")
    return {option: value for option, value in parameters.items() if option not in others and value is not None}


def convert(file: Path, folder: Path, options: dict[str, Any]) -> None:
    """Nothing is written unless the whole folder is."""
    from uapforge.core.models import conversion
    from uapforge.schemas.model_config import Conversion

    classes = {"classes": _class_names(Path(options["classes"]))} if "classes" in options else {}
    with tempfile.TemporaryDirectory() as draft:
        if left_out := conversion.convert(file, Path(draft), parsed(Conversion, options | classes)):
            display.note(f"left out, as no part of the network: {sample_of(left_out, 10)}")
        folder.mkdir(parents=True, exist_ok=True)
        for made in Path(draft).iterdir():
            if made.is_dir():
                shutil.copytree(made, folder / made.name, dirs_exist_ok=True)
            else:
                shutil.copy(made, folder)


def _class_names(file: Path) -> str:
    try:
        names = file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8; save it as that") from None
    if not names.strip():
        raise InputError(f"{file} names no classes")
    return names
