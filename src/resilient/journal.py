"""What happened in a run directory: one JSON object a line, only ever appended to."""

import json
import os
import time
from pathlib import Path
from typing import Any

from resilient import hooks
from resilient.log import log

FILE = "journal.jsonl"

Event = dict[str, Any]


class Journal:
    """One worker's pen. Appends from several hosts can interleave on NFS, so the leader writes."""

    def __init__(self, directory: Path | None = None, attempt: int = 0, leader: bool = False):
        self._directory = directory
        self._attempt = attempt
        self.writes = leader  # A worker that rescues the run takes this over.

    def record(self, event: str, **fields: Any) -> None:
        entry = {"time": round(time.time(), 3), "attempt": self._attempt, "event": event, **fields}
        if self._directory and self.writes:
            try:
                _append(self._directory / FILE, json.dumps(entry).encode() + b"\n")
            except OSError as error:  # The journal is never worth a run.
                log.warning("Could not write to the journal: %s", error)
        hooks.observer.recorded(entry)


def _append(path: Path, line: bytes) -> None:
    with open(path, "a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" + line if torn else line)


def read(directory: Path) -> list[Event]:
    """The journal's events, less any line that a killed writer left torn."""
    try:
        lines = (directory / FILE).read_bytes().splitlines()
    except (FileNotFoundError, NotADirectoryError):
        return []
    events = []
    for line in lines:
        try:
            event = json.loads(line)
        except ValueError:
            continue
        if _is_event(event):
            events.append(event)
    return events


def _is_event(event: Any) -> bool:
    shape: dict[str, Any] = {"time": (int, float), "attempt": int, "event": str}
    return isinstance(event, dict) and all(isinstance(event.get(k), t) for k, t in shape.items())
