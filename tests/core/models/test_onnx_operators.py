"""The table of operators, on ONNX's own test cases and on graphs as older exporters wrote them."""

import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from uapforge.core.models.folder import load_folder
from uapforge.core.models.onnx.graph import TorchGraph
from uapforge.core.models.onnx.operators import OPERATORS
from uapforge.core.models.probes import agree, probe_images
from uapforge.core.runtime import fast_network
from uapforge.files import onnx_files
from uapforge.schemas.model_config import Description

NOT_IN_A_CLASSIFIER = ("training", "argmax", "empty", "zero_dim", "allowzero", "_expanded")
"""Training modes, the positions of maxima, tensors without elements, and operators written out as others."""
KNOWN_GAPS = ("test_attention", "dilations", "quantizelinear_blocked")
"""These may raise, so that the model cannot be attacked, but may not give other numbers."""


def is_plain(values):
    return all(
        isinstance(v, np.ndarray | np.generic) and v.dtype in (np.float32, np.int64, np.int32, np.int8, np.uint8, bool)
        for v in values
    )


def test_every_operator_gives_the_results_of_onnxs_own_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    wrong, passed = [], Counter()
    for case in cases:
        graph, (inputs, expected) = case.model.graph, case.data_sets[0]
        operators = {node.op_type for node in graph.node}
        if operators - OPERATORS.keys() or not is_plain([*inputs, *expected]):
            continue
        if any(word in case.name for word in NOT_IN_A_CLASSIFIER):
            continue
        names = [output.name for output in graph.output][: None if "Split" in operators else 1]
        try:
            results = TorchGraph(case.model, names)(*map(torch.tensor, inputs))
        except Exception as error:
            wrong += [] if any(word in case.name for word in KNOWN_GAPS) else [f"{case.name}: {error}"]
            continue
        pairs = zip(results, expected, strict=False)
        if all(ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-3, 1e-5, True) for ours, theirs in pairs):
            passed.update(operators)
        else:
            wrong.append(case.name)
    assert not wrong, "\n".join(wrong)
    assert OPERATORS.keys() - passed.keys() <= {"Cast", "CastLike"}  # whose cases are all between kinds of float


node = helper.make_node
GRAPHS = {
    "slices and padding as attributes": (
        9,
        [
            node("Slice", ["c"], ["s"], starts=[0], ends=[4], axes=[1]),
            node("Pad", ["s"], ["m"], pads=[0, 2, 0, 0, 0, 2, 0, 0]),
        ],
    ),
    "clipping as attributes": (7, [node("Clip", ["c"], ["m"], min=0.0, max=1.0)]),
    "a softmax over all later axes": (11, [node("Softmax", ["c"], ["m"], axis=1)]),
    "a split without sizes": (
        13,
        [node("Split", ["c"], ["a", "b"], axis=1), node("Concat", ["b", "a"], ["m"], axis=1)],
    ),
    "a flip": (17, [node("Slice", ["c", "minus", "far", "one", "minus"], ["m"])]),
    "uneven pooling": (17, [node("AveragePool", ["c"], ["m"], kernel_shape=[2, 2], pads=[0, 0, 1, 1])]),
    "float16": (17, [node("Relu", ["c"], ["m"])]),
    "float16 inside": (
        17,
        [
            node("Cast", ["c"], ["h"], to=TensorProto.FLOAT16),
            node("Relu", ["h"], ["r"]),
            node("Cast", ["r"], ["m"], to=TensorProto.FLOAT),
        ],
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_of_any_age_has_gradients(tmp_path, name):
    (opset, middle), dtype = GRAPHS[name], np.dtype(np.float16 if name == "float16" else np.float32)
    kernel = np.random.default_rng(0).normal(size=(8, 3, 3, 3)).astype(dtype)
    constants = {"kernel": kernel, "minus": np.array([-1]), "far": np.array([-(2**63)]), "one": np.array([1])}
    nodes = [
        node("Conv", ["x", "kernel"], ["c"]),
        *middle,
        node("GlobalAveragePool", ["m"], ["p"]),
        node("Flatten", ["p"], ["y"]),
    ]
    kind = helper.np_dtype_to_tensor_dtype(dtype)
    x, y = (helper.make_tensor_value_info(*info) for info in (("x", kind, ["n", 3, 8, 8]), ("y", kind, ["n", 8])))
    graph = helper.make_graph(nodes, name, [x], [y], [numpy_helper.from_array(v, k) for k, v in constants.items()])
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), tmp_path / "a.onnx"
    )
    onnx_files.convert(tmp_path / "a.onnx", tmp_path, Description({"mean": 0.5, "std": 0.25}))
    classifier = load_folder(name, tmp_path)
    probes = probe_images(classifier.shape).requires_grad_()
    logits = fast_network.accelerate(classifier, probes.detach(), None)(probes)
    assert (
        agree(logits, classifier.reference(probes.detach()), 0.05)
        and torch.autograd.grad(logits[0, 3], probes)[0].any()
    )
