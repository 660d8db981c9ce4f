"""Azure Scheduled Events. We never approve one: that would hasten it for every VM that it lists."""

import json
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from resilient.notices.metadata import Server
from resilient.notices.polling import Source

_EVENTS = "/metadata/scheduledevents?api-version=2020-07-01"
_NAME = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
_HEADERS = {"Metadata": "true"}
_FATAL = "Preempt", "Terminate", "Redeploy", "Reboot"  # A Freeze is only a pause.
_FIRST_SECONDS = 130.0  # The first request turns the service on.


def sources(environ: Mapping[str, str]) -> list[Source]:
    server = Server(environ, "169.254.169.254", "RESILIENT_AZURE_ENDPOINT")
    return [Source("Azure Scheduled Events", _Events(server).ask, 1.0, least_warning=30.0)]


class _Events:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._seconds: float | None = _FIRST_SECONDS

    def ask(self) -> float | None:
        body = self._server.request("GET", _EVENTS, _HEADERS, self._seconds)
        self._seconds = None
        events = json.loads(body)["Events"]
        fatal = [e for e in events if isinstance(e, dict) and e.get("EventType") in _FATAL]
        if not fatal:
            return None
        # Asked each time, so that one bad answer can't make us deaf for good.
        name = self._server.request("GET", _NAME, _HEADERS).lower()
        ours = [e for e in fatal if name in (str(vm).lower() for vm in e.get("Resources") or ())]
        return min(map(_seconds_left, ours), default=None)


def _seconds_left(event: dict[str, Any]) -> float:
    when = parsedate_tz(str(event.get("NotBefore")))  # empty once the event has started
    return mktime_tz(when) - time.time() if when else 0.0
