"""Test image classifiers against universal adversarial perturbations."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uapforge.client import Client
    from uapforge.local.own_training import PerturbationPool
    from uapforge.local.python_api import attack, evaluate, harden
    from uapforge.schemas.spec import JobSpec

__all__ = ["Client", "JobSpec", "PerturbationPool", "attack", "evaluate", "harden"]
_HOMES = {"Client": "client", "JobSpec": "schemas.spec", "PerturbationPool": "local.own_training"}
_HOMES |= dict.fromkeys(("attack", "evaluate", "harden"), "local.python_api")


def __getattr__(name: str) -> Any:
    """Imports on first use: `attack` needs torch, which a client need not have."""
    if name not in _HOMES:
        raise AttributeError(f"module 'uapforge' has no attribute {name!r}")
    return getattr(importlib.import_module(f"uapforge.{_HOMES[name]}"), name)
