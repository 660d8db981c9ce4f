"""Signs that a resumed fit isn't where it was, from things that we can see but not restore."""

from typing import Any

from resilient import inexact
from resilient.cluster import Cluster
from resilient.keras.distribute.internals import FitCall
from resilient.runtime.feed import fingerprint


class Checks:
    _mirrored = True

    def __init__(self, fit: FitCall, strategy: Any) -> None:
        self._fit = fit
        self._strategy = strategy
        self._reader = [Cluster.from_env().rank, strategy.num_replicas_in_sync]
        self._first: list[Any] = [None, None, None]  # epoch, reader, fingerprint
        self._trainable: list[bool] = []

    def first_batch(self, epoch: int, batch: Any, *, replay: bool) -> None:
        parts = list(self._strategy.experimental_local_results(batch))
        if not replay:
            self._first = [epoch, self._reader, fingerprint(parts)]
        elif self._first[:2] == [epoch, self._reader] and self._first[2] != fingerprint(parts):
            inexact.report(
                inexact.Reason.OTHER_INPUT,
                f"THIS RESUME IS NOT EXACT: epoch {epoch + 1} begins with another batch than "
                "before, so records may be repeated or missed in it. Keep the batch size, seed "
                "every shuffle and generator, and let no callback read the training dataset; or "
                "use resilient.data.",
            )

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
