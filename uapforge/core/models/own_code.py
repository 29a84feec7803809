"""A network that the user's own file defines. Runs on their machine, and leaves ONNX, which needs no code."""

import contextlib
import inspect
import io
import runpy
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from uapforge.core.models import outputs
from uapforge.core.models.classifier import Classifier
from uapforge.core.models.probes import probe_images
from uapforge.errors import InputError


def is_named_by(architecture: str) -> bool:
    return architecture.rpartition(":")[0].endswith(".py")


def build(architecture: str, classes: int | None) -> nn.Module:
    """`FILE.py:NAME`, where NAME is a class or function that needs no argument but perhaps `num_classes`."""
    file, _, name = architecture.rpartition(":")
    if not Path(file).is_file():
        raise InputError(f"there is no file {file}")
    sys.path.insert(0, str(Path(file).resolve().parent))  # for the files beside it
    try:
        make = runpy.run_path(file, run_name=Path(file).stem)[name]
        network = make(num_classes=classes) if "num_classes" in inspect.signature(make).parameters else make()
    except Exception as error:  # the user's code
        raise InputError(
            f"{architecture} gives no model ({type(error).__name__}: {error}); name a class or function in it "
            "that takes no argument but `num_classes`"
        ) from error
    finally:
        del sys.path[0]
    if not isinstance(network, nn.Module):
        raise InputError(f"{architecture} gives a {type(network).__name__}, not an nn.Module")
    return network


class _OneOutput(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.network, self.output = model.reference.network, model.reference.output

    def forward(self, images: Tensor) -> Tensor:
        return outputs.named(self.network(images))[self.output]


def export(model: Classifier, file: Path, notes: dict[str, str]) -> None:
    """The bare network, for batches of any size, with `notes` as its metadata."""
    import onnx

    example, batch = probe_images(model.shape), ({0: torch.export.Dim.AUTO},)
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # pages of the exporter's own warnings
            program = torch.onnx.export(_OneOutput(model).eval(), (example,), dynamic_shapes=batch, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        raise InputError(f"torch cannot export {model.name} to ONNX: {error.__cause__ or error}") from error
    assert program
    exported = program.model_proto
    for node in exported.graph.node:
        node.ClearField("metadata_props")  # lines of the user's source
    onnx.helper.set_model_props(exported, notes)
    onnx.save(exported, file)
