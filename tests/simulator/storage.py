"""The storage, and what else the store's code needs in order to run on the scripted clock."""

import contextlib
import itertools
import logging
import types
from unittest import mock

from greenlet import getcurrent

from resilient.engine import restoring
from resilient.errors import OutageError, RefusedError
from resilient.store import attempt, rescue, threads, write

_CALL_SECONDS = 0.002


class Objects:
    """One process's way to `world.objects`. It can die or freeze before and after each call."""

    location = "run"

    def __init__(self, process, patience):
        self.process, self.patience, self.driver = process, patience, self
        self._world = process.world

    def __str__(self):
        return self.location

    def with_patience(self, patience):
        return Objects(self.process, patience)

    def writes_at_once(self, copies, urgent):
        return 1

    def is_link(self, folder):
        return False

    def list(self, prefix):
        self._reach("list", prefix)
        return sorted(name for name in self._world.objects if name.startswith(prefix))

    def read(self, name, most=None):
        self._reach("read", name)
        return self._world.objects.get(name)

    def read_into(self, name, offset, buffer):
        content = (self.read(name) or b"")[offset : offset + len(buffer)]
        buffer[: len(content)] = memoryview(content)
        return len(content) == len(buffer)

    def create(self, name, *chunks, durable=True):
        world, content = self._world, b"".join(chunks)
        if name.endswith("-common0") or "-own" in name:
            if world.full:
                raise RefusedError("No space left on device")
            self.process.write_data(name)
        try:
            self._reach("create", name)
        except OutageError:
            if world.rng.random() < 0.5:  # A call that was given up may still land.
                world.at(world.outage_ends + world.rng.random(), None, world.create, name, content)
            raise
        return world.create(name, content)

    def delete(self, *names):
        for name in sorted(names):
            self._reach("delete", name)
            self._world.delete(name)

    def _reach(self, verb, name):
        world, process = self._world, self.process
        process.sleep(_CALL_SECONDS * world.rng.random())
        began = world.now
        while world.now < world.outage_ends:
            if world.now - began > self.patience():
                raise OutageError(f"Could not {verb} {name}")
            process.sleep(0.5)
            process.outage_seen = world.now
        process.outage_seconds += world.now - began
        if world.trace is not None:
            world.trace.append((world.now, process, f"{verb} {name}"))


class Lease:
    """Its verdict on an attempt is always the rashest: that the holder is dead."""

    def __init__(self, objects, folder, pace):
        self._objects, self._folder, self._pace = objects, folder, pace
        self._holders = objects.process.world.leases

    def take(self):
        process = self._objects.process
        if taken := self._objects.create(f"{self._folder}/owner", str(process).encode()):
            self._holders[self._folder] = process
        return taken

    def release(self, seconds):
        self._holders.pop(self._folder, None)

    def epochs_ahead(self):
        return 0  # There is no pool.

    def is_live(self):
        holder, process = self._holders.get(self._folder), self._objects.process
        if "rescue" not in self._folder or not holder or not holder.alive:
            return False
        process.sleep(self._pace.silence if holder.frozen else 0.2)
        return not holder.frozen


class _Future:
    def __init__(self, action, name=None):
        self._result = self._error = None
        try:
            self._result = action()
        except Exception as error:
            self._error = error

    def exception(self):
        return self._error

    def result(self):
        if self._error:
            raise self._error
        return self._result


@contextlib.contextmanager
def scripted():
    """Within this, the store makes its calls in turn, and writes a stand-in for Orbax's index."""
    clock = types.SimpleNamespace(
        sleep=lambda seconds: getcurrent().process.sleep(5 * seconds),
        monotonic=lambda: getcurrent().process.world.now,
        time=lambda: 0.0,
    )
    tokens = types.SimpleNamespace(
        token_hex=lambda _: f"{next(getcurrent().process.world.serials):016x}"
    )
    orbax = types.SimpleNamespace(files=lambda *_: {"d/index": b"."}, FINISHED={})
    replacements = [
        (threads, "start", _Future),
        (threads, "each", lambda action, items, at_once=0: [action(item) for item in items]),
        (write, "orbax", orbax),
        *itertools.product([attempt, rescue], ["Lease"], [Lease]),
        *itertools.product([attempt, write], ["secrets"], [tokens]),
        *itertools.product([attempt, rescue, restoring], ["time"], [clock]),
    ]
    with contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        logging.disable()
        stack.callback(logging.disable, logging.NOTSET)
        yield
