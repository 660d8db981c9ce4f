"""A notice to thousands of workers, each a production `Worker`, in the tests' simulator."""

import sys
from pathlib import Path

import numpy as np

from resilient.protocol.messages import Order
from resilient.protocol.settings import Settings
from resilient.store import layout
from resilient.store.arrays import Array
from resilient.store.manifest import Manifest

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from simulator.scenario import Fault, Scenario
from simulator.storage import scripted
from simulator.world import World


def interruption(size):
    """The worst case: every worker gets a notice at once. Counts from then until all have ended."""
    with scripted():
        world = World(Scenario(workers=size, steps=9, settings=Settings(rescue=False)))
        [group], before = world.groups, []

        def strike():
            before.extend([group.messages, len(group.log)])
            for rank in range(size):
                world.inject(Fault("notice", rank, 0))

        world.at(2.5, None, strike)
        world.run()
    assert {process.code for process in group.processes} == {143}
    rounds = sum(isinstance(message, Order) for message in group.log[before[1] :])
    return {"messages": group.messages - before[0], "rounds": rounds}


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
    return {str(n): {**interruption(n), "manifest": manifest_bytes(n)} for n in (4, 64, 1024, 4096)}
