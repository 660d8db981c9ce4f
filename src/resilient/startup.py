"""`init()`: the strategy, with Keras made fit to train under it."""

import tensorflow as tf

from resilient.keras.distribute import workers
from resilient.runtime import strategy


def init(*, join_timeout: float | None = None) -> tf.distribute.MultiWorkerMirroredStrategy:
    """Finds the cluster, starts watching for SIGTERM, and returns the strategy.

    Call it before TensorFlow runs any op. Later calls return the same strategy.

    Args:
        join_timeout: The seconds to wait for all workers to start. By default
            RESILIENT_JOIN_TIMEOUT, or else 600.
    """
    made = strategy.make(join_timeout)
    workers.enable()
    return made
