"""One worker's process: a script, and what the engine would do. Its threads are greenlets."""

import numpy as np
from greenlet import GreenletExit, getcurrent, greenlet

from resilient.engine import restoring
from resilient.errors import OutageError, ResilientError
from resilient.protocol import effects as do
from resilient.protocol import events as on
from resilient.protocol.messages import Cause, Failure, History, Taken
from resilient.protocol.states import State
from resilient.protocol.worker import Worker
from resilient.store.arrays import Array, Role, Snapshot
from resilient.store.attempt import Attempt
from resilient.store.rescue import Rescuer
from resilient.store.saving import Saver
from simulator.storage import Objects

_EXIT_SECONDS = 1.0


class CollectiveError(Exception):
    pass


class Bug(Exception):
    pass


class Ended(BaseException):
    pass


def own_value(rank, step):
    return 1000 * (rank + 1) + step


class Process:
    def __init__(self, group, rank):
        self.group, self.world, self.rank, self.size = group, group.world, rank, group.size
        self.scenario, rng = self.world.scenario, self.world.rng
        self.alive, self.frozen, self.code = True, False, None
        self.backlog = []  # what came while it was frozen
        self.cut_until, self.latency = 0.0, self.scenario.latency
        self.watching, self.aborted = True, False
        self.next_step = None  # a fault that waits for it: "hang", "bug" or "reset"
        self.outage_seen, self.outage_seconds = -9.0, 0.0
        self.steps_begun = 0
        self.reason = None  # that of the journal's "exit"
        # The two halves of a step each add 1, with the collective in between.
        self.first_half = self.second_half = 0
        self._offset, self._rate = rng.uniform(0, 1e6), rng.uniform(0.995, 1.005)
        self.worker = Worker(rank, self.size, self.scenario.settings, self.clock())
        self.objects = Objects(self, lambda: self.worker.storage_patience(self.clock()))
        self.threads, self._replies, self._waiting = [], [], None
        self._urgent, self._busy_at = False, self.world.now
        self.world.after(rng.random() / 10, self, self._start, self._run)
        self.world.after(0.1, self, self._tick, counts=False)

    def __str__(self):
        return f"worker {self.group.number}.{self.rank}"

    def clock(self):
        return self._offset + self._rate * self.world.now

    # The engine

    def handle(self, event):
        world, worker = self.world, self.worker
        effects = worker.handle(event, self._offset + self._rate * world.now)
        if effects or type(event) is not on.Tick:
            self._busy_at = world.now
            if world.trace is not None:
                world.trace.append((world.now, self, f"{event} -> {worker.state.name} {effects}"))
            for effect in effects:
                self._carry_out(effect)

    def _carry_out(self, effect):
        match effect:
            case do.Reply():
                self._replies.append(effect)
                if thread := self._waiting:
                    self._waiting = None
                    self.world.after(0.0001, self, thread.switch)
            case do.Tell():
                self.group.tell(self, effect)
            case do.Announce():
                self.group.announce(self, effect)
            case do.Job():
                self.world.after(0.0001, self, self._start, self._work, effect)
            case do.Hurry():
                self._urgent = effect.urgent
                self._saver.run(effect)
            case do.Record(event="exit"):
                self.reason = effect.fields["reason"]
            case do.StopWatching():
                self.watching = False
            case do.AbortCollectives():
                self.aborted = True
                self.group.wake_collectives()
            case do.Exit():
                self.end(effect.code)

    def _tick(self):
        world = self.world
        self.handle(on.Tick(world.now - self.outage_seen < 1, self.outage_seconds))
        if self.worker.state is not State.ENDED:
            # Slower than the engine's, to save time, and slower still in a long silence.
            pause = min(max(self.scenario.step_seconds / 2, 0.05), 0.5)
            if self.worker.state is not State.TRAINING:
                pause = 0.25
            idle = world.now - self._busy_at
            world.after(pause if idle < 30 else idle / 4, self, self._tick, counts=False)

    def _work(self, job):
        result = None
        try:
            if isinstance(job, do.SaveJob):
                result = self._saver.run(job)
            elif isinstance(job, do.RescueJob):
                self._urgent = True
                result = self._rescuer.run(job)
        except ResilientError as error:
            self.handle(on.Broke(self._failure(error), job))
        else:
            self.handle(on.Done(job, result, self.outage_seconds))

    def _failure(self, error):
        causes = {CollectiveError: Cause.LOST, OutageError: Cause.OUTAGE}
        return Failure(causes.get(type(error), Cause.ERROR), self.rank, repr(error))

    def _call(self, call):
        while True:
            self.handle(call)
            if not self._replies:
                self._waiting = getcurrent()
                self.world.scheduler.switch()
            reply = self._replies.pop()
            if isinstance(reply, do.TakeCopy):
                self.check_collectives()
                call = on.Copied(self._snapshot(), 24, True, 0.0005)
            elif isinstance(reply, do.End):
                raise Ended(reply.failure)
            elif reply.stop:
                call = on.Leave(on.Reason.PREEMPTED)
            else:
                return reply

    def share(self, fact):
        return self._call(on.Share(fact)).facts

    def check_collectives(self):
        if self.aborted:
            raise CollectiveError

    def abandon(self):
        self.check_collectives()
        self._call(on.Leave(on.Reason.ABANDONED))

    def _snapshot(self):
        arrays = {
            "halves": Array.of(np.array([self.first_half, self.second_half]), Role.MIRRORED),
            "own": Array.of(np.array([own_value(self.rank, self.second_half)])),
        }
        return Snapshot(self.step, arrays, {"position": {}})

    # The script

    def _run(self):
        try:
            try:
                self._restore()
                self._train()
            except (CollectiveError, Bug, ResilientError) as error:
                doubt = on.Doubt.COLLECTIVE if isinstance(error, CollectiveError) else None
                self._call(on.Raised(self._failure(error), doubt))
        except Ended as ended:
            [failure] = ended.args
            restart = failure.restart if failure else self.reason is on.Reason.PREEMPTED
            self.world.after(_EXIT_SECONDS, self, self.end, 143 if restart else int(bool(failure)))

    def _restore(self):
        attempt = None if self.rank else Attempt.begin(self.objects)
        [taken] = self.share(attempt and Taken(attempt.number, attempt.token, History()))
        attempt = attempt or Attempt(self.objects, taken.attempt, taken.token)
        self._saver = Saver(attempt, self.rank, self.size)
        self._rescuer = Rescuer(attempt, self.rank, self.size)
        found = restoring.newest_usable(self, self.objects)
        self.step = self.steps_begun = found.snapshot.step if found else 0
        self.world.checks.restored(self)
        if found:
            self.first_half, self.second_half = found.snapshot.arrays["halves"].value().tolist()
            self._call(on.Restored(self.step, {}, False, frozenset(found.manifest.drifting)))
        else:
            self._call(on.Restored(0, None, True))

    def _train(self):
        scenario = self.scenario
        if self.step < scenario.steps:
            self._call(on.Boundary(self.step, {}))
        while self.step < scenario.steps:
            self._call(on.StepBegan())
            try:
                self._take_step()
            except (CollectiveError, Bug) as error:
                if scenario.catches == "for":
                    self.abandon()
                if scenario.catches == "nothing" or isinstance(error, Bug):
                    raise
            self.step += 1
            self.world.checks.stepped(self)
            labelled, hold = scenario.is_labelled(self.step), scenario.is_labelled(self.step + 1)
            self._call(on.Boundary(self.step, {}, self.step == scenario.steps, labelled, hold))
        if scenario.export_seconds and not self.rank:
            self.sleep(scenario.export_seconds)
        self._call(on.Leave(on.Reason.FINISHED))

    def _take_step(self):
        seconds, period = self.scenario.step_seconds, self.scenario.period
        self.steps_begun += 1
        self.first_half += 1
        self.sleep(seconds * self.world.rng.uniform(0.6, 0.8))
        fault, self.next_step = self.next_step, None
        if fault == "reset":
            self.group.reset()
        if fault == "bug":
            raise Bug
        if self.step % period == period - 1 and self.size > 1:
            self.group.all_reduce(self)
        self.second_half += 1
        self.sleep(1e9 if fault == "hang" else seconds * 0.2 * self.world.rng.random())

    def write_data(self, name):
        """Takes as long as a worker's part of a save does, or all parts for a rescue's writer."""
        scenario, rescuing = self.scenario, self.worker.state is State.RESCUING
        everything = rescuing and "-common" in name
        left = self.size if everything else float(self.size == 1 or "-own" in name)
        while left > 0:
            whole = scenario.urgent_seconds if self._urgent else scenario.gentle_seconds
            seconds = left * whole if self._urgent else min(left * whole, 0.5)
            self.sleep(seconds)
            left -= seconds / whole + 1e-9

    # Threads

    def _start(self, action, *arguments):
        thread = greenlet(action, self.world.scheduler)
        thread.process = self
        self.threads.append(thread)
        thread.switch(*arguments)

    def sleep(self, seconds):
        if not self.alive:  # The thread is being disposed of.
            raise GreenletExit
        self.world.after(seconds, self, getcurrent().switch)
        self.world.scheduler.switch()

    def end(self, code):
        if self.alive:
            self.alive, self.code = False, code
            self.group.ended(self)
