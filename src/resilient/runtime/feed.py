"""What the iterators of `resilient.data` have in common."""

from typing import Any, Self

import tensorflow as tf

from resilient.runtime import keras_fit


class Input(tf.distribute.DistributedDataset):
    """An iterator of batches that are distributed already, and that `model.fit` takes as such."""

    def __init__(self) -> None:
        keras_fit.accept_input(Input)

    def __iter__(self) -> Self:
        return self

    def _batches_per_epoch(self) -> int | None:
        """For an iterator that doesn't end its epochs by itself."""
        return None

    def _peek(self) -> Any:
        state = self.get_state()
        batch = next(self)
        self.set_state(state)
        return batch
