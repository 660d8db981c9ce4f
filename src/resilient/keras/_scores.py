"""Gives a fit's checkpoints the logs of their epochs as metrics."""

from typing import Any

from resilient.engine.checkpointer import RunCheckpointer
from resilient.engine.labelling import Metrics, numbers_in
from resilient.protocol.messages import Names


class Scores:
    def __init__(self, checkpointer: RunCheckpointer) -> None:
        self._checkpointer, self._labelling = checkpointer, checkpointer.labelling
        self._engine = checkpointer.engine
        self._metrics: Metrics = {}  # of the latest epoch
        self._weights = ""  # the fingerprint of those after the last epoch

    @property
    def may_save(self) -> bool:
        """Whether the end of this epoch may be saved, depending on its logs."""
        return bool(self._engine.options.keep_best) or self._labelling.milestone

    def take(self, logs: dict[str, Any], *, complete: bool) -> bool:
        """Tells whether to `save` the epoch. Logs that lack a validation are not `complete`."""
        self._metrics = numbers_in(logs)
        if complete:
            self._labelling.check_name(self._metrics)
        wanted = self._labelling.improves(self._metrics) or self._labelling.milestone
        if self._engine.options.keep_best:  # The workers' logs may differ, and the leader's count.
            return bool(self._engine.share(Names(["save"] * wanted))[0].names)
        return wanted

    def stopped_at(self, logs: Any) -> None:
        """A callback has stopped the fit at this batch, as `TerminateOnNaN` does."""
        self._labelling.loss_is_nan = numbers_in(logs or {}).get("loss", 0) is None

    def save(self, *, last: bool) -> None:
        self._labelling.give(self._metrics)
        self._engine.boundary(self._checkpointer.step, last=last, timed=False)

    def after_last_epoch(self) -> None:
        self._weights = self._checkpointer.weights_print()

    def label_the_end(self, *, stopped: bool) -> None:
        """A callback may have put other weights in, which the last epoch's logs don't describe."""
        unchanged = self._weights == self._checkpointer.weights_print()
        self._labelling.metrics = metrics = self._metrics if unchanged else {}
        self._labelling.loss_is_nan = stopped and metrics.get("loss", 0) is None
