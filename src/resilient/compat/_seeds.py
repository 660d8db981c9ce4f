"""Keras 3's seed state, which a `tf.train.Checkpoint` doesn't find by itself."""

from typing import Any

import tensorflow as tf

from resilient.log import listing, log
from resilient.runtime.walk import Kind, walk

_ATTRIBUTE = "resilient_seeds"


def attach(checkpoint: Any) -> None:
    """Adds a branch to the checkpoint. Readers that don't know it pass over it."""
    if not hasattr(checkpoint, _ATTRIBUTE) and (seeds := _unattached(checkpoint)):
        setattr(checkpoint, _ATTRIBUTE, seeds)


def warn_if_not_in(path: str, checkpoint: Any) -> None:
    if hasattr(checkpoint, _ATTRIBUTE) and not any(
        name.startswith(f"{_ATTRIBUTE}/") for name, _ in tf.train.list_variables(path)
    ):
        log.warning(
            "%s has no Keras seed state, so layers such as Dropout start their draws again, and "
            "the weights will differ from an undisturbed run's.",
            path,
        )


def warn_if_made_late(checkpoint: Any) -> None:
    if seeds := _unattached(checkpoint):
        log.warning(
            "This Keras seed state is not saved, so a resume will not be exact. Build the model "
            "before making the handler.%s",
            listing(list(seeds)),
        )


def _unattached(checkpoint: Any) -> dict[str, tf.Variable]:
    attached = {id(seed) for seed in getattr(checkpoint, _ATTRIBUTE, {}).values()}
    return {
        name.removeprefix("/").replace("/", "-"): variable.value
        for name, variable in walk({"": checkpoint}, strict=False).variables.items()
        if variable.owner is Kind.KERAS_OTHER
        and name.endswith("/state")
        and id(variable.value) not in attached
    }
