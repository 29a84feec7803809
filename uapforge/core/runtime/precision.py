"""The precision that a job computes in, whatever its caller has set."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

_CUDNN: Any = torch.backends.cudnn
_Change = tuple[Callable[[], Any], Callable[[Any], None], Any]
"""How to read a setting, how to write it, and the value to give it."""


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    """For all that is reported or compared. By default, cuDNN's float32 convolutions round their inputs to ten bits."""
    with (
        _own_modes(tf32=False),
        _changed([_attribute(_CUDNN, "deterministic", True), _attribute(_CUDNN, "benchmark", False)]),
    ):
        yield


def fast_float32() -> contextlib.AbstractContextManager[None]:
    """For the steps, which do not mind that rounding."""
    return _own_modes(tf32=True)


@contextlib.contextmanager
def _own_modes(tf32: bool) -> Iterator[None]:
    """Whatever the caller has set: no autocast, no inference mode, and products in whole float32."""
    backends: Any = torch.backends
    products = (backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)
    changes: list[_Change] = [
        (torch.get_default_dtype, torch.set_default_dtype, torch.float32),
        # torch's older switches first, as setting one sets the newer ones too.
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
        _attribute(_CUDNN, "allow_tf32", tf32),
        *(_attribute(each, "fp32_precision", "ieee") for each in products),
        *(_attribute(each, "fp32_precision", "tf32" if tf32 else "ieee") for each in (_CUDNN.conv, _CUDNN.rnn)),
    ]
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        _changed(changes),
    ):
        yield


def _attribute(owner: object, name: str, value: object) -> _Change:
    return partial(getattr, owner, name), partial(setattr, owner, name), value


@contextlib.contextmanager
def _changed(changes: list[_Change]) -> Iterator[None]:
    known = []
    for read, write, value in changes:
        with contextlib.suppress(RuntimeError):  # an older switch cannot be read once a newer one contradicts it
            known.append((write, read(), value))
    try:
        for write, _, value in known:
            write(value)
        yield
    finally:
        for write, before, _ in known:
            write(before)
