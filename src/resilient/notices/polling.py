"""The interface of all sources that have to be asked, and the asking."""

import math
import numbers
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from resilient.log import log
from resilient.notices.notice import Notice

# A notice costs a save and can't be taken back, so a deadline further off than this isn't one yet.
NEAR_SECONDS = 600.0
_MOST_COMPLAINTS = 10


@dataclass(frozen=True)
class Source:
    name: str
    # None or False while all is well; then the seconds left, or True if it doesn't know them.
    ask: Callable[[], object]
    interval: float = 0.25
    only_when_near: bool = True
    leader_only: bool = False  # It has one answer for the whole job.
    least_warning: float | None = None  # the seconds that its provider promises


def poll(
    source: Source,
    deliver: Callable[[Notice], None],
    stop: threading.Event,
    near: Callable[[], float] = lambda: NEAR_SECONDS,
) -> None:
    """Asks `source` until `stop` is set. Each kind of error is logged once, and asking goes on."""
    told: set[str] = set()
    while True:
        try:
            notice = _as_notice(source.name, source.ask())
            if notice and not (source.only_when_near and (notice.seconds_left or 0) > near()):
                deliver(notice)
        except Exception as error:
            if repr(error) not in told and len(told) < _MOST_COMPLAINTS:
                told.add(repr(error))
                log.warning(
                    "The notice source %s failed, and is still asked: %r", source.name, error
                )
        if stop.wait(source.interval):
            return


def _as_notice(name: str, answer: object) -> Notice | None:
    if isinstance(answer, timedelta):
        answer = answer.total_seconds()
    if isinstance(answer, numbers.Real) and not isinstance(answer, bool):
        seconds = float(answer)
        return Notice(name, max(seconds, 0.0)) if math.isfinite(seconds) else None
    return Notice(name) if answer else None
