"""Test image classifiers against universal adversarial perturbations."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uapforge.client import Client
    from uapforge.local.python_api import attack, evaluate
    from uapforge.schemas.spec import JobSpec

__all__ = ["Client", "JobSpec", "attack", "evaluate"]
_HOMES = {"Client": "client", "JobSpec": "schemas.spec", "attack": "local.python_api", "evaluate": "local.python_api"}


def __getattr__(name: str) -> Any:
    """Imports on first use: `attack` needs torch, which a client need not have."""
    if name not in _HOMES:
        raise AttributeError(f"module 'uapforge' has no attribute {name!r}")
    return getattr(importlib.import_module(f"uapforge.{_HOMES[name]}"), name)
