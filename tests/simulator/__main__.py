"""Run by `make simulate`."""

import itertools
import multiprocessing
import sys
import time

from absl import app, flags

from simulator import explore
from simulator.checks import Violation
from simulator.scenario import KINDS

SEEDS = flags.DEFINE_integer("seeds", 1_000_000, "How many seeds to run.")
SEED = flags.DEFINE_integer("seed", None, "Run only this seed, and print its trace if it fails.")
_BATCH = 1000


def main(_):
    start = time.monotonic()
    try:
        if SEED.value is not None:
            print(explore.seeds(range(SEED.value, SEED.value + 1)))
            return
        batches = [range(n, min(n + _BATCH, SEEDS.value)) for n in range(0, SEEDS.value, _BATCH)]
        cases = itertools.product(explore.SMALL_CASES, KINDS)
        with multiprocessing.Pool() as pool:
            runs = sum(pool.starmap(explore.every_point_of, cases, chunksize=1))
            print(f"{runs:,} runs of small cases, with a fault at every point", flush=True)
            fired = sum(pool.imap_unordered(explore.seeds, batches), explore.seeds([]))
    except Violation as violation:
        sys.exit(f'{violation}\nFAILED. To repeat a seed: make simulate SIMULATE="--seed=N"')
    print(f"{SEEDS.value:,} seeds in all {time.monotonic() - start:.0f} s. Fired: {dict(fired)}")


if __name__ == "__main__":
    app.run(main)
