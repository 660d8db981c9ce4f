"""Preemption-aware TensorFlow training.

Names are imported on first use, so that importing the package, and commands that only read a run
directory, never pay for TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from resilient.errors import Preempted, ResilientError

if TYPE_CHECKING:
    from resilient import compat, data, keras, testing
    from resilient.cluster import Cluster
    from resilient.following import follow
    from resilient.loop import Loop
    from resilient.reading import restore
    from resilient.startup import init
    from resilient.store.read import load

__all__ = [
    "Cluster",
    "Loop",
    "Preempted",
    "ResilientError",
    "compat",
    "data",
    "follow",
    "init",
    "keras",
    "load",
    "restore",
    "testing",
]

_HOMES = {
    "Cluster": "cluster",
    "Loop": "loop",
    "follow": "following",
    "init": "startup",
    "load": "store.read",
    "restore": "reading",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"resilient.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"resilient.{name}")
    raise AttributeError(f"module 'resilient' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
