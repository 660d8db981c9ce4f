"""Preemption-aware `model.fit`, for Keras 3 and tf_keras."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from resilient.keras._callback import PreemptionCheckpoint

__all__ = ["PreemptionCheckpoint"]


def __getattr__(name: str) -> Any:
    """Keras is imported on first use, since `init()` and `data` also work without it."""
    if name not in __all__:
        raise AttributeError(f"module 'resilient.keras' has no attribute {name!r}")
    return getattr(importlib.import_module("resilient.keras._callback"), name)
