"""Seeded faults of every kind at random moments. Run it with `make soak`.

Each run has a seed, which fixes its adapter, workers, options and faults. The moment at which a
signal lands within a step is up to the machine.
"""

import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import soak_pool
from absl import app, flags
from storage import servers

from resilient import testing
from resilient.store import run
from resilient.testing import Fault
from resilient.testing._run import Harness

FAULTS = flags.DEFINE_integer("faults", 300, "Go on until this many faults have fired.")
SEED = flags.DEFINE_integer("seed", 0, "The first run's seed.")
BUCKET = flags.DEFINE_bool("bucket", False, "Keep the run directories on MinIO.")
POOL = flags.DEFINE_bool("pool", False, "Strike the hosts of a pool on MinIO, and not workers.")
SCRIPTS = Path(__file__).resolve().parent / "scripts"
KILL = signal.SIGKILL
SAVE_PHASES = ["save", "write", "written", "commit", "committed", "prune"]
# The kinds that take many seconds to detect are drawn less often.
KINDS = {
    "SIGTERM": 6,
    "SIGTERM to the process group": 2,
    "SIGKILL": 9,
    "SIGKILL to two": 3,
    "SIGKILL to all": 2,
    "SIGKILL in start-up": 1,
    "SIGKILL in an agreement": 2,
    "SIGKILL in a save": 5,
    "SIGKILL in a rescue": 2,
    "SIGKILL at the exit": 1,
    "SIGSTOP": 1,
    "SIGSTOP at the exit": 1,
    "hung step": 1,
    "deadline in a stuck step": 1,
    "network cut": 1,
    "SIGKILL, then a damaged file": 2,
}


def loopback(state):
    subprocess.run(["ip", "link", "set", "lo", state], check=True)


def schedule(kind, rng, workers, step):
    """The faults, and the options that they need."""
    one, other = rng.sample(range(workers), 2)
    soon = {"delay": rng.uniform(0, 0.03)}
    kill = Fault(one, step, signal=KILL, **soon)
    match kind:
        case "SIGTERM" | "SIGTERM to the process group" | "network cut":
            return [Fault(one, step, **soon)], {}
        case "SIGKILL to two" | "SIGKILL to all":
            targets = range(workers) if "all" in kind else [one, other]
            return [Fault(one, step, signal=KILL, targets=targets, **soon)], {}
        case "SIGKILL in start-up":
            return [Fault(one, phase=rng.choice(["init", "build"]), signal=KILL, **soon)], {}
        case "SIGKILL in an agreement":
            return [Fault(other, step), Fault(one, phase="agree", signal=KILL)], {
                "rescue": "every_step"
            }
        case "SIGKILL in a save":
            phase = rng.choice(SAVE_PHASES)
            worker = one if phase in SAVE_PHASES[:3] else 0
            fault = Fault(worker, phase=phase, signal=KILL, delay=rng.choice([0, soon["delay"]]))
            return [fault], {"save_every_steps": 2}
        case "SIGKILL in a rescue":
            return [kill, Fault(other, phase="rescue", signal=KILL, **soon)], {}
        case "SIGKILL at the exit" | "SIGSTOP at the exit":
            # The notice brings the exit forward, so that the run has room for more faults.
            fault = Fault(one, phase="exit", signal=getattr(signal, kind.split()[0]))
            return [Fault(other, step)] * (rng.random() < 0.8) + [fault], {}
        case "SIGSTOP":
            return [Fault(one, step, signal=signal.SIGSTOP, **soon)], {}
        case "hung step":
            return [Fault(one, step, signal=None)], {"stall_timeout": 6}
        case "deadline in a stuck step":
            notice = Fault(one, step, targets=[other], **soon)
            return [Fault(one, step, signal=None), notice], {"grace_period": 4}
    return [kill], {}


class Attempt(Harness):
    kind = None
    fired = False

    def inject(self, fault):
        self.fired = True
        if self.kind == "network cut":
            loopback("down")
        elif self.kind == "SIGTERM to the process group":
            for worker in self.workers:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGTERM)
        else:
            super().inject(fault)


def damage(rng, directory):
    found = run.checkpoints(directory)
    if len(found) > 1:
        name = found[0].key(rng.choice(sorted(found[0].files)))
        content = bytearray(directory.read(name) or b".")
        content[rng.randrange(len(content))] ^= 2
        directory.delete(name)
        directory.create(name, rng.choice([content, content[: len(content) // 2], b""]))


def location(folder):
    return f"s3://{servers.BUCKET}/{folder.name}" if BUCKET.value else folder / "run"


def run_once(keras, workers, folder, options, kind=None, faults=()):
    if keras:
        switches = {"data": keras, "epochs": 24, "patient": 99, "options": options}
        argv = [SCRIPTS / "fit.py", json.dumps({**switches, "folder": str(folder)})]
    else:
        argv = [SCRIPTS / "toy.py", json.dumps({"steps": 96, **options})]
    attempt = Attempt([str(SCRIPTS / "with_child.py"), *map(str, argv)], workers)
    attempt.kind = kind
    attempt.plan(faults, location(folder), cold=False, timeout=120, on_step=None)
    attempt.attempt()
    loopback("up")
    result = attempt.result
    codes = result.attempts[0].exit_codes
    assert set(codes) <= {0, 143, -KILL}, f"exit codes {codes} after {kind}\n{result.output}"
    # On a busy machine, tracing alone can outlast the short limit that a hung step is given.
    excused = attempt.fired or "stall_timeout" in options
    assert excused or not any(codes), f"exit codes {codes} with no fault\n{result.output}"
    begun = [step for steps in result.attempts[0].steps for step in steps]
    return attempt.fired, not any(codes), begun


def soak(seed, scratch, lost):
    rng = random.Random(seed)
    keras = rng.choice(["indexed", "streamed", "dataset"]) if seed % 3 == 1 else None
    workers = rng.choice([2, 2, 2, 2, 4] if keras else [2, 2, 2, 3, 4])
    options = {
        "rescue": rng.choice([True, "every_step"]),
        "save_every_steps": rng.choice([None, 9]),
    }
    reference, folder = scratch / f"calm-{keras}-{workers}", scratch / str(seed)
    if not reference.exists():
        run_once(keras, workers, reference, {})
    directory = run.resolve(location(folder))
    finished, step, previous = False, 0, None
    while not finished:
        [kind] = rng.choices(list(KINDS), KINDS.values())
        faults, more = schedule(kind, rng, workers, step + rng.randrange(8))
        fired, finished, begun = run_once(keras, workers, folder, options | more, kind, faults)
        if "damaged" in kind and not finished:
            damage(rng, directory)
        step = max([c.step for c in run.checkpoints(directory)], default=0)
        if previous and begun:  # Only the next attempt shows which checkpoint was usable.
            before, index, last = previous
            lost[before][index] = max(last + 1 - min(begun), 0)
        if fired:
            lost[kind].append(0)
        if begun:
            previous = (kind, len(lost[kind]) - 1, max(begun)) if fired else None
    different = testing.differences(location(folder), location(reference))
    # A lost worker takes its share of the epoch's training metrics with it.
    metrics = (
        "metrics",
        "loss_tracker",
        "callbacks/History",
        "callbacks/CSVLogger",
        "logs",
        "checks",
    )
    different = [name for name in different if not any(part in name for part in metrics)]
    assert not different, f"these differ from the undisturbed run: {different}"
    return f"{'Keras, ' + keras if keras else 'Loop'}, {workers} workers"


def main(_):
    if subprocess.check_output(["ip", "address", "show", "up"]):  # A new one has nothing up.
        sys.exit("The soak cuts the network, so it needs a namespace of its own: use make soak.")
    os.environ["RESILIENT_CLOUD"] = "none"
    loopback("up")
    one_run, kinds = (soak_pool.soak, soak_pool.KINDS) if POOL.value else (soak, KINDS)
    lost, seed, start = collections.defaultdict(list), SEED.value, time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        if BUCKET.value and not POOL.value:
            os.environ.update(servers.s3_environment(stack.enter_context(servers.minio())))
        while (count := sum(map(len, lost.values()))) < FAULTS.value:
            try:
                print(
                    f"{count} faults so far; seed {seed}: {one_run(seed, Path(scratch), lost)}",
                    flush=True,
                )
            except Exception as error:
                again = f"--seed={seed} --faults=1" + " --bucket" * BUCKET.value
                again += " --pool" * POOL.value
                sys.exit(f'{error}\nFAILED. To repeat: make soak SOAK="{again}"')
            seed += 1
    print(f"\n{'fault':36}{'fired':>6}{'mean steps lost':>17}{'most':>6}")
    for kind in filter(lost.get, kinds):
        steps = lost[kind]
        print(f"{kind:36}{len(steps):6}{sum(steps) / len(steps):17.1f}{max(steps):6}")
    print(
        f"{count} faults in {seed - SEED.value} runs, {time.monotonic() - start:.0f} s: all exact"
    )


if __name__ == "__main__":
    app.run(main)
