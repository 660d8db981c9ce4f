"""Turns a forked process into `python script.py`, with a line to the launcher."""

import contextlib
import io
import json
import os
import select
import socket
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resilient import hooks
from resilient.launch import imports, script
from resilient.launch.tracing import Tracer

_PROGRESS_SECONDS = 0.1


@dataclass(frozen=True)
class Request:
    argv: list[str]
    env: dict[str, str]
    cwd: str
    pauses: list[tuple[str, int | None]] = field(default_factory=list)  # (phase, step or any)
    every_step: bool = False  # whether to report every step, not just a few a second
    directory: str | None = None  # replaces the run directory that the script names
    trace: tuple[str, int, int | None] | None = None  # a `Tracer`'s arguments
    learn: bool = False  # whether to report how the script imports TensorFlow, or check it


class _Reporter(hooks.Observer):
    def __init__(self, channel: socket.socket, hurry: int, request: Request) -> None:
        self._channel = channel
        self._hurry = hurry
        self._request = request
        self._pauses = {(phase, step) for phase, step in request.pauses}
        self._sending = threading.Lock()
        self._pausing = threading.Lock()
        self._next_progress = 0.0
        self.watch: imports.Watch | None = None
        self._directories: dict[Path, Path] = {}
        self._tracer = request.trace and Tracer(*request.trace)
        self.traces = bool(self._tracer)

    def see(self, directory: Path, snapshot: Any, *, last: bool) -> None:
        loop = list(self._directories.values()).index(directory)
        if self._tracer and self._tracer.note(loop, snapshot, last=last):
            self._send({"event": "capped"})
            threading.Event().wait()  # The drill kills us once all have got here.

    def reached(self, phase: str, step: int | None = None) -> None:
        if self.watch:  # The script has its imports behind it.
            self.watch.end()
            self.watch = None
        if phase == "step" and (self._request.every_step or time.monotonic() > self._next_progress):
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS
            self._send({"event": "step", "step": step})
        if self._pauses and (hit := self._pauses & {(phase, step), (phase, None)}):
            self._pauses -= hit
            with self._pausing:
                self._send({"event": "paused", "phase": phase, "step": step})
                self._channel.recv(1)

    def recorded(self, event: dict[str, Any]) -> None:
        self._send(event)

    def directory(self, path: Path) -> Path:
        first = self._request.directory
        if first is None or path in self._directories.values():
            return path
        suffix = f"-{len(self._directories) + 1}" if self._directories else ""
        return self._directories.setdefault(path, Path(first + suffix))

    def hurried(self) -> bool:
        poll = select.poll()
        poll.register(self._hurry, select.POLLIN)
        return bool(poll.poll(0))

    def _send(self, message: dict[str, Any]) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._channel.sendall(json.dumps(message).encode() + b"\n")


def run(
    preloaded: imports.Preloaded, channel_descriptor: int, hurry: int, stdout: int, stderr: int
) -> None:
    for descriptor, target, stream in [(stdout, 1, sys.stdout), (stderr, 2, sys.stderr)]:
        os.dup2(descriptor, target)
        os.close(descriptor)
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
    channel = socket.socket(fileno=channel_descriptor)
    channel.set_inheritable(False)
    os.set_inheritable(hurry, False)
    with channel.makefile("rb") as lines:
        request = Request(**json.loads(lines.readline()))
    os.chdir(request.cwd)
    os.environ.clear()
    os.environ.update(preloaded.own_env | request.env)
    if "numpy.random" in sys.modules:  # or all workers would share the parent's draws
        sys.modules["numpy.random"].seed()
    hooks.observer = reporter = _Reporter(channel, hurry, request)
    if request.learn:
        reporter.watch = imports.Watch(preloaded, reporter.recorded)
    script.run(request.argv, quick_exit=request.learn or bool(preloaded.imports))
