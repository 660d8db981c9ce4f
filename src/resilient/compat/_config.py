"""`TerminationConfig`, and the defaults that depend on the machine."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from resilient.engine.options import Options
from resilient.errors import ConfigError
from resilient.notices import cloud

_GOOGLE_CODE, _OTHER_CODE = 143, 42
_GOOGLE_GPU_GRACE = 3600.0


@dataclass(eq=False)
class TerminationConfig:
    """How a `PreemptionCheckpointHandler` hears a notice, saves and exits.

    Args:
        termination_watcher_fn: Returns true once this worker is to be stopped. It is asked on a
            thread of its own. The default sources, such as SIGTERM, are heard too.
        exit_fn: Is called in place of exiting with code 42, or 143 on Google Cloud.
        grace_period: The seconds from a notice until the process is killed.
        save_fn: Saves, in place of the checkpoint manager. Every worker calls it.
    """

    termination_watcher_fn: Callable[[], object] | None = None
    exit_fn: Callable[[], object] | None = None
    grace_period: float | None = None
    save_fn: Callable[..., object] | None = None


def options_for(config: Any) -> Options:
    """`config` may be TensorFlow's own, which has the same attributes."""
    if not hasattr(config, "termination_watcher_fn"):
        raise ConfigError(f"termination_config must be a TerminationConfig, not {config!r}.")
    for name in ("termination_watcher_fn", "exit_fn", "save_fn"):
        value = getattr(config, name)
        if value is not None and not callable(value):
            raise ConfigError(f"{name} must be a function, not {value!r}.")
    google = cloud.detect(os.environ) == "google"
    watcher, grace = config.termination_watcher_fn, config.grace_period
    if grace is None:
        # The hour is that of a maintenance event. A SIGTERM gives far less, so it doesn't get it.
        grace = _GOOGLE_GPU_GRACE if google and tf.config.get_visible_devices("GPU") else 0.0

    def termination_watcher_fn() -> float | None:
        return grace if watcher() else None

    return Options(
        grace_period=config.grace_period or 0.0,
        exit_code=_GOOGLE_CODE if google else _OTHER_CODE,
        stall_timeout=None,  # The script may do anything between two calls.
        rescue=False,
        notices=[] if watcher is None else [termination_watcher_fn],
    )
