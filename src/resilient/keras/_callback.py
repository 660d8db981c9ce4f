"""The callback that users list. It only hands each fit to a `Fit`."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras

from resilient.engine.options import Options
from resilient.errors import ConfigError
from resilient.keras._fit import Fit
from resilient.keras.distribute import inputs, internals, workers
from resilient.runtime.feed import Input
from resilient.store.run import resolve


class PreemptionCheckpoint(keras.callbacks.Callback):
    """Makes `fit` survive interruptions. List it anywhere among the callbacks, on every worker.

    It saves the model, its optimizer and metrics, the other callbacks' state and the place in the
    input. On a notice `fit` raises `resilient.Preempted`, so the code after it doesn't run.

    Args:
        directory: The run directory, as for `resilient.Loop`. Each fit of a script needs its own.
        state: More to save, as for `resilient.Loop`.
        **options: Those of `resilient.Loop`. A step is a batch.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        state: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        workers.enable()  # for a strategy that the user made
        inputs.protected = True
        # In tf_keras too, if that was imported after the input was made.
        internals.accept_input(Input)
        self._options = Options(**options)
        if "optimizer" in (names := self._options.may_change):
            self._options = replace(self._options, may_change=[*names, "model/optimizer"])
        self._directory = resolve(directory, train=True)
        if not isinstance(state, Mapping | None):
            raise ConfigError('state must be a dict with names as keys, such as {"rng": rng}.')
        self._state = dict(state or {})
        self._fit: Fit | None = None

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        # The last call that we get before any other callback's `on_train_begin`.
        callbacks = internals.calling_callback_list(sys._getframe(1), self)
        if callbacks is not None:
            if sum(isinstance(each, PreemptionCheckpoint) for each in callbacks.callbacks) > 1:
                raise ConfigError("A fit takes one PreemptionCheckpoint, but was given several.")
            self._fit = Fit(model, callbacks, self._directory, self._state, self._options)

    def on_train_begin(self, logs: Any = None) -> None:
        if not (self._fit and self._fit.running):
            raise ConfigError("PreemptionCheckpoint works only in model.fit(callbacks=[...]).")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._fit:  # Keras gives all callbacks one copy of the logs, to which they may add.
            self._fit.epoch_logs = logs

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Its presence keeps Keras from running the others' hooks on threads, past a boundary."""

    # What tf_keras asks of a callback that doesn't derive from its own class.
    def _implements_train_batch_hooks(self) -> bool:
        return False

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks
    _supports_tf_logs = True
