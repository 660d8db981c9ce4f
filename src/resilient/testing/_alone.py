"""Compares the workers' first updates with one worker's, for a fault that every run has alike."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from resilient.errors import ConfigError
from resilient.launch.tracing import Early
from resilient.testing._drill import Drill, Pass

# Rounding gives far less, even through Adam or with 16 bits. A factor of 2 gives 50%.
_LIMIT = 0.05
RANDOM = "each replica draws its own random numbers"


class Finding(NamedTuple):
    line: str
    failed: bool = False
    excuse: str = ""  # why the script trains otherwise on another number of workers, if it does


def compare(drill: Drill, calm: Pass) -> Finding:
    start, end = calm.early("start"), calm.early("end")
    if not (start and end):
        return Finding("Not compared with one worker: the first loop trains no variable.")
    try:
        alone = drill.run("one worker", workers=1, hosts=None, cap=end.step)
    except ConfigError as error:
        last = str(error).strip().rpartition("\n")[2]
        return Finding(f"Not compared with one worker, on which the script fails: {last}")
    own_start, own_end = alone.early("start"), alone.early("end")
    if not (own_start and own_end) or _shapes(own_end) != _shapes(end):
        return Finding("Not compared with one worker, on which the script has other variables.")
    errors = {
        "weights": _error(end.weights, start.weights, own_end.weights, own_start.weights),
        "optimizer's state": _error(end.slots, start.slots, own_end.slots, own_start.slots),
    }
    what, off = max(errors.items(), key=lambda item: item[1])
    excuse = next(_excuses(calm, alone, start, own_start, end), "")
    if off <= _LIMIT:
        line = f"The first {end.step} steps update the weights as on one worker."
        return Finding(line, excuse=excuse)
    if excuse:
        return Finding(
            f"The first {end.step} steps are {off:.0%} off one worker's. That can't be judged, "
            f"because {excuse}.",
            excuse=excuse,
        )
    return Finding(
        f"FAILED: {calm.size} workers don't train as one does. From the same rows, the first "
        f"{end.step} steps' changes to the {what} are {off:.0%} off.\n"
        "Likely cause: the loss is scaled for one replica's rows. In a custom loop, gradients are "
        "summed over the replicas, so divide each row's loss by the global batch size, as "
        "tf.nn.compute_average_loss does. In a Keras train_step, take the mean over the rows.",
        failed=True,
    )


def _shapes(early: Early) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in (early.weights | early.slots).items()}


def _error(*values: dict[str, np.ndarray]) -> float:
    """Takes the ends and starts of two runs. A variable that is made late starts at 0."""
    squares = np.zeros(3)
    for name in values[0]:
        a, a0, b, b0 = (np.asarray(each.get(name, 0), "float64") for each in values)
        squares += [np.square(change).sum() for change in (a - a0 - b + b0, a - a0, b - b0)]
    return float(np.sqrt(squares[0] / squares[1:].max())) if squares[0] else 0.0


def _excuses(calm: Pass, alone: Pass, start: Early, own_start: Early, end: Early) -> Iterator[str]:
    """Why a sound script may train otherwise on one worker."""
    seen = [*calm.first_steps.values(), *alone.first_steps.values()]
    rows = [{r for each in run.first_steps.values() for r in each["rows"]} for run in (calm, alone)]
    marks = [calm.trace(rank).get((0, end.step), {}) for rank in range(calm.size)]
    if any(each["random"] for each in seen):
        yield RANDOM
    if own := [name for name in end.others if len({each.get(name) for each in marks}) > 1]:
        yield f"each worker has statistics or random numbers of its own, such as {own[0]}"
    if rows[0] != rows[1]:
        yield "one worker gets other rows, as when the batch size grows with the number of workers"
    if not rows[0] and any(each["draws"] for each in seen):
        yield "the batches are drawn inside a tf.function, where they can't be seen"
    if start.settings != own_start.settings:
        yield "one worker has other settings, such as another learning rate"
    if not start.step and _error(start.weights, {}, own_start.weights, {}):
        yield "one worker begins with other weights"
