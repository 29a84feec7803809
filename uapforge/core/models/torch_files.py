"""Reads the tensors out of what `torch.save` wrote, without an unpickler: nothing in the file is imported or called.

Its pickle is read as a list of instructions. Those that build containers are followed, and a call is only noted.
"""

import io
import pickletools
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

_TYPES = {
    **{"Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16},
    **{"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8},
    **{"Byte": torch.uint8, "Bool": torch.bool, "Untyped": torch.uint8, "ComplexFloat": torch.complex64},
}
_NEWER_TYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_CONSTANTS: dict[str, Callable[[], Any]] = {
    **{"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_SET": list, "EMPTY_TUPLE": tuple},
    **{"NONE": lambda: None, "NEWTRUE": lambda: True, "NEWFALSE": bool},
}
_VALUES = (
    pickletools.pyint,
    pickletools.pyfloat,
    pickletools.pyunicode,
    pickletools.pybytes,
    pickletools.pybytes_or_str,
)
_MAPPINGS = ("OrderedDict", "defaultdict", "Counter")
_STORAGE = "a storage"


@dataclass(eq=False)
class _Object:
    """One that an unpickler would make by calling `name`."""

    name: str
    arguments: Any
    state: list[Any] = field(default_factory=list)


def _contents(stream: IO[bytes], storages: dict[str, tuple[torch.dtype, int]]) -> Any:
    """Of the next pickle. Fills in the type and length of each storage that it refers to."""
    stack: list[Any] = []
    marks, memo = list[int](), dict[int, Any]()

    def take(count: int | None = None) -> list[Any]:
        """So many, or all since the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        taken, stack[start:] = stack[start:], []
        return taken

    for opcode, argument, _ in pickletools.genops(stream):
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument or 0])
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(str(argument or take(2)[1]).rpartition(" ")[2])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "FROZENSET":
                stack.append(tuple(take(int(name[-1]) if name[-1].isdigit() else None)))
            case "REDUCE" | "NEWOBJ":
                stack.append(_called(*take(2)))
            case "BUILD" | "APPEND" | "APPENDS" | "ADDITEMS" | "SETITEM" | "SETITEMS":
                items = take(None if name.endswith("S") else 2 if name == "SETITEM" else 1)
                _add(stack[-1], name, items)
            case "BINPERSID":
                _, kind, key, _, length, *_ = stack.pop()
                storages[key] = _TYPES[kind.removesuffix("Storage")], length
                stack.append(_Object(_STORAGE, key))
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name]())
            case _ if opcode.stack_after and opcode.stack_after[0] in _VALUES and not opcode.stack_before:
                stack.append(argument)
            case _:
                raise ValueError(f"it has the instruction {name}")
    return stack.pop()


def _called(name: str, arguments: Any) -> Any:
    if name == "_rebuild_from_type_v2":  # a tensor with attributes
        return _Object(arguments[0], arguments[2])
    if name not in _MAPPINGS:
        return _Object(name, arguments)
    mapping: dict[Any, Any] = {}
    for pairs in arguments:
        for pair in pairs.items() if isinstance(pairs, dict) else pairs if isinstance(pairs, list) else ():
            _add(mapping, "SETITEM", list(pair))
    return mapping


def _add(target: Any, instruction: str, items: list[Any]) -> None:
    if isinstance(target, _Object):
        target.state += items
    elif instruction.startswith("SETITEM"):
        # A tuple's hash can take for ever.
        keys = (key if isinstance(key, str | int) else id(key) for key in items[::2])
        target.update(zip(keys, items[1::2], strict=True))
    elif instruction != "BUILD":  # which gives a state dict only the versions of its layers
        target += items


def _tensors(value: Any, path: str, storage: Callable[[str], Tensor], seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    name = value.name if isinstance(value, _Object) else None
    if name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        stored, offset, size, stride = value.arguments[:4]
        flat = storage(stored.arguments)
        flat = flat.view(_NEWER_TYPES[value.arguments[6]]) if name.endswith("3") else flat
        yield path.removesuffix("."), flat.as_strided(size, stride, offset)
    elif name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
        yield from _tensors(value.arguments[0], path, storage, seen)
    elif name == _STORAGE:
        raise ValueError(f"{path.removesuffix('.')} is no plain tensor")
    elif isinstance(value, _Object | dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        if not isinstance(value, _Object):
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _tensors(inner, f"{path}{key}.", storage, seen)
        elif any(True for inner in (value.arguments, value.state) for _ in _tensors(inner, path, storage, seen)):
            raise ValueError(f"it has tensors inside a {value.name}")


def _flat(data: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)


def read_tensors(file: Path) -> dict[str, Tensor]:
    """Every tensor, under the keys that lead to it, joined by dots. Raises on any other kind of file."""
    storages: dict[str, tuple[torch.dtype, int]] = {}
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            top = archive.namelist()[0].partition("/")[0]
            contents = _contents(io.BytesIO(archive.read(f"{top}/data.pkl")), storages)
            storage = cache(lambda key: _flat(archive.read(f"{top}/data/{key}"), storages[key][0]))
            return dict(_tensors(contents, "", storage, set()))
    # As before torch 1.6: three headers, the contents, then each storage after its length.
    with file.open("rb") as stream:
        *_, contents, keys = (_contents(stream, storages) for _ in range(5))
        sizes = {key: 8 + storages[key][0].itemsize * storages[key][1] for key in keys}
        stored = {key: _flat(stream.read(size)[8:], storages[key][0]) for key, size in sizes.items()}
    return dict(_tensors(contents, "", stored.__getitem__, set()))
