"""What happened in a run directory: one JSON object a line, in pages.

Buckets can't append. So a writer creates the last page anew, under a new name and with more lines,
and then deletes the old one. A line that is on two pages counts once.
"""

import contextlib
import json
import re
import threading
import time
from typing import Any

from resilient import hooks
from resilient.errors import OutageError, RefusedError
from resilient.log import log
from resilient.store import threads
from resilient.store.objects import Objects

FOLDER = "journal"
FORMAT_1_FILE = "journal.jsonl"
PAGE_BYTES = 64 << 10  # A page that has reached this is left as it is.
MOST_BYTES = 16 << 20  # Readers skip what came before this much.
_LONGEST_LINE = 1 << 20
_MOST_PAGES = 1024
_PAGES_AT_ONCE = 8
_PAGE_NAME = re.compile(rf"{FOLDER}/\d+-\d+-\d+\.jsonl")  # attempt, worker, serial number
_LINE = re.compile(rb'^\{(?=[^\n]*"event")[^\n]{30,}', re.M)

Event = dict[str, Any]


class Journal:
    """Adds an attempt's events, on a thread, so that training never waits for the storage."""

    def __init__(self, objects: Objects | None = None, attempt: int = 0, rank: int = 0) -> None:
        self.writes = rank == 0  # A worker that rescues the run takes this over.
        self._objects = objects
        self._attempt = attempt
        self._prefix = f"{FOLDER}/{attempt:08d}-{rank:05d}-"
        self._serial = 0
        self._lock = threading.Lock()
        self._unwritten: list[bytes] = []
        self._writer: threading.Thread | None = None
        self._eraser: threading.Thread | None = None
        self._page: list[bytes] | None = None  # the lines of the last page, once they are read
        self._names: list[str] = []  # the pages that the next one will replace

    def record(self, event: str, **fields: Any) -> None:
        entry = {"time": round(time.time(), 3), "attempt": self._attempt, "event": event, **fields}
        if self._objects and self.writes:
            with self._lock:
                self._unwritten.append(json.dumps(entry).encode() + b"\n")
                self._writer = self._writer or _spawn(self._write, self._objects)
        hooks.observer.recorded(entry)

    def flush(self, seconds: float) -> None:
        """Waits until all is written, but no longer than `seconds`."""
        if writer := self._writer:
            writer.join(seconds)
        if eraser := self._eraser:
            eraser.join(min(seconds, 0.2))  # The next attempt deletes what this leaves.

    def _write(self, objects: Objects) -> None:
        try:
            while True:
                with self._lock:
                    if not (lines := list(self._unwritten)):
                        self._writer = None
                        return
                self._add(objects, lines)
                with self._lock:
                    del self._unwritten[: len(lines)]
        except (OutageError, RefusedError) as error:  # The lines go with the next event.
            log.warning("Could not write to the journal: %s", error)
            self._writer = None

    def _add(self, objects: Objects, lines: list[bytes]) -> None:
        if self._page is None:
            self._page = self._take_last_pages(objects)
        page = self._page + lines
        while True:
            self._serial += 1
            name = f"{self._prefix}{self._serial:08d}.jsonl"
            if objects.create(name, b"".join(page)):
                break
        self._eraser = _spawn(_erase, objects, self._names)
        full = sum(map(len, page)) >= PAGE_BYTES
        self._page, self._names = ([], []) if full else (page, [name])

    def _take_last_pages(self, objects: Objects) -> list[bytes]:
        """Goes on with the pages that earlier attempts left unfilled, so that pages stay few."""
        names = [name for name in _pages(objects) if name < self._prefix][-_PAGES_AT_ONCE:]
        pages = threads.each(lambda name: objects.read(name, PAGE_BYTES) or b"", names)
        lines: list[bytes] = []
        self._names = []
        for name, page in reversed(list(zip(names, pages, strict=True))):
            if len(page) == PAGE_BYTES:
                break
            if page.endswith(b"\n"):  # Otherwise its writer may still be at it.
                lines[:0] = page.splitlines(keepends=True)
                self._names.append(name)
        return list(dict.fromkeys(lines))


def _spawn(target: Any, *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="resilient-journal", daemon=True)
    thread.start()
    return thread


def _erase(objects: Objects, names: list[str]) -> None:
    with contextlib.suppress(OutageError, RefusedError):
        objects.delete(*names)


def _pages(objects: Objects) -> list[str]:
    return list(filter(_PAGE_NAME.fullmatch, objects.list(f"{FOLDER}/")))


def write_all(objects: Objects, events: list[Event]) -> None:
    """Writes a whole journal, for a copy of a run."""
    if events:
        name = f"{FOLDER}/{events[-1]['attempt']:08d}-00000-00000000.jsonl"
        objects.delete(name)  # A copy that was cut short may have left half of it.
        objects.create(name, "".join(f"{json.dumps(event)}\n" for event in events).encode())


def read(objects: Objects, most: int = MOST_BYTES) -> list[Event]:
    """The events in the journal's last `most` bytes, less any line that is torn or absurd."""
    pages = _read_pages(objects, most)
    if most == MOST_BYTES and sum(map(len, pages)) >= most:
        log.warning(
            "The journal of %s is long. Only its last %d MiB are read.", objects, most >> 20
        )
    events = []
    for line in dict.fromkeys(line for page in pages for line in _LINE.findall(page)):
        with contextlib.suppress(ValueError, RecursionError):
            if len(line) <= _LONGEST_LINE and _is_event(event := json.loads(line)):
                events.append(event)
    return sorted(events, key=lambda event: event["attempt"])


def _read_pages(objects: Objects, most: int) -> list[bytes]:
    found: dict[str, bytes | None] = {}
    left = most
    for _ in range(10):  # A live run may replace a page between our listing and our read.
        names = [FORMAT_1_FILE, *_pages(objects)][-_MOST_PAGES:]
        unread = [name for name in reversed(names) if name not in found]
        replaced = False
        for first in range(0, len(unread), _PAGES_AT_ONCE):
            if left <= 0:
                break
            batch = unread[first : first + _PAGES_AT_ONCE]
            pages = threads.each(lambda name, most=left: objects.read(name, most), batch)  # type: ignore[misc]
            for name, page in zip(batch, pages, strict=True):
                replaced |= page is None and name != FORMAT_1_FILE
                found[name] = page[-left:] if page and left > 0 else None
                left -= len(page or b"")
        if not replaced:
            break
    return [page for name in sorted(found) if (page := found[name])]  # Format 1's sorts first.


def _is_event(event: Any) -> bool:
    shape: dict[str, Any] = {"time": (int, float), "attempt": int, "event": str}
    if not all(isinstance(event.get(key), kind) for key, kind in shape.items()):
        return False
    numbers = [value for value in event.values() if isinstance(value, int | float)]
    return all(abs(number) < 1e17 for number in numbers)  # which no NaN is
