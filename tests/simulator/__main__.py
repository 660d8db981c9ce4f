"""Run by `make simulate`."""

import itertools
import multiprocessing
import sys
import time

from absl import app, flags

from simulator import explore
from simulator.checks import Violation
from simulator.pool import explore as pools
from simulator.scenario import KINDS

SEEDS = flags.DEFINE_integer("seeds", None, "How many to run: a million, or 50,000 of a pool.")
SEED = flags.DEFINE_integer("seed", None, "Run only this seed, and print its trace if it fails.")
POOL = flags.DEFINE_bool("pool", False, "Simulate a pool's launchers, and not a group's workers.")
_BATCH = 1000


def main(_):
    start = time.monotonic()
    seeds = pools.seeds if POOL.value else explore.seeds
    count = SEEDS.value or (50_000 if POOL.value else 1_000_000)
    try:
        if SEED.value is not None:
            print(seeds(range(SEED.value, SEED.value + 1)))
            return
        batches = [range(n, min(n + _BATCH, count)) for n in range(0, count, _BATCH)]
        cases = itertools.product(explore.SMALL_CASES, KINDS)
        with multiprocessing.Pool() as pool:
            if not POOL.value:
                runs = sum(pool.starmap(explore.every_point_of, cases, chunksize=1))
                print(f"{runs:,} runs of small cases, with a fault at every point", flush=True)
            fired = sum(pool.imap_unordered(seeds, batches), seeds([]))
    except Violation as violation:
        again = "--seed=N" + " --pool" * POOL.value
        sys.exit(f'{violation}\nFAILED. To repeat a seed: make simulate SIMULATE="{again}"')
    print(f"{count:,} seeds in all {time.monotonic() - start:.0f} s. Fired: {dict(fired)}")


if __name__ == "__main__":
    app.run(main)
