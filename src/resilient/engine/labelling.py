"""The label that a checkpoint of the present step gets. See `store/keeping.py`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from resilient.engine.options import Options
from resilient.errors import ConfigError
from resilient.log import log
from resilient.store.keeping import Label

Metrics = dict[str, float | None]


def _as_number(value: Any) -> float | None:
    """None unless `value` is a single real number, which may be in a tensor or a variable."""
    try:
        array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
        return None if array.dtype.kind in "OSUc" else float(array.item())
    except (TypeError, ValueError, NotImplementedError):
        return None


def numbers_in(logs: Mapping[str, Any]) -> Metrics:
    """Those of Keras's logs that are single numbers."""
    return checked({str(k): v for k, v in logs.items() if _as_number(v) is not None})


def checked(metrics: Any) -> Metrics:
    if not (isinstance(metrics, Mapping) and all(isinstance(name, str) for name in metrics)):
        raise ConfigError(f'metrics must be a dict such as {{"loss": 0.25}}, not {metrics!r:.80}.')
    result: Metrics = {}
    for name, value in metrics.items():
        if (number := _as_number(value)) is None:
            raise ConfigError(
                f"The metric {name!r} must be one number, not {value!r:.80}. Give a metric's "
                "result(), and reduce a tensor or a per-replica value first."
            )
        result[name] = number if math.isfinite(number) else None
    return result


class Labelling:
    def __init__(self, options: Options) -> None:
        self.metrics: Metrics = {}
        self.milestone = self.loss_is_nan = False
        self._options = options
        self._new: Metrics = {}  # given since the last boundary
        self._name_checked = False
        self._best_loss = math.inf  # of the metrics that this process has been given

    @property
    def label(self) -> Label:
        keep, best = self._options.keep, self._options.keep_best
        finite = False if self.loss_is_nan else None  # The save looks at the weights.
        return Label(self.metrics, self.milestone, finite, keep and int(keep), best)

    def resume(self, label: Label) -> None:
        self.metrics, self.milestone = label.metrics, label.milestone

    def give(self, metrics: Metrics) -> None:
        """They are for the next boundary."""
        self._new = self._new | metrics

    def take_back(self) -> Metrics:
        """What has been given for the next boundary."""
        given, self._new = self._new, {}
        return given

    def check_name(self, metrics: Metrics) -> None:
        best = self._options.keep_best
        if best and metrics and not self._name_checked:
            self._name_checked = True
            if best[0] not in metrics:
                log.warning(
                    "keep_best goes by %r, but the metrics are %s. No checkpoint counts as the "
                    "best until that metric is given.",
                    best[0],
                    sorted(metrics),
                )

    def warn_if_never_given(self) -> None:
        if self._options.keep_best and not self._name_checked:
            log.warning("keep_best has had no metrics. Give them with loop.save(metrics=...).")

    def improves(self, metrics: Metrics) -> bool:
        """Whether a checkpoint with these metrics may be the best so far."""
        before, loss = self._best_loss, Label(metrics).loss(self._options.keep_best)
        self._best_loss = min(before, loss)
        return loss < before

    def reach(self, before: int, step: int) -> bool:
        """Moves on to a boundary, and tells whether it must be saved for its label's sake."""
        new = self.take_back()
        if step > before:
            every = self._options.keep_every_steps
            self.metrics, self.milestone = {}, bool(every and step // every > before // every)
        self.metrics = self.metrics | new
        return bool(new) or (self.milestone and step > before)
