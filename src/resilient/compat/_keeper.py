"""The engine's `Keeper` for TensorFlow's files. It saves on the training thread."""

import time
from collections.abc import Callable
from typing import Any

from resilient import hooks
from resilient.compat._files import Files
from resilient.loop.engine import Engine
from resilient.store.journal import Journal


class FileKeeper:
    busy = False

    def __init__(self, engine: Engine, files: Files, closing: Callable[[], None]) -> None:
        self.step = 0
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), {}  # for a save at this step
        self._engine = engine
        self._files = files
        self._closing = closing
        self._saved = False

    def open(self) -> Journal:
        return Journal()  # The folder is TensorFlow's, so events only go to a launcher.

    def restore(self) -> None:
        """The handler does that, once, however many engines it goes through."""

    def at_boundary(self, step: int, *, last: bool) -> bool:
        self.step, self._saved = step, False
        return False

    def save(self, kind: str) -> None:
        if self._saved:
            return
        hooks.observer.reached("save", self.step)
        start = time.monotonic()
        self._engine.began_save()
        self._files.count(self.step)
        self._files.save(self._engine.group.rank, *self.arguments)
        self._saved = True
        self._engine.saved(self.step, kind, time.monotonic() - start)

    def keep_pace(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    await_durable = wait

    def release(self, seconds: float, *, lost: bool) -> None:
        pass

    def rescue(self) -> None:
        pass

    def close(self) -> None:
        self._closing()
