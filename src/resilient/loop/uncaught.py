"""For adapters that don't see every exception: one that ends the program ends the run."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def closing_on_uncaught(close: Callable[[BaseException], None]) -> Iterator[None]:
    """`close` may raise what should replace the exception."""
    previous, pid = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        # A forked child's error isn't the worker's, and one at a prompt ends nothing.
        if os.getpid() == pid and not hasattr(sys, "ps1"):
            try:
                close(error)
            except Exception as other:
                kind, error, trace = type(other), other, other.__traceback__
        previous(kind, error, trace)

    sys.excepthook = hook
    try:
        yield
    finally:
        if sys.excepthook is hook:
            sys.excepthook = previous
