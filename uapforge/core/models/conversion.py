"""Makes a model folder of a checkpoint or an ONNX file: on the user's machine, or in a server's check of an upload."""

from pathlib import Path

from uapforge.errors import InputError
from uapforge.schemas.model_config import Conversion

_FOR_CHECKPOINTS = ("arch", "weights", "transform_input")


def convert(file: Path, folder: Path, options: Conversion) -> list[str]:
    """Gives the names of the tensors that were left out. Each form's libraries are imported only for it."""
    if file.suffix.lower() == ".onnx":
        from uapforge.files import onnx_files

        if idle := [option for option in _FOR_CHECKPOINTS if getattr(options, option) is not None]:
            raise InputError(f"an ONNX file holds its own network and weights; leave --{idle[0].replace('_', '-')} out")
        onnx_files.convert(file, folder, options.description())
        return []
    if not options.arch:
        raise InputError("a checkpoint does not record its architecture; give --arch")
    from uapforge.core.models import checkpoint

    return checkpoint.convert(file, folder, options.arch, options.description())
