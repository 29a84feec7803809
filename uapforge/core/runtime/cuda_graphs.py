"""Replays a function's GPU work as one CUDA graph. Launched one by one, a step's small kernels leave a GPU idle."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from uapforge.errors import printable

Function = Callable[..., tuple[Tensor, ...]]


class CudaGraph:
    """For a function of tensors alone, which does the same work whenever their shapes are the same.

    The first call runs it as it is, and the second captures it. One that reads a value back from the GPU, as a model
    that branches on its input does, cannot be captured and always runs as it is. So does a call with other shapes.
    """

    def __init__(self, fallbacks: dict[str, str]) -> None:
        """If the capture fails, the reason goes into `fallbacks`."""
        self._fallbacks = fallbacks
        self._inputs: list[Tensor] = []
        self._outputs: tuple[Tensor, ...] = ()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._capturable = True

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def __call__(self, function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Always the same `function`. It is not kept, so that its owner and this memory are freed together."""
        if not self._inputs:
            self._inputs = [tensor.clone() for tensor in inputs]
            return function(*inputs)
        if not self._capturable or [t.shape for t in inputs] != [t.shape for t in self._inputs]:
            return function(*inputs)
        for fixed, tensor in zip(self._inputs, inputs, strict=True):
            fixed.copy_(tensor)
        if self._graph is None:
            try:
                self._graph = self._capture(function)
            except RuntimeError as error:
                self._capturable = False
                self._fallbacks["cuda_graph"] = f"a step could not be captured: {printable(str(error), 200)}"
                return function(*inputs)
        self._graph.replay()
        return tuple(tensor.clone() for tensor in self._outputs)

    def _capture(self, function: Function) -> torch.cuda.CUDAGraph:
        graph, device = torch.cuda.CUDAGraph(), self._inputs[0].device
        # Not `torch.cuda.graph`, which first empties the allocator's cache: refilling that outlasts a short job.
        with torch.cuda.stream(_side_stream(device)), _undisturbed():
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._outputs = function(*self._inputs)
            finally:
                graph.capture_end()
        return graph


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, as cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Keeps from the driver what would spoil a capture: a read from the GPU raises, and no old graph is collected."""
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype, and that a graph is empty
        mode, collecting = torch.cuda.get_sync_debug_mode(), gc.isenabled()
        torch.cuda.set_sync_debug_mode("error")
        gc.disable()
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            if collecting:
                gc.enable()
