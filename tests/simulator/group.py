"""The processes of one attempt, and the network between them."""

from collections import defaultdict

from greenlet import getcurrent

from resilient.protocol import events as on
from resilient.protocol import limits
from simulator.process import CollectiveError, Process


class Group:
    def __init__(self, world, number):
        self.world, self.number, self.size = world, number, world.scenario.workers
        self.processes = [Process(self, rank) for rank in range(self.size)]
        self.leader = self.processes[0]
        self.messages = 0
        # The leader's key-value store
        self.log, self._reports = [], defaultdict(dict)
        self._places = [0] * self.size  # in the log, of what each listens for
        self._listening = set(range(self.size))
        self._arrivals, self._blocked = defaultdict(set), []

    def _send(self, source, target, action, *arguments):
        world, self.messages = self.world, self.messages + 1
        delay = max(source.latency, target.latency) * (0.2 + world.rng.random())
        if source is not target:
            delay += max(source.cut_until - world.now, target.cut_until - world.now, 0)
        world.after(delay, target, action, *arguments)

    def announce(self, process, effect):
        self._send(process, self.leader, self._append, effect)

    def _append(self, effect):
        assert effect.place <= len(self.log), "a hole in the log"
        if effect.place == len(self.log):
            self.log.append(effect.message)
            for rank in sorted(self._listening):
                self._send(self.leader, self.processes[rank], self._hear, rank)
            self._listening.clear()

    def _hear(self, rank):
        process = self.processes[rank]
        self._places[rank] += 1
        process.handle(on.Heard(self.log[self._places[rank] - 1]))
        if self._places[rank] == len(self.log):
            self._listening.add(rank)
        elif self.leader.alive:
            self._send(self.leader, process, self._hear, rank)

    def tell(self, process, effect):
        self._send(process, self.leader, self._file, process.rank, effect)

    def _file(self, rank, effect):
        reports = self._reports[effect.topic, effect.number]
        reports[rank] = effect.report
        if len(reports) == self.size:
            self.leader.handle(on.Gathered(effect.topic, [reports[r] for r in range(self.size)]))

    # Signs of life

    def _watchers(self, process):
        others = [each for each in self.processes if each is not process]
        return others if process is self.leader else [self.processes[process.rank - 1]]

    def _lose(self, watcher, peer, is_lost):
        if watcher.watching and is_lost():
            watcher.handle(on.PeerLost(peer.rank))

    def ended(self, process):
        for watcher in self._watchers(process):
            pause = limits.HEALTH_INTERVAL * self.world.rng.random()
            self.world.after(pause, watcher, self._lose, watcher, process, lambda: True)
        self.wake_collectives()
        self.world.ended(process)

    def falls_silent(self, process):
        world, pause = self.world, limits.HEALTH + limits.HEALTH_INTERVAL * self.world.rng.random()

        def is_cut():
            return process.cut_until > world.now

        for watcher in self._watchers(process):
            world.after(
                pause, watcher, self._lose, watcher, process, lambda: process.frozen or is_cut()
            )
        if process is not self.leader:
            world.after(pause, process, self._lose, process, self.leader, is_cut)
        elif self.size > 1:
            world.after(pause, process, self._lose, process, self.processes[1], is_cut)

    # Collectives

    def all_reduce(self, process):
        """Returns once all have come. A failure is for good, as in TensorFlow."""
        process.check_collectives()
        if process.cut_until > self.world.now:
            process.sleep(min(process.cut_until - self.world.now, 10))
        arrived = self._arrivals[process.step]
        arrived.add(process.rank)
        if len(arrived) == self.size:
            self.wake_collectives()
        while len(arrived) < self.size:
            process.aborted |= not all(each.alive for each in self.processes)
            process.check_collectives()
            self._blocked.append(getcurrent())
            self.world.scheduler.switch()

    def wake_collectives(self):
        blocked, self._blocked = self._blocked, []
        for thread in blocked:
            self.world.after(0.001, thread.process, thread.switch)

    def reset(self):
        if self.size > 1:
            for process in self.processes:
                process.aborted = True
            self.wake_collectives()
            raise CollectiveError
