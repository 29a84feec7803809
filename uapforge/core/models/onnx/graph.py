"""Runs an ONNX graph with PyTorch, so that it has gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from onnx import helper, inliner, numpy_helper, version_converter
from torch import Tensor, nn

from uapforge.core.models.onnx.operators import OLDEST_OPSET, OPERATORS
from uapforge.errors import sample_of

_DOMAINS = ("", "ai.onnx")


class UnsupportedOperatorError(Exception):
    pass


@dataclass(frozen=True)
class _Node:
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


def _tensor(proto: onnx.TensorProto) -> Tensor:
    tensor = torch.tensor(numpy_helper.to_array(proto))
    return tensor.float() if tensor.is_floating_point() else tensor


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _tensor(value)
    return value.decode() if isinstance(value, bytes) else value


def _lifted(model: onnx.ModelProto) -> onnx.ModelProto:
    """In an opset whose meanings the table of operators has, with the model's own functions written out."""
    if model.functions:
        model = inliner.inline_local_functions(model)
    opset = max((entry.version for entry in model.opset_import if entry.domain in _DOMAINS), default=OLDEST_OPSET)
    return model if opset >= OLDEST_OPSET else version_converter.convert_version(model, OLDEST_OPSET)


def _needed_for(outputs: Sequence[str], nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(filter(None, node.input))
            kept.append(node)
    return kept[::-1]


class TorchGraph(nn.Module):
    """Float constants are float32 buffers and follow the module's device; shapes and indices stay on the host."""

    def __init__(self, model: onnx.ModelProto, outputs: Sequence[str], fixed_batch: int | None = None) -> None:
        """With `fixed_batch`, a reshape that starts with that size is taken to mean the batch."""
        super().__init__()
        graph = _lifted(model).graph
        protos = _needed_for(outputs, graph.node)
        if unknown := {n.op_type for n in protos if n.op_type not in OPERATORS or n.domain not in _DOMAINS}:
            raise UnsupportedOperatorError(
                f"no gradient is implemented for the ONNX operator {sample_of(sorted(unknown))}"
            )
        constants = {tensor.name: _tensor(tensor) for tensor in graph.initializer}
        self.inputs, self.outputs = [value.name for value in graph.input if value.name not in constants], outputs
        self.nodes: list[_Node] = []
        for proto in protos:
            attributes = {attribute.name: _attribute(attribute) for attribute in proto.attribute}
            context: dict[str, dict[str, Any]] = {
                "Reshape": {"batch": fixed_batch},
                "Split": {"num_outputs": len(proto.output)},
            }
            attributes |= context.get(proto.op_type, {})
            node = _Node(proto.op_type, tuple(proto.input), tuple(proto.output), attributes)
            if all(name in constants for name in node.inputs if name):
                _run(node, constants)
            else:
                self.nodes.append(node)
        self.last_use = {name: position for position, node in enumerate(self.nodes) for name in node.inputs}
        self.last_use |= dict.fromkeys(outputs, len(self.nodes))
        used = {name: tensor for name, tensor in constants.items() if name in self.last_use}
        self.integers = {name: tensor for name, tensor in used.items() if not tensor.is_floating_point()}
        self.floats = [name for name in used if name not in self.integers]
        for number, name in enumerate(self.floats):
            self.register_buffer(f"constant{number}", used[name])

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        buffers = (buffer for _, buffer in self.named_buffers(remove_duplicate=False))
        values = self.integers | dict(zip((*self.floats, *self.inputs), (*buffers, *inputs), strict=True))
        for position, node in enumerate(self.nodes):
            _run(node, values)
            for name in node.inputs:
                if self.last_use[name] == position:
                    values.pop(name, None)
        return tuple(values[name] for name in self.outputs)


def _run(node: _Node, values: dict[str, Tensor]) -> None:
    result = OPERATORS[node.operator](*(values[name] if name else None for name in node.inputs), **node.attributes)
    values.update(zip(node.outputs, [result] if isinstance(result, Tensor) else result, strict=False))
