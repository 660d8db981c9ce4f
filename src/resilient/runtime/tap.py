"""Notes a dataset's first batches before a strategy splits them, for the workers to compare."""

from typing import Any

import tensorflow as tf

_NOTED_BATCHES = 32  # more than an older iterator can read ahead while a new one starts


class Tap:
    def __init__(self, dataset: tf.data.Dataset) -> None:
        with tf.device("CPU:0"):
            self._noted = noted = tf.lookup.experimental.MutableHashTable(
                tf.int64, tf.int32, 0, experimental_is_anonymous=True
            )

        def note(batch: Any) -> bool:
            columns = tf.nest.flatten(batch, expand_composites=True)
            plain = [c for c in columns if tf.is_tensor(c) and c.dtype != tf.variant]
            content = tf.strings.join(["", *map(tf.io.serialize_tensor, plain)])
            noted.insert(tf.strings.to_hash_bucket_fast(content, 1 << 62), 1)
            return True

        @tf.autograph.experimental.do_not_convert
        def passing(*batch: Any) -> Any:
            tf.cond(noted.size() < _NOTED_BATCHES, lambda: note(batch), lambda: False)
            return batch if type(dataset.element_spec) is tuple else batch[0]

        self.dataset = dataset.map(passing)  # to be read in place of the given one

    def checksums(self) -> list[int]:
        return list(self._noted.export()[0].numpy().tolist())

    def clear(self) -> None:
        self._noted.remove(self._noted.export()[0])
