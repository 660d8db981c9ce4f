"""Showing how far a long task has come."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from resilient.log import log

_LOG_SECONDS = 10.0


@contextlib.contextmanager
def progress(task: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the count done: a bar on a terminal, log lines elsewhere."""
    if sys.stderr.isatty():
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
            row = bar.add_task(task, total=total)
            yield lambda done: bar.update(row, completed=done)
        return
    logged = time.monotonic()

    def report(done: int) -> None:
        nonlocal logged
        if done == total or time.monotonic() > logged + _LOG_SECONDS:
            logged = time.monotonic()
            log.info("%s: %d of %d.", task, done, total)

    yield report
