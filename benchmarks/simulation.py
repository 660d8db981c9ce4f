"""A simulation: the real agreement, exchange and layout code, with threads for workers and a
dictionary for the coordination service."""

import threading
from collections import Counter, defaultdict

import numpy as np

from resilient.loop.group import Group
from resilient.protocol.agreement import Agreement, Order, Report, Task, decide
from resilient.store import layout
from resilient.store.arrays import Array
from resilient.store.manifest import Manifest


class Store:
    def __init__(self):
        self.values, self.calls, self.lock = {}, Counter(), threading.Lock()
        self.events = defaultdict(threading.Event)


class Service:
    def __init__(self, store, rank, size):
        self.store, self.rank, self.size = store, rank, size

    def _event(self, key, call):
        with self.store.lock:
            self.store.calls[call] += 1
            return self.store.events[key]

    def put(self, key, value):
        new = self.store.values.setdefault(key, value) is value
        self._event(key, "put").set()
        return new

    def get(self, key, timeout):
        self._event(key, "get").wait(600)  # A real read is repeated each 0.1 s that it waits.
        return self.store.values[key]

    def delete(self, prefix):
        self._event(prefix, "delete")


def _decide(reports):
    order = decide([Report(passed, Task(task)) for passed, task in reports])
    return order.target, order.task


def agreement(size):
    """The worst case: every worker gets a notice at once, each at a step of its own."""
    store, outcomes = Store(), []

    def work(group):
        side = Agreement()
        side.passed = group.rank % 8
        side.want(Task.HEED_NOTICE)
        while side.needs_round:
            group.put(f"round/{side.round}/open")
            group.await_idly(f"round/{side.round}/open")
            report = side.report()
            target, task = group.exchange("round", [report.passed, report.task], _decide)
            side.accept(Order(target, Task(task)))
        outcomes.append((side.round, side.orders[0].target))

    groups = [Group(Service(store, rank, size)) for rank in range(size)]
    for group in groups:
        group._prefix = ""  # They stand for the same loop in different processes.
    threads = [threading.Thread(target=work, args=[group]) for group in groups]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    [(rounds, _)] = set(outcomes)
    assert len(outcomes) == size
    return {"messages": store.calls.total(), "rounds": rounds}


def manifest_bytes(size):
    """For 100 common arrays, and one of each worker's own."""
    weight = Array.of(np.zeros(1 << 14, np.float32))
    common, label = {f"model/layers/{n}/kernel": weight for n in range(100)}, "0" * 16
    layouts = [layout.Layout(common, range(size), f"{label}-common")] + [
        layout.Layout({"own": weight}, range(rank, rank + 1), f"{label}-own", rank)
        for rank in range(size)
    ]
    files = {file: length for each in layouts for file, length in each.sizes.items()}
    entries = [entry for each in layouts for entry in each.entries()]
    return len(Manifest(0, size, "final", 0.0, entries, files).encode())


def measure():
    return {str(n): {**agreement(n), "manifest": manifest_bytes(n)} for n in (4, 64, 1024, 4096)}
