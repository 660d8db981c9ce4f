"""Sources that have to be asked."""

import math
import numbers
import threading
from collections.abc import Callable

from resilient.log import log
from resilient.notices.notice import Notice

Source = Callable[[], float | bool | None]

_INTERVAL = 0.25


def poll(source: Source, deliver: Callable[[Notice], None], stop: threading.Event) -> None:
    """Asks `source` until `stop` is set. An error in it is logged once, and asking goes on."""
    name = getattr(source, "__name__", type(source).__name__)
    complained = False
    while True:
        try:
            if notice := _as_notice(name, source()):
                deliver(notice)
        except Exception as error:
            if not complained:
                log.warning("The notice source %s failed, and is still asked: %r", name, error)
            complained = True
        if stop.wait(_INTERVAL):
            return


def _as_notice(name: str, answer: object) -> Notice | None:
    if isinstance(answer, numbers.Real) and not isinstance(answer, bool):
        seconds = float(answer)
        return Notice(name, max(seconds, 0.0)) if math.isfinite(seconds) else None
    return Notice(name) if answer else None
