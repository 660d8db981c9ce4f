"""The clock, the network and the storage of one pool, and the faults that befall them."""

import collections
import heapq
import itertools
import random
from dataclasses import dataclass

from resilient.protocol.membership.records import Gone
from simulator.pool.launcher import Launcher
from simulator.pool.workers import Run

KINDS = [
    "notice",
    "crash",
    "crash of all",
    "crash of a worker",
    "freeze",
    "pause",
    "cut",  # from all else
    "split",  # into two sides, which both reach the storage
    "deafness",  # It is heard, but hears nobody.
    "delay",
    "outage",
    "outage for one",
    "torn epoch",
    "newcomer",
    "crashing newcomer",
    "broken newcomer",
    "unreachable newcomer",  # Its launcher is heard, but not its workers.
    "unreachable workers",  # the same, for a host that has trained
    "bug",
]


@dataclass
class Fault:
    kind: str
    time: float
    victims: tuple[int, ...] = (0,)  # places among the live launchers, with the head first
    seconds: float = 20.0  # until it is over, or a lost host is replaced


class World:
    def __init__(self, hosts, least, most, faults=(), *, seed=0, tick=0.2):
        self.hosts, self.least, self.most, self.tick = hosts, least, most, tick
        self.rng, self.now, self.trace = random.Random(seed), 0.0, []
        self.objects, self.outage_ends, self.tear_next = {}, 0.0, False
        self.launchers, self.at_address, self.fired = [], {}, []
        self.messages, self.requests = [], []  # the times; of requests, with the kind and name
        self.run = Run(self)
        self._queue, self._serials = [], itertools.count()
        self._last_arrival = collections.defaultdict(float)
        for _ in range(hosts):
            self.after(self.rng.random(), None, self.add)
        for fault in faults:
            self.after(fault.time, None, self.inject, fault)

    def after(self, seconds, launcher, action, *arguments):
        """A frozen `launcher` does it when it thaws, and a dead one never."""
        entry = self.now + seconds, next(self._serials), launcher, action, arguments
        heapq.heappush(self._queue, entry)

    def until(self, time, done=lambda: False):
        while self._queue and self._queue[0][0] <= time:
            self.now, _, launcher, action, arguments = heapq.heappop(self._queue)
            if launcher is None or (launcher.alive and self.now >= launcher.frozen_until):
                action(*arguments)
            elif launcher.alive and launcher.frozen_until < float("inf"):
                self.after(launcher.frozen_until - self.now, launcher, action, *arguments)
            if done():
                return True
        self.now = time
        return False

    def note(self, who, text):
        self.trace.append((self.now, who, text))

    def add(self, address=None, flaw=None):
        launcher = Launcher(self, address or f"h{len(self.launchers)}:1", flaw)
        self.launchers.append(launcher)
        self.at_address[launcher.host.address] = launcher
        return launcher

    @property
    def live(self):
        return [each for each in self.launchers if each.alive and each.frozen_until < float("inf")]

    def reaches(self, source, target):
        if self.now < max(source.cut_until, target.cut_until, target.deaf_until):
            return False
        return (self.now < source.apart_until) == (self.now < target.apart_until)

    def send(self, source, address, message):
        self.messages.append(self.now)
        target = self.at_address[address]
        if self.reaches(source, target):
            delay = (source.latency + target.latency) * self.rng.uniform(0.5, 1.5)
            # A connection keeps its messages in order.
            arrival = max(self.now + delay, self._last_arrival[source, target])
            self._last_arrival[source, target] = arrival + 1e-9
            if target.alive:
                self.after(arrival - self.now, target, target.handle, message)
            else:
                self.after(arrival - self.now, source, source.handle, Gone(address))

    def inject(self, fault):
        head = max((each.epoch for each in self.launchers), key=lambda epoch: epoch.number).hosts
        places = {host: place for place, host in enumerate(head)}
        live = sorted(self.live, key=lambda each: places.get(each.host, len(places)))
        victims = list(
            {id(v): v for v in (live[n % len(live)] for n in fault.victims if live)}.values()
        )
        self.fired.append((fault, self.now, victims))
        self.note("world", f"FAULT {fault} on {victims}")
        end = self.now + fault.seconds
        match fault.kind:
            case "outage":
                self.outage_ends = max(self.outage_ends, end)
            case "torn epoch":
                self.tear_next = True
            case "bug":
                self.run.has_bug = True
            case "newcomer" | "crashing newcomer" | "broken newcomer" | "unreachable newcomer":
                for _ in fault.victims:
                    self.after(self.rng.random(), None, self.add, None, fault.kind.split()[0])
            case _:
                for victim in live if fault.kind == "crash of all" else victims:
                    self._strike(victim, fault, end)

    def _strike(self, victim, fault, end):
        match fault.kind:
            case "notice":
                victim.notice(grace=self.rng.choice([0, 5]))
                self.after(30, None, self.kill, victim, max(fault.seconds - 30, 0))
            case "crash" | "crash of all":
                self.kill(victim, fault.seconds)
            case "crash of a worker":
                if victim.workers:
                    victim.workers.end(crashed=True)
            case "unreachable workers":
                victim.flaw = "unreachable"
                self.after(fault.seconds, None, setattr, victim, "flaw", None)
            case "freeze":
                victim.frozen_until = float("inf")
                self.after(fault.seconds, None, self.add)
            case "pause":
                victim.frozen_until = max(victim.frozen_until, end)
            case "cut":
                victim.cut_until = max(victim.cut_until, end)
            case "split":
                victim.apart_until = max(victim.apart_until, end)
            case "deafness":
                victim.deaf_until = max(victim.deaf_until, end)
            case "outage for one":
                victim.outage_ends = max(victim.outage_ends, end)
            case "delay":
                victim.latency = self.rng.choice([0.2, 1, 3])
                self.after(fault.seconds, None, setattr, victim, "latency", 0.001)

    def kill(self, victim, back_after):
        """Its successor has the same address, or is another machine."""
        victim.die()
        if not victim.replaced:
            victim.replaced = True
            address = self.rng.choice([victim.host.address, None])
            flaw = None if victim.flaw == "unreachable" else victim.flaw
            self.after(back_after, None, self.add, address, flaw)
