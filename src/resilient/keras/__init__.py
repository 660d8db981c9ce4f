"""Preemption-aware `model.fit`, for Keras 3 and tf_keras."""

from resilient.keras._callback import PreemptionCheckpoint

__all__ = ["PreemptionCheckpoint"]
