"""The clock, the faults and the restarts of one run."""

import heapq
import itertools
import random

from greenlet import getcurrent

from resilient.protocol import events as on
from simulator.checks import Checks, Violation
from simulator.group import Group


class World:
    def __init__(self, scenario, *, traced=False):
        self.scenario, self.rng = scenario, random.Random(scenario.seed)
        self.now, self.events, self.serials = 0.0, 0, itertools.count()
        self.trace = [] if traced else None
        self.scheduler = getcurrent()
        self.objects, self.leases = {}, {}
        self.outage_ends, self.full = 0.0, False
        self.fired = []  # (fault, time)
        self.checks = Checks(self)
        self._queue = []
        self._faults = sorted(scenario.faults, key=lambda fault: -fault.after)
        self._over = False
        self.groups = [Group(self, 1)]

    def at(self, time, process, action, *arguments):
        self.after(time - self.now, process, action, *arguments)

    def after(self, seconds, process, action, *arguments, counts=True):
        """Schedules `action`. A frozen `process` does it when it thaws, and a dead one never."""
        entry = self.now + seconds, next(self.serials), process, action, arguments, counts
        heapq.heappush(self._queue, entry)

    def run(self):
        queue, faults, checks = self._queue, self._faults, self.checks
        try:
            while queue and not self._over:
                while faults and faults[-1].after <= self.events:
                    self.inject(faults.pop())
                self.now, _, process, action, arguments, counts = heapq.heappop(queue)
                if self.now > checks.latest_end:
                    break
                if process is None or (process.alive and not process.frozen):
                    self.events += counts
                    action(*arguments)
                elif process.alive:
                    process.backlog.append((action, arguments, counts))
            checks.at_end()
        finally:
            for process in (each for group in self.groups for each in group.processes):
                process.alive = False
                for thread in filter(None, process.threads):
                    thread.throw()
        return self

    def create(self, name, content):
        if name not in self.objects:
            self.objects[name] = content
            self.checks.created(name)
        return self.objects[name] == content

    def delete(self, name):
        if self.objects.pop(name, None) is not None:
            self.checks.deleted(name)

    def ended(self, process=None):
        """Starts the next attempt when each worker of this one has ended or is frozen."""
        group = self.groups[-1]
        if all(each.frozen or not each.alive for each in group.processes):
            if len(self.groups) < self.scenario.attempts:
                self.full = False
                self.groups.append(Group(self, group.number + 1))
                self.checks.allow_time()
            else:
                everyone = (each for group in self.groups for each in group.processes)
                self._over = not any(each.alive and each.frozen != "for good" for each in everyone)

    def inject(self, fault):
        group = self.groups[-1]
        victim = group.processes[fault.rank]
        if not victim.alive or victim.frozen:
            return
        self.fired.append((fault, self.now))
        self.checks.allow_time(fault.seconds)
        if self.trace is not None:
            self.trace.append((self.now, victim, f"FAULT {fault}"))
        match fault.kind:
            case "notice":
                victim.handle(on.Notice("SIGTERM", None, victim.clock(), 15))
                self.after(fault.seconds, None, victim.end, -9)
            case "crash":
                victim.end(-9)
            case "freeze" | "pause":
                self._freeze(victim, None if fault.kind == "freeze" else fault.seconds)
            case "straggle":
                for process in group.processes:
                    self._freeze(process, self.rng.random() * 3 * self.scenario.step_seconds + 0.5)
            case "cut":
                victim.cut_until = self.now + fault.seconds
                group.falls_silent(victim)
            case "delay":
                victim.latency = fault.seconds / 20
            case "hang" | "bug" | "reset":
                victim.next_step = fault.kind
            case "outage":
                self.outage_ends = self.now + fault.seconds
            case "full":
                self.full = True

    def _freeze(self, process, seconds):
        process.frozen = "for a while" if seconds else "for good"
        process.group.falls_silent(process)
        if seconds:
            self.after(seconds, None, self._thaw, process)
        self.ended()

    def _thaw(self, process):
        process.frozen, backlog, process.backlog = False, process.backlog, []
        for action, arguments, counts in backlog:
            self.after(0, process, action, *arguments, counts=counts)


def check(scenario):
    """Runs it. If anything is wrong, raises `Violation` with the seed and the trace."""
    try:
        return World(scenario).run()
    except Exception as error:
        again = World(scenario, traced=True)
        try:
            again.run()
        except Exception as same:
            lines = [f"{time:9.3f} {process}: {text:.400}" for time, process, text in again.trace]
            story = "\n".join([*lines, str(scenario)])
            raise Violation(f"{story}\nSeed {scenario.seed}: {same!r}") from error
        raise Violation(f"Seed {scenario.seed} fails only now and then: {error!r}") from error
