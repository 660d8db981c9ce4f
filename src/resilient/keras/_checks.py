"""Signs that a resumed fit isn't where it was, from things that we can see but not restore."""

from typing import Any

import tensorflow as tf

from resilient import inexact
from resilient.cluster import Cluster
from resilient.engine.resizable import Resizable
from resilient.keras.distribute import shares, steps
from resilient.keras.distribute.internals import FitCall
from resilient.runtime import counts, datasets, feed, global_batch, pool, splitting
from resilient.runtime.global_batch import Mark
from resilient.store.manifest import checksum

_INPUT = "the input of fit"


class Checks:
    _mirrored = True

    def __init__(self, fit: FitCall, strategy: Any) -> None:
        self._fit = fit
        self._strategy = strategy
        self._reader = [Cluster.from_env().rank, strategy.num_replicas_in_sync]
        # The epoch, and then either a reader and its part's fingerprint, or None and a `Mark`.
        self._first: list[Any] = [None, None, None]
        self._trainable: list[bool] = []

    def judge_for_pool(self, resizable: Resizable) -> None:
        """Refuses a fit that another number of workers would train differently."""
        fit = self._fit
        if not pool.may_resize():
            return
        if not fit.is_keras_3:
            raise pool.refusal(
                "the fit of tf_keras orders, splits and weights its batches by their number.",
                "Use Keras 3.",
            )
        resizable.judge_input(_INPUT, fit.input)
        _judge_policy(_INPUT, fit.input)
        if fit.validates_in_part:  # Otherwise it sees every row, however they are split.
            splitting.judge("the validation data", fit.validation_input)
            _judge_policy("the validation data", fit.validation_input)

    def first_batch(self, epoch: int, batch: Any, *, replay: bool) -> None:
        parts = list(self._strategy.experimental_local_results(batch))
        mine = feed.fingerprint(parts)
        mark = self._mark(parts, mine)
        if not replay:
            self._first = [epoch, None, str(mark)] if mark else [epoch, self._reader, mine]
            return
        differs = self._first[:2] == [epoch, self._reader] and self._first[2] != mine
        if mark and self._first[:2] == [epoch, None]:
            mark.refuse_other_size(earlier := Mark.read(self._first[2]))
            differs = mark.differs_from(earlier)
        if differs:
            inexact.report(
                inexact.Reason.OTHER_INPUT,
                f"THIS RESUME IS NOT EXACT: epoch {epoch + 1} begins with another batch than "
                "before, so records may be repeated or missed in it. Keep the batch size, seed "
                "every shuffle and generator, and let no callback read the training dataset; or "
                "use resilient.data.",
            )

    def _mark(self, parts: list[Any], mine: str) -> Mark | None:
        """Of the global batch, where Keras 3 trains under a multi-worker strategy."""
        if not (self._fit.is_keras_3 and shares.is_ours(self._strategy)):
            return None
        replicas = self._reader[1]
        workers = replicas // len(parts)

        def share(numbers: list[int]) -> list[Any]:
            return (
                steps.gather(self._strategy, numbers)[:: len(parts)] if workers > 1 else [numbers]
            )

        with feed.unwatched():
            everyone = share([int(mine, 16) >> 1, *global_batch.measure(parts)])
            splitting.compare_workers(_INPUT, self._fit.input, share)
        prints = checksum(repr([int(each[0]) for each in everyone]).encode())
        mark = Mark.of(prints, f"{workers}/{replicas}", [each[1:] for each in everyone])
        counts.judge_batch_size(mark.rows)
        return mark

    def compare_layers(self) -> None:
        if self._trainable != self._fit.trainable():
            inexact.report(
                inexact.Reason.OTHER_MODEL,
                "THIS RESUME IS NOT EXACT: other layers are frozen now than at the checkpoint. A "
                "callback that freezes layers must do so again in its set_state.",
            )

    def get_state(self) -> Any:
        return {"first_batch": self._first, "trainable": self._fit.trainable()}

    def set_state(self, state: Any) -> None:
        self._first, self._trainable = state["first_batch"], state["trainable"]


def _judge_policy(what: str, data: Any) -> None:
    """`fit` splits a dataset by rows, unless the script has chosen another way."""
    is_dataset = isinstance(data, tf.data.Dataset)
    if is_dataset and not datasets.is_split_by_rows(datasets.split_by_rows(data)):
        raise splitting.refusal(what, splitting.NOT_BY_ROWS)


def warn_of_monitors(callbacks: list[Any]) -> None:
    """After a rescue that lost a worker's share of the training metrics."""
    for callback in callbacks:
        monitor = getattr(callback, "monitor", None)
        if isinstance(monitor, str) and not monitor.startswith("val_"):
            inexact.report(
                inexact.Reason.STAND_INS,
                f"THIS RESUME IS NOT EXACT: {type(callback).__name__} acts on {monitor!r}, which "
                "is approximate in this epoch. Validation metrics are always exact.",
            )
