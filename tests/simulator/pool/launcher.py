"""One launcher: a production `Member` and `Pool`, with what carries out their effects."""

from greenlet import getcurrent, greenlet

from resilient.errors import OutageError
from resilient.protocol import limits
from resilient.protocol.membership import records as the
from resilient.protocol.membership.member import Member
from resilient.store.pool import Pool
from simulator.checks import Violation
from simulator.pool.workers import Workers


class Launcher:
    def __init__(self, world, address, flaw):
        self.world, self.flaw, rng = world, flaw, world.rng
        self.host = the.Host(address, f"{len(world.launchers):x}")
        self.member = Member(self.host, world.least, world.most)
        self.pool = Pool(Objects(self), self.host.token, self.sleep)
        self.alive, self.replaced, self.exit, self.workers = True, False, None, None
        self.frozen_until = self.cut_until = self.apart_until = self.deaf_until = 0.0
        self.outage_ends, self.latency, self.said = 0.0, 0.001, []
        self._offset, self._rate = rng.uniform(10, 1e6), rng.uniform(0.999, 1.001)
        world.after(rng.random() * world.tick, self, self._tick)
        world.after(rng.uniform(3, 5), self, self.handle, the.Ready())

    def __repr__(self):
        return f"{self.host.address}/{self.host.token}"

    @property
    def epoch(self):
        return self.member._view.epoch

    @property
    def reaches_storage(self):
        return self.world.now >= max(self.world.outage_ends, self.outage_ends, self.cut_until)

    def _tick(self):
        self.handle(the.Tick())
        self.world.after(self.world.tick, self, self._tick)

    def handle(self, event):
        for effect in self.member.handle(event, self._offset + self._rate * self.world.now):
            if not isinstance(effect, the.Send | the.Look):
                self.world.note(self, effect)
            self._carry_out(effect)

    def _carry_out(self, effect):
        match effect:
            case the.Send():
                self.world.send(self, effect.address, effect.message)
            case the.Look() | the.Create():
                self.world.after(0, self, lambda: greenlet(self._work).switch(effect))
            case the.Start():
                if self.workers:
                    raise Violation(f"{self} starts workers while it has others")
                self.workers = Workers(self, effect.epoch)
            case the.Pause() if self.workers:
                self.workers.group.stop_within(0)
            case the.CallOff() if self.workers:
                self.workers.call_off(effect.lost)
            case the.Say():
                self.said.append(effect.text)
            case the.Exit():
                self.exit = effect
                self.die()

    def _work(self, job):
        try:
            seen = self.pool.run(job)
        except OutageError:
            seen = the.Seen(job, failure="no answer")
        self.world.after(0, self, self.handle, seen)

    def sleep(self, seconds):
        self.world.after(seconds, self, getcurrent().switch)
        getcurrent().parent.switch()

    def notice(self, grace):
        self.world.after(0, self, self.handle, the.Leaving())
        if self.workers:
            self.workers.group.stop_within(grace)

    def die(self):
        """Its connections close, and whoever dials again is refused."""
        if not self.alive:
            return
        world, self.alive, self.workers = self.world, False, None
        head = self.epoch.head
        for other in world.live:
            linked = self.host == other.epoch.head or other.host == head
            if linked and world.reaches(self, other):
                world.after(limits.TICK, other, other.handle, the.Gone(self.host.address))


class Objects:
    """Counts the requests that the driver for buckets would make."""

    def __init__(self, launcher):
        self._launcher, self._world = launcher, launcher.world

    def _request(self, kind, name):
        launcher, world = self._launcher, self._world
        limit = world.now + limits.STORAGE_AT_START
        while not launcher.reaches_storage:
            if world.now > limit:
                raise OutageError
            launcher.sleep(0.5)
        world.requests.append((world.now, kind, name))
        launcher.sleep(world.rng.uniform(0.01, 0.05))

    def list(self, prefix):
        self._request("read", prefix)
        return sorted(name for name in self._world.objects if name.startswith(prefix))

    def read(self, name, most):
        self._request("read", name)
        self._request("read", name)  # for the whole of it, or to make sure that it is missing
        return self._world.objects.get(name)

    def create(self, name, content, durable=True):
        world = self._world
        try:
            self._request("write", name)
        except OutageError:
            if world.rng.random() < 0.5:  # A call that was given up may still land.
                world.after(world.rng.random() * 20, None, world.objects.setdefault, name, content)
            raise
        if world.tear_next and name.startswith("epoch/") and name not in world.objects:
            world.tear_next, world.objects[name] = False, content[:5]
            world.note("world", f"{name} is torn")
            world.after(0, None, world.kill, self._launcher, 5)
            self._launcher.sleep(1)
        if name not in world.objects:
            world.objects[name] = content
            self._launcher.sleep(0.01)  # It may die before it learns that it has won.
            return True
        return self.read(name, None) == content

    def delete(self, *names):
        for name in names:
            self._request("write", name)
            self._world.objects.pop(name, None)
