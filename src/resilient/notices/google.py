"""Google Compute Engine: preemption, and maintenance that stops the VM."""

import time
from collections.abc import Mapping
from pathlib import Path

from resilient.notices.metadata import Server
from resilient.notices.polling import Source

# Google's answers hold no time. These are the documented warnings, less 5 s for our delay.
_PREEMPTION_SECONDS = 25.0
_MAINTENANCE_SECONDS, _GPU_MAINTENANCE_SECONDS = 55.0, 3595.0
_GPU = Path("/dev/nvidiactl")

# When each event was first seen. It outlives a loop, so that the next doesn't count afresh.
_since: dict[tuple[tuple[str, int], str], float] = {}


def sources(environ: Mapping[str, str]) -> list[Source]:
    server = Server(environ, "metadata.google.internal", "GCE_METADATA_HOST", "GCE_METADATA_ROOT")

    def preempted() -> float | None:
        return _left(server, "preempted", "TRUE", ("FALSE",), _PREEMPTION_SECONDS)

    def maintenance() -> float | None:
        warning = _GPU_MAINTENANCE_SECONDS if _GPU.exists() else _MAINTENANCE_SECONDS
        harmless = "NONE", "MIGRATE_ON_HOST_MAINTENANCE"
        return _left(
            server, "maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE", harmless, warning
        )

    return [
        Source("Google preemption", preempted, 1.0, least_warning=_PREEMPTION_SECONDS),
        Source("Google maintenance", maintenance, 1.0),
    ]


def _left(
    server: Server, key: str, fatal: str, harmless: tuple[str, ...], warning: float
) -> float | None:
    path = f"/computeMetadata/v1/instance/{key}"
    value = server.request("GET", path, {"Metadata-Flavor": "Google"})
    if value in harmless:
        _since.pop((server.address, key), None)
        return None
    if value != fatal:
        raise ValueError(f"{key} is {value[:80]!r}")
    now = time.monotonic()
    return _since.setdefault((server.address, key), now) + warning - now
