"""`restore()`: a checkpoint's values in live objects, outside any loop. It only reads."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from resilient.engine.resizing import totals
from resilient.errors import CheckpointError
from resilient.log import log
from resilient.runtime import late, strategy
from resilient.runtime.matching import is_under
from resilient.runtime.state import LiveState
from resilient.runtime.walk import walk
from resilient.store import read, run
from resilient.store.arrays import Snapshot
from resilient.store.choosing import Step
from resilient.store.keeping import Label
from resilient.store.run import Checkpoint

# What Keras adds to a model in `compile` and its first step. A reader's may not have it yet.
_OF_TRAINING = re.compile(r"/(optimizer|compile_metrics|compile_loss|loss_tracker)/")


def restore(
    directory: str | os.PathLike[str], state: Mapping[str, Any], *, step: Step = None
) -> int:
    """Puts a checkpoint into `state`, and gives its step. It needs no cluster and no `init()`.

    Args:
        directory: A run directory: a folder, or an `s3://` or `gs://` URL.
        state: Any part of the run's state under the same names, such as `{"model": model}`.
        step: The checkpoint's step, or "best". By default, the newest that is whole.
    """
    live = LiveState(state)
    try:
        snapshot = read.chosen(run.resolve(directory), step, lambda each: read_part(each, state))
        # A model may be compiled otherwise than it was in the run, or the run's not at all.
        optimizers = [name for name in live.find().optimizers if name not in state]
        remedy = "Build the objects as the run did, or leave out those that differ."
        live.restore(snapshot, {}, may_change=optimizers, remedy=remedy)
        for _ in live.catch_up():
            pass
    except BaseException:
        live.close(trained=False)
        raise
    # It stays open, so that a `tf.Module` gets the variables that its first call makes.
    if Label.read(snapshot.notes).finite is False:
        log.warning("THE WEIGHTS ARE NOT FINITE at step %d. Restore an earlier one.", snapshot.step)
    return snapshot.step


def _refuse(problem: str) -> None:
    raise CheckpointError(problem)


def read_part(
    checkpoint: Checkpoint, entries: Mapping[str, Any], complain: Callable[[str], None] = _refuse
) -> Snapshot:
    """What the checkpoint has for `entries`, as for a single worker. Their models get built.

    `complain` is told of entries for which it has nothing.
    """
    manifest = checkpoint.manifest()
    with strategy.current().scope():
        late.build_models(entries, manifest.notes.get("models", {}))
    found = walk(entries)
    optimizers = tuple(f"{name}/" for name in found.optimizers)  # A restore builds these.

    def wanted(name: str) -> bool:
        if name in entries or name in found.variables or name.startswith(optimizers):
            return True
        return any(is_under(name, key) for key in entries) and not _OF_TRAINING.search(name)

    chosen = [entry for entry in manifest.entries_of(0) if wanted(entry.name)]
    if unknown := [key for key in entries if not any(is_under(e.name, key) for e in chosen)]:
        names = sorted({entry.name.partition("/")[0] for entry in manifest.arrays})
        complain(
            f"{checkpoint.objects} has nothing under the names {unknown}. Use those of the run's "
            f"state: {names}."
        )
    arrays = read.fetch(checkpoint, chosen)
    return Snapshot(manifest.step, arrays | totals(checkpoint, manifest, arrays), manifest.notes)
