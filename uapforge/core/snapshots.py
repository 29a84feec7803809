"""What a checkpoint holds: each part of a job names the attributes that change as it runs."""

import io
from typing import Any, ClassVar

import torch


class Stateful:
    STATE: ClassVar[tuple[str, ...]] = ()

    def snapshot(self) -> dict[str, Any]:
        return {name: _saved(getattr(self, name)) for name in self.STATE}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Into an object built as the saved one was, on any device."""
        for name, saved in snapshot.items():
            current = getattr(self, name)
            if isinstance(current, Stateful):
                current.restore(saved)
            elif isinstance(current, torch.nn.Module):
                current.load_state_dict(saved)
            elif isinstance(current, list) and current and isinstance(current[0], torch.Tensor):
                setattr(self, name, [tensor.to(current[0].device) for tensor in saved])
            elif isinstance(current, torch.Generator):
                if saved.shape == current.get_state().shape:  # a GPU's stream cannot go on in a CPU's
                    current.set_state(saved)
            else:
                setattr(self, name, saved.to(current.device) if isinstance(current, torch.Tensor) else saved)


def _saved(value: Any) -> Any:
    if isinstance(value, Stateful):
        return value.snapshot()
    if isinstance(value, torch.nn.Module):
        return value.state_dict()
    return value.get_state() if isinstance(value, torch.Generator) else value


def dumps(snapshot: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(snapshot, buffer)
    return buffer.getvalue()


def loads(checkpoint: bytes) -> dict[str, Any]:
    snapshot: dict[str, Any] = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
    return snapshot
