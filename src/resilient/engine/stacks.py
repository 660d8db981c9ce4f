"""Where every thread is, for the report of a hung step."""

import sys
import threading
import traceback


class Stacks:
    """Taken at once, with no I/O. Only `str` reads source files, and threads move on meanwhile."""

    def __init__(self) -> None:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        self._threads = [
            (names.get(ident, ident), list(traceback.walk_stack(frame)))
            for ident, frame in sys._current_frames().items()
        ]

    def __str__(self) -> str:
        return "".join(
            f"\nThread {name}:\n{''.join(traceback.StackSummary.extract(frames[::-1]).format())}"
            for name, frames in self._threads
        )
