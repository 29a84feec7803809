"""An ONNX model: ONNX Runtime scores it, and a PyTorch copy, checked against that, gives gradients."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from uapforge.core.models.classifier import Classifier, Logits, frozen
from uapforge.core.models.folder import assemble_as, hashes_of, shipped
from uapforge.core.models.onnx.graph import TorchGraph, UnsupportedOperatorError
from uapforge.core.models.probes import agree, probe_images
from uapforge.errors import InputError
from uapforge.files.onnx_files import OnnxInput, data_files, float_outputs, read_onnx
from uapforge.schemas.model_config import ModelConfig


class _Session:
    """ONNX Runtime behind the calling convention of a torch network."""

    def __init__(self, serialised: bytes, layout: OnnxInput, outputs: list[str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores
        options.add_session_config_entry("session.x64quantprecision", "1")  # or int8 sums overflow without VNNI
        options.log_severity_level = 3
        self.session = onnxruntime.InferenceSession(serialised, options, providers=["CPUExecutionProvider"])
        self.layout, self.outputs = layout, outputs

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        array = (images.permute(0, 2, 3, 1) if self.layout.channels_last else images).cpu().numpy()
        size = self.layout.batch or len(array)
        padded = np.resize(array, (len(array) + -len(array) % size, *array.shape[1:])).astype(
            self.layout.dtype, copy=False
        )
        try:
            chunks = np.split(padded, len(padded) // size)
            results = [self.session.run(self.outputs, {self.layout.name: chunk}) for chunk in chunks]
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise RuntimeError(str(error)) from error
        joined = (
            np.concatenate([_with_batch_axis(part, size) for part in parts]) for parts in zip(*results, strict=True)
        )
        tensors = (torch.from_numpy(output[: len(array)]).float().to(images.device) for output in joined)
        return dict(zip(self.outputs, tensors, strict=True))


def _with_batch_axis(output: NDArray[Any], images: int) -> NDArray[Any]:
    """A graph for one image may squeeze it away."""
    return output[None] if images == 1 and output.shape[:1] != (1,) else np.atleast_1d(output)


class _AnyBatch(nn.Module):
    """A graph on NCHW batches of any size, even if it was exported for one size."""

    def __init__(self, graph: TorchGraph, layout: OnnxInput, mapped: bool) -> None:
        super().__init__()
        self.graph, self.layout, self.mapped = graph, layout, mapped

    def forward(self, images: Tensor) -> Tensor:
        if self.layout.channels_last:
            images = images.permute(0, 2, 3, 1)
        if not (self.mapped and (size := self.layout.batch)):
            return self.graph.forward(images)[0]
        count = len(images)
        padded = images[torch.arange(count + -count % size, device=images.device) % count]
        outputs: Tensor = torch.vmap(self.graph)(padded.unflatten(0, (-1, size)))[0]
        return outputs.reshape(len(padded), -1)[:count]


def load(name: str, folder: Path, config: ModelConfig) -> Classifier:
    model, layout = read_onnx(file := folder / "model.onnx")
    try:
        serialised = model.SerializeToString()
        session = _Session(serialised, layout, float_outputs(model))
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot load {name}: {error}") from error
    notes = {entry.key: entry.value for entry in model.metadata_props}
    files = shipped(notes, hashes_of([file, *(folder / location for location in data_files(file))]))
    classifier = assemble_as(config, name, session, hashlib.sha256(serialised).hexdigest(), files)
    session.outputs = [classifier.reference.output]
    copy = _torch_copy(model, session, classifier.shape)
    head = classifier.reference.head
    classifier.differentiable = copy if isinstance(copy, str) else Logits(frozen(copy), config.pretrained_cfg, head)
    return classifier


@torch.no_grad()
def _torch_copy(model: onnx.ModelProto, session: _Session, shape: tuple[int, int, int]) -> nn.Module | str:
    """The copy, or why there is none. A plain run is tried first, as it is faster than a mapped one."""
    probes, (output,) = probe_images(shape, 3) * 4 - 2, session.outputs
    expected = session(probes)[output].reshape(3, -1)
    halves = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
    tolerance = 2e-2 if halves or session.layout.dtype == np.float16 else 1e-3  # the copy is in float32
    if any(node.op_type == "QuantizeLinear" for node in model.graph.node):
        tolerance = 0.1  # a value that rounds the other way moves all that follows it
    for mapped in (False, True):
        try:
            graph = TorchGraph(model, [output], None if mapped else session.layout.batch)
            if agree((copy := _AnyBatch(graph, session.layout, mapped))(probes).reshape(3, -1), expected, tolerance):
                return copy
            reason = "its PyTorch copy does not give ONNX Runtime's logits"
        except UnsupportedOperatorError as error:
            return str(error)
        except Exception as error:  # whatever is wrong with the copy, ONNX Runtime can still score
            reason = f"its PyTorch copy does not run: {error}"
    return reason
