"""The preemption API of `tf.distribute.experimental`, and its files, on our engine."""

from resilient.compat._config import TerminationConfig
from resilient.compat._handler import PreemptionCheckpointHandler

__all__ = ["PreemptionCheckpointHandler", "TerminationConfig"]
