"""Watches the code around an epoch's batches for what a restart would not repeat.

Each function gives the function that ends its watch.
"""

import sys
from collections.abc import Callable
from typing import Any

from resilient import inexact
from resilient.epochs.origin import Origin, report
from resilient.log import log
from resilient.runtime import datasets, feed, ops, private

_BEGINS_PASS = "MakeIterator", "MultiDeviceIteratorInit", "ReduceDataset", "DatasetToSingleElement"


def other_passes(origin: Origin, warned: set[str]) -> Callable[[], None]:
    """For passes over datasets that the script keeps, which move their shuffles on."""
    ours = set(map(id, origin.shuffles)) if origin.lasting is not None else set()

    def see(kind: str, *_: Any) -> None:
        if kind not in _BEGINS_PASS or feed.is_unwatched():
            return
        read = private.dataset_being_read(sys._getframe())
        stages = () if read is None else filter(private.reorders, datasets.stages(read))
        kept = {id(stage) for stage in stages if origin.is_old(stage)}
        if kept & ours:
            report(
                "is also read by other code, which moves its shuffle on. Evaluate on a dataset "
                "that doesn't share that shuffle"
            )
        elif kept and (line := ops.users_line(ops.here())) not in warned:
            warned.add(line)
            log.warning(
                "%s reads a dataset that has another order in each pass, and a restart takes it "
                "back to its first. If the result steers the training or keep_best, don't shuffle "
                "that dataset, or the run is not exact.",
                line,
            )

    return private.watch_ops(see)


def reads_of_weights(handles: set[int]) -> Callable[[], None]:
    """For a resumed epoch, in which they are no longer what they were at its start."""

    def see(kind: str, inputs: Any, outputs: Any, graph: Any) -> None:
        is_read = graph is None and not kind.startswith("Assign") and not feed.is_unwatched()
        if is_read and not handles.isdisjoint(map(id, inputs)):
            handles.clear()
            inexact.report(
                inexact.Reason.OTHER_MODEL,
                "THIS RESUME MAY NOT BE EXACT: the code before batches() reads the weights at "
                f"{ops.users_line(ops.here())}, and now gets those from the middle of the epoch. "
                "If training uses what it read, keep that in state. To be rid of this warning, "
                "move the code behind the inner loop.",
            )

    return private.watch_ops(see)
