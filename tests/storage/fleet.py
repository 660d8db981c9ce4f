"""A pool on machines of its own, and what must hold for it whatever happens to them."""

import itertools
import json
import time
from pathlib import Path

from resilient import testing
from resilient.store import journal, run
from resilient.store.pool import Pool

from . import machines, servers

SCRIPT = machines.ROOT / "tests/scripts/pooled.py"


class Fleet:
    # What may differ in a fit, as a lost worker takes its share of the epoch's metrics with it.
    METRICS = "model/loss_tracker", "logs", "callbacks/History"

    def __init__(self, network, *flags, **switches):
        self.network, self._flags, self._switches = network, flags, switches
        self.directory, self._url = (f"s3://{servers.BUCKET}/{name}" for name in ("run", "pool"))
        self._pool = Pool(run.resolve(self._url), "")
        self._ended = []  # the machines whose launchers are meant to end

    def start(self, machine=None):
        """Starts a launcher on a new machine, or again on an old one."""
        if machine:
            self._ended.remove(machine)
        arguments = json.dumps({"directory": self.directory, **self._switches})
        machine = machine or self.network.add()
        return machine.boot(f"--pool={self._url}", *self._flags, SCRIPT, arguments)

    def kill(self, *victims):
        self._ended += victims
        for machine in victims:
            machine.kill()

    def notice(self, *victims):
        self._ended += victims
        for machine in victims:
            machine.notice()

    def events(self, *kinds):
        return [e for e in journal.read(run.resolve(self.directory)) if e["event"] in kinds]

    def steps(self):
        """Worker 0's. One that was frozen may note its last step late, and that is left out."""
        steps = self.network.steps()
        first = {step.process: step for step in reversed(steps)}
        last = {step.process: step for step in steps}
        return steps[:1] + [
            step
            for before, step in itertools.pairwise(steps)
            if step != last[step.process] or first[before.process] <= first[step.process]
        ]

    def strikes(self, machine):
        counts = self._pool.newest(0).strikes.items()
        return sum(count for address, count in counts if address.startswith(f"{machine.address}:"))

    def wait_until(self, condition, what, seconds=180):
        limit = time.monotonic() + seconds
        while not (result := condition()):
            for machine in self.network.machines:
                ended = machine not in self._ended and machine.code is not None
                assert not ended, f"{machine} ended with code {machine.code} before {what}"
            assert time.monotonic() < limit, f"waited in vain until {what}"
            time.sleep(0.2)
        return result

    def group(self):
        """The machines that the newest epoch tells to train, the leader's first."""
        epoch = self._pool.newest(0)
        known = {machine.address: machine for machine in self.network.machines}
        hosts = epoch.hosts if epoch and epoch.trains else ()
        return [known[host.address.rpartition(":")[0]] for host in hosts]

    def await_training(self, *expected, steps=3):
        """Waits until just these machines are the group, and it has taken steps. Gives `group`."""
        since = time.time()

        def trains():
            nonlocal since
            if set(group := self.group()) != set(expected):
                since = time.time()
                return None
            leaders = group[0].folder / "steps-0"
            new = [s for s in self.steps() if s.time > since and s.process[0] == leaders]
            if len(new) < steps or new[-steps].process != new[-1].process:
                return None
            began = next(s.time for s in self.steps() if s.process == new[-1].process)
            in_journal = any(event["time"] >= round(began, 3) for event in self.events("train"))
            return group if in_journal else None

        return self.wait_until(trains, f"{expected} train")

    def await_exit(self, code, *which):
        self.wait_until(lambda: all(m.code is not None for m in which), f"{which} end")
        assert [machine.code for machine in which] == [code] * len(which)

    def finish(self):
        live = [machine for machine in self.network.machines if machine not in self._ended]
        self._ended += live
        for machine in live:
            (machine.folder / "hurry").touch()
        self.await_exit(0, *live)

    def steps_redone(self, since=0.0):
        """By groups that took their first step after that time."""
        pairs = itertools.pairwise(self.steps())
        return sum(a.number + 1 - b.number for a, b in pairs if b.time > since)

    def assert_one_group_at_a_time(self):
        """No attempt commits once a later one has begun, and no two take steps in turns."""
        events = sorted(self.events("start", "save"), key=lambda event: event["time"])
        for earlier, later in itertools.pairwise(events):
            assert earlier["attempt"] <= later["attempt"], (earlier, later)
        turns = [key for key, _ in itertools.groupby(s.process for s in self.steps())]
        assert len(turns) == len(set(turns)), turns

    def undisturbed(self, workers):
        """Runs the script on this machine, in the working folder. Gives the run directory."""
        Path("hurry").touch()
        switches = {**self._switches, "directory": "calm"}
        result = testing.run(SCRIPT, [json.dumps(switches)], workers=workers)
        assert result.exit_code == 0, result.output
        return "calm"
