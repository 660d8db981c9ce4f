"""The other callbacks of a fit: their state, and the files that they write."""

import contextlib
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import tensorflow as tf

from resilient.engine.engine import Engine
from resilient.errors import ConfigError
from resilient.keras.distribute import internals
from resilient.log import log
from resilient.protocol.messages import Names


class Others:
    def __init__(self, callbacks: Any, cleanup: contextlib.ExitStack) -> None:
        self.muted = False  # whether the fit has finished already, so that no file may be touched
        self.states: dict[str, CallbackState] = {}
        self._callbacks = callbacks.callbacks
        self._cleanup = cleanup
        self._scratch: Path | None = None
        counts: Counter[str] = Counter()
        for callback in self._callbacks:
            kinds = internals.builtin_classes(callback)
            if "BackupAndRestore" in kinds:
                raise ConfigError("PreemptionCheckpoint replaces BackupAndRestore. Remove that.")
            state = CallbackState(callback, self)
            if state.parts:
                # Named by class, so that callbacks with no state can come and go between attempts.
                name = type(callback).__name__
                counts[name] += 1
                self.states[f"{name}-{counts[name]}" if counts[name] > 1 else name] = state

    def share_files(self, engine: Engine) -> None:
        """Leaves a file that several workers would write to the leader.

        The others write to a scratch folder instead, since saving a model takes all of them.
        """
        files = [(c, a) for c in self._callbacks if (a := internals.file_attribute(c))]
        paths = [os.fspath(getattr(callback, attribute)) for callback, attribute in files]
        tables = [s.table for s in self.states.values() if s.table]
        for table in tables:
            table.start = table.earlier_size()
        leaders = engine.share(Names(paths))[0].names
        for number, ((callback, attribute), path) in enumerate(zip(files, paths, strict=True)):
            if engine.rank and path in leaders:
                self._scratch = self._scratch or Path(
                    self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="resilient-"))
                )
                folder = self._scratch / f"{attribute}-{number}"
                folder.mkdir()
                elsewhere: dict[str, Any] = {attribute: str(folder / os.path.basename(path))}
                if attribute == "filepath":
                    elsewhere["verbose"] = 0  # Its messages would name the scratch folder.
                if attribute == "filename" and tf.io.gfile.exists(path):
                    tf.io.gfile.copy(path, elsewhere[attribute])  # for a table that is appended to
                self._cleanup.enter_context(internals.replaced(callback, elsewhere))
                internals.reopen_files(callback)
        # The leader mustn't write before the others have looked.
        engine.share(None)

    def epoch_ended(self) -> None:
        for state in self.states.values():
            if state.table:
                state.table.read()
        for models in self._scratch.glob("filepath-*") if self._scratch else ():
            shutil.rmtree(models)


class CallbackState:
    """What Keras's own class of a callback remembers, and what the user's subclass says it does."""

    _mirrored = True

    def __init__(self, callback: Any, others: Others) -> None:
        self._callback = callback
        self._others = others
        self._attributes = internals.state_attributes(callback)
        self._own = hasattr(callback, "get_state") and hasattr(callback, "set_state")
        self.table = (
            _Table(callback) if "CSVLogger" in internals.builtin_classes(callback) else None
        )
        self.parts = bool(self._attributes or self._own or self.table)

    def get_state(self) -> dict[str, Any]:
        callback = self._callback
        state = {
            name: getattr(callback, name) for name in self._attributes if hasattr(callback, name)
        }
        if state and isinstance(monitor := getattr(callback, "monitor", None), str):
            state["monitor"] = monitor
        if self.table:
            state["rows"] = self.table.start, self.table.rows
        if self._own:
            state["state"] = callback.get_state()
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        monitor = getattr(self._callback, "monitor", None)
        if state.get("monitor", monitor) != monitor:
            name, old = type(self._callback).__name__, state["monitor"]
            log.warning("%s monitored %r and now %r, so it starts afresh.", name, old, monitor)
            return
        if self.table and not self._others.muted:
            self.table.rewind(*state["rows"])
        for name in state.keys() & self._attributes:
            setattr(self._callback, name, state[name])
        if self._own:
            self._callback.set_state(state["state"])


class _Table:
    """The rows that a CSVLogger has written in this fit. They are kept in the checkpoint, so that
    a resume can drop those of epochs that it will do again."""

    def __init__(self, logger: Any) -> None:
        self.start = 0  # the bytes that were in the file before
        self.rows = b""
        self._logger = logger

    def _content(self) -> bytes:
        if not tf.io.gfile.exists(self._logger.filename):
            return b""
        with tf.io.gfile.GFile(self._logger.filename, "rb") as file:
            return bytes(file.read())

    def earlier_size(self) -> int:
        return len(self._content()) if self._logger.append else 0

    def read(self) -> None:
        self.rows = self._content()[self.start :]

    def rewind(self, start: int, rows: bytes) -> None:
        logger = self._logger
        self.start, self.rows = start, rows
        logger.csv_file.close()
        content = self._content()[:start] + rows
        with tf.io.gfile.GFile(f"{logger.filename}.draft", "wb") as file:
            file.write(content)
        tf.io.gfile.rename(f"{logger.filename}.draft", logger.filename, overwrite=True)
        with internals.replaced(logger, {"append": True}):
            logger.on_train_begin()
