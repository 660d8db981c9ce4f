"""Showing how far a long task has come."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich import filesize
from rich.console import Console
from rich.progress import DownloadColumn, MofNCompleteColumn, Progress

from resilient.log import log

_LOG_SECONDS = 10.0


@contextlib.contextmanager
def progress(
    task: str, total: int, *, quiet: bool = False, in_bytes: bool = False
) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the count done: a bar on a terminal, log lines elsewhere.

    With `quiet` there are only log lines, and none for a task that is soon over.
    """
    if sys.stderr.isatty() and not quiet:
        columns = (
            *Progress.get_default_columns(),
            DownloadColumn() if in_bytes else MofNCompleteColumn(),
        )
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
            row = bar.add_task(task, total=total)
            yield lambda done: bar.update(row, completed=done)
        return
    logged = time.monotonic()

    def report(done: int) -> None:
        nonlocal logged
        if (done == total and not quiet) or time.monotonic() > logged + _LOG_SECONDS:
            logged = time.monotonic()
            log.info(
                "%s: %s of %s.", task, *map(filesize.decimal if in_bytes else str, (done, total))
            )

    yield report
