"""A model of the workers. They meet, train, and end much as real ones do."""

import math

from resilient.protocol import limits
from resilient.protocol.membership.records import Ended, Result, Trained
from simulator.checks import Violation

RESTART, SAVE = 2.0, 0.5
_POLL = 0.25


class Run:
    def __init__(self, world):
        self.world, self.groups = world, {}  # by epoch
        self.has_bug = self.may_finish = self.finished = False
        self.step = self.rescues = 0

    @property
    def trained(self):
        return [group for group in self.groups.values() if group.began]

    @property
    def training(self):
        return next((g for g in reversed(self.trained) if g.is_whole and not g.over), None)


class Group:
    def __init__(self, world, epoch):
        if not world.least <= len(set(epoch.hosts)) == len(epoch.hosts) <= world.most:
            raise Violation(f"a group has the hosts {epoch.hosts}")
        self.world, self.epoch, self.parts = world, epoch, []
        self.formed, self.began, self.over = world.now, None, False
        self._met = self._broken = self._stop_at = math.inf
        world.after(_POLL, None, self._poll)

    @property
    def is_whole(self):
        world, launchers = self.world, [part.launcher for part in self.parts]
        return len(launchers) == len(self.epoch.hosts) and all(
            part.runs
            and not part.is_ending
            and world.now >= part.launcher.frozen_until
            and (part is self.parts[0] or world.reaches(launchers[0], part.launcher))
            and (part is self.parts[0] or world.reaches(part.launcher, launchers[0]))
            for part in self.parts
        )

    def stop_within(self, seconds):
        self._stop_at = min(self._stop_at, self.world.now + seconds)

    def _poll(self):
        world, run = self.world, self.world.run
        if self.over or not any(part.runs for part in self.parts):
            return
        world.after(_POLL, None, self._poll)
        if not self.is_whole:
            self._broken = min(self._broken, world.now)
            ended = not all(part.runs for part in self.parts)
            if self.began and (ended or world.now > self._broken + limits.HEALTH):
                for part in self.parts:
                    part.rescue()
            return
        self._broken, self._met = math.inf, min(self._met, world.now)
        if not all(part.launcher.reaches_storage for part in self.parts):
            return
        hidden = [part.launcher.host for part in self.parts if part.launcher.flaw == "unreachable"]
        if hidden and len(self.parts) > 1:
            if world.now > self._met + limits.HEALTH:
                self._end_all(missed=self.epoch.hosts.index(hidden[0]))
        elif not self.began and world.now > self._met + RESTART:
            self._begin()
        elif self.began and any(g.epoch.number > self.epoch.number for g in run.trained):
            self._end_all(error=1)  # It finds a newer attempt in the run directory.
        elif self.began and run.has_bug:
            self._end_all(error=7)
        elif self.began and (run.may_finish or world.now > self._stop_at):
            run.step += 1
            run.finished |= run.may_finish
            self._end_all(finished=run.may_finish, progress=True, step=run.step)

    def _begin(self):
        world, run = self.world, self.world.run
        if any(group.epoch.number > self.epoch.number for group in run.trained):
            return self._end_all(error=1)
        if run.has_bug:
            return self._end_all(error=7)
        if earlier := run.training:
            # Only the run directory's own rule stops a group whose head could give no sign of life.
            head = next(each for each in world.launchers if each.host == earlier.epoch.head)
            silent = max(head.frozen_until, head.outage_ends, head.cut_until, world.outage_ends)
            if silent < earlier.formed and earlier.formed < world.now - 2 * limits.SILENCE:
                raise Violation(f"groups {earlier.epoch.number} and {self.epoch.number} both train")
        self.began = world.now
        world.note("world", f"group {self.epoch.number} trains on {len(self.parts)} hosts")
        for part in self.parts:
            world.after(0, part.launcher, part.launcher.handle, Trained())

    def _end_all(self, **result):
        self.over = True
        for part in self.parts:
            part.end(SAVE + self.world.rng.random() / 2, **result)


class Workers:
    """Those of one host."""

    def __init__(self, launcher, epoch):
        self.launcher, self._world, self.is_ending = launcher, launcher.world, False
        groups = self._world.run.groups
        self.group = groups[epoch.number] = groups.get(epoch.number) or Group(self._world, epoch)
        if self.group.epoch != epoch:
            raise Violation(f"hosts disagree on epoch {epoch.number}")
        self.group.parts.append(self)
        if launcher.flaw == "crashing":
            self.end(1, crashed=True)
        elif launcher.flaw == "broken":
            self.end(1, error=3)

    @property
    def runs(self):
        return self.launcher.workers is self

    def call_off(self, lost):
        if lost is not None and self.group.epoch.hosts[lost] == self.launcher.host:
            raise Violation(f"{self.launcher} tells its workers that they are lost")
        if not self.group.began:
            self.end(limits.NOT_IN_LOOP)
        elif lost is not None:
            self.rescue()

    def rescue(self):
        run = self._world.run
        if not self.is_ending:
            run.rescues += 1
            run.step += 1
            self.end(SAVE, progress=True, step=run.step)

    def end(self, seconds=0, **result):
        def ended():
            if self.runs:
                self.launcher.workers = None
                self.launcher.handle(Ended(Result(**result)))

        if not self.is_ending:
            self.is_ending = True
            self._world.after(seconds, self.launcher, ended)
