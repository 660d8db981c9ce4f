"""For adapters that have no `with` block: the end of the program ends the run."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from resilient.engine.engine import Engine
from resilient.errors import Preempted, ResilientError


@contextlib.contextmanager
def closing_on_uncaught(engine: Engine) -> Iterator[None]:
    previous, pid = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        # A forked child's error isn't the worker's, and one at a prompt ends nothing.
        if os.getpid() == pid and not hasattr(sys, "ps1"):
            try:
                engine.close(error)
            except Exception as other:
                kind, error, trace = type(other), other, other.__traceback__
        previous(kind, error, trace)

    sys.excepthook = hook
    try:
        yield
    finally:
        if sys.excepthook is hook:
            sys.excepthook = previous


# The engine that ends with the process. There is only one, since a signal goes to one engine.
_lasting = contextlib.ExitStack()
end_lasting = _lasting.close


def make_lasting(engine: Engine) -> None:
    """The engine finishes at `end_lasting`, or else at exit."""
    pid = os.getpid()
    _lasting.callback(lambda: None if engine.closed or os.getpid() != pid else engine.close())
    _lasting.enter_context(closing_on_uncaught(engine))
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)  # now, so that it runs before TensorFlow's own


def _at_exit() -> None:
    with contextlib.suppress(ResilientError, Preempted):  # The script has chosen its exit code.
        end_lasting()
