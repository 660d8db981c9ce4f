"""For a drill: a worker's record of its state at every boundary."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_EARLY_STEPS = 3  # calls, with steps_per_execution. Rounding grows with each.


class Early(NamedTuple):
    """Worker 0's state before or after the first steps of the script's first loop."""

    step: int
    weights: dict[str, Any]
    slots: dict[str, Any]  # An optimizer such as Adam shows the size of the gradients only here.
    others: list[str]  # the other variables but sums, and NumPy's generators
    settings: Any


class Tracer:
    def __init__(self, folder: str, rank: int, cap: int | None, early: bool) -> None:
        self._folder = Path(folder)
        self._rank = rank
        self._cap = cap
        self._early = early and rank == 0
        self._steps: set[int] = set()

    def note(self, loop: int, snapshot: Any, strays: Callable[[Any], Any], *, last: bool) -> bool:
        """Tells whether the drill has gone far enough."""
        # The script must be the first to import NumPy.
        from resilient.runtime.read_ahead import without_read_ahead
        from resilient.store.arrays import pack

        arrays = {n: without_read_ahead(a) for n, a in (snapshot.arrays | snapshot.common).items()}
        prints = {name: array.checksum for name, array in arrays.items()}
        with open(self._folder / f"trace-{self._rank}", "a") as file:
            # On a line of its own even after a kill has torn the one before.
            file.write("\n" + json.dumps([loop, snapshot.step, prints]))
        if self._early and loop == 0:
            self._note_early(snapshot)
        capped = self._cap is not None and snapshot.step >= self._cap
        if last or capped:
            values = {name: array.value() for name, array in arrays.items()}
            others = {f"{name} (not in state)": value for name, value in strays(snapshot).items()}
            final = snapshot.step, values | others, sorted(snapshot.trainable), sorted(others)
            draft = self._folder / f"draft-{self._rank}-{time.monotonic_ns()}"
            draft.write_bytes(pack(final))
            os.replace(draft, self._folder / f"final-{loop}-{self._rank}")
        return capped

    def _note_early(self, snapshot: Any) -> None:
        from resilient.store.arrays import OBJECT, Role, pack

        self._steps.add(snapshot.step)
        self._early = len(self._steps) <= _EARLY_STEPS
        path = self._folder / ("early-start" if self._early else "early-end")
        if path.exists() or not snapshot.trainable:
            return
        arrays = snapshot.arrays
        weights, slots = (
            {name: arrays[name].value() for name in names if "float" in arrays[name].dtype}
            for names in (snapshot.trainable, snapshot.slots)
        )
        others = [
            name
            for name, array in sorted(arrays.items())
            if name not in snapshot.trainable | snapshot.slots and array.role is not Role.SUM
            if array.dtype != OBJECT or b"bit_generator" in array.data.tobytes()
        ]
        settings = snapshot.notes["hyperparameters"]
        path.write_bytes(pack(Early(snapshot.step, weights, slots, others, settings)))
