"""Three ways for one process to write Orbax's format durably: ways.py ARRAYS MEBIBYTES ROUNDS"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from resilient.store import run
from resilient.store.arrays import Array
from resilient.store.attempt import Attempt
from resilient.store.write import Draft

count, mebibytes, rounds = map(int, sys.argv[1:])
rng = np.random.default_rng(0)
values = {f"a/{n}": rng.random(mebibytes * 2**18 // count, np.float32) for n in range(count)}
folder = Path("folder").resolve()


def orbax():
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False)).save(folder, values)


def ocdbt():
    """Less than a save needs: no checksums, no real metadata, and no merge of several writers."""
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{folder}/"}).result()
    with tensorstore.Transaction(atomic=True) as transaction:
        store = store.with_transaction(transaction)
        for name, value in values.items():
            store.write(f"{name}/.zarray", bytes(150))
            store.write(f"{name}/0", value.tobytes())


def ours():
    draft = Draft.claim(Attempt(run.resolve(folder), 1, ""), 1)
    arrays = {name: Array.of(value) for name, value in values.items()}
    layout = draft.lay_out(arrays, range(1))
    draft.write([layout], 0)
    draft.write_index(layout.entries(), arrays)


samples = {way: [] for way in (orbax, ocdbt, ours)}
for _ in range(rounds + 1):  # The first round warms all up.
    for way, seconds in samples.items():
        os.sync()
        start = time.perf_counter()
        way()
        seconds.append(time.perf_counter() - start)
        shutil.rmtree(folder)
print("RESULT", json.dumps({way.__name__: seconds[1:] for way, seconds in samples.items()}))
