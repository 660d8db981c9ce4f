"""For a drill: a worker's record of its state at every boundary."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Tracer:
    def __init__(self, folder: str, rank: int, cap: int | None) -> None:
        self._folder = Path(folder)
        self._rank = rank
        self._cap = cap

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
        capped = self._cap is not None and snapshot.step >= self._cap
        if last or capped:
            values = {name: array.value() for name, array in arrays.items()}
            others = {f"{name} (not in state)": value for name, value in strays(snapshot).items()}
            final = snapshot.step, values | others, sorted(snapshot.trainable), sorted(others)
            draft = self._folder / f"draft-{self._rank}-{time.monotonic_ns()}"
            draft.write_bytes(pack(final))
            os.replace(draft, self._folder / f"final-{loop}-{self._rank}")
        return capped
