"""Reads an ONNX file and its input's layout. Needs the `onnx` extra, but no torch."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from uapforge.errors import InputError
from uapforge.schemas.model_config import Description, evident_output, which_output

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)


@dataclass(frozen=True)
class OnnxInput:
    name: str
    batch: int | None
    channels_last: bool
    shape: tuple[int, int, int]
    """C×H×W, with 0 for a free side."""
    dtype: np.dtype[np.generic]


def read_onnx(path: Path) -> tuple[onnx.ModelProto, OnnxInput]:
    """With its external data, which `onnx` refuses to read from outside the file's folder."""
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # protobuf's, onnx's checker's or the system's
        raise InputError(f"{path.name} is not a readable ONNX model with its data beside it: {error}") from error
    if any(sparse.values.external_data for sparse in model.graph.sparse_initializer):
        raise InputError(f"{path.name} keeps sparse tensors in other files; export it without them")
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    tensor = inputs[0].type.tensor_type if len(inputs) == 1 else None
    if tensor is None or len(tensor.shape.dim) != 4 or tensor.elem_type not in _FLOATS:
        raise InputError(f"{path.name} must have one floating-point input, N×C×H×W or N×H×W×C")
    batch, first, middle, last = (max(0, dim.dim_value) for dim in tensor.shape.dim)
    channels_last = last in (1, 3) and first not in (1, 3)
    shape = (last, first, middle) if channels_last else (first or 3, middle, last)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return model, OnnxInput(inputs[0].name, batch or None, channels_last, shape, dtype)


def float_outputs(model: onnx.ModelProto) -> list[str]:
    return [output.name for output in model.graph.output if output.type.tensor_type.elem_type in _FLOATS]


def data_files(file: Path) -> list[str]:
    """The external data of a file that `read_onnx` has accepted, as paths from its folder."""
    graph = onnx.load(file, format="protobuf", load_external_data=False).graph
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    external = [t for t in tensors if t.data_location == t.EXTERNAL]  # `onnx` has checked no other's location
    return sorted({entry.value for t in external for entry in t.external_data if entry.key == "location"})


def convert(file: Path, folder: Path, given: Description) -> None:
    """Make a model folder of an ONNX file, with the external data that lies beside it."""
    model, layout = read_onnx(file)
    if not all(given.preprocessing.get("input_size", layout.shape)):
        raise InputError(f"{file.name} takes images of any size; give --input-size")
    if not evident_output(names := float_outputs(model), given.output):
        raise InputError(which_output(file.name, names), "output")
    given.config("an ONNX file", "onnx", {"input_size": layout.shape}, layout.shape[0]).write(folder)
    shutil.copyfile(file, folder / "model.onnx")
    for location in data_files(file):
        (folder / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file.parent / location, folder / location)
