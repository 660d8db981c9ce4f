"""A launcher's whole life in a pool, as one state machine.

`Member.handle` takes an event and the time, and gives the effects to carry out. A launcher drives
it with real sockets and storage, and the simulator in the tests drives many with scripted ones.
"""

import math

from resilient.protocol import limits
from resilient.protocol.membership import records as the
from resilient.protocol.membership.head import Head, turn
from resilient.protocol.membership.records import Epoch, Host, Phase
from resilient.protocol.membership.strikes import seconds_out
from resilient.protocol.membership.view import View, named


class Member:
    def __init__(self, me: Host, least: int, most: int) -> None:
        """A group has from `least` to `most` hosts."""
        self._view = View(me, least, most)
        self._head: Head | None = None  # if that is this host
        self._exited = False
        self._leave_at = math.inf
        self._said = "", 0.0  # what this host last said that it waits for, and when
        # The storage
        self._jobs: set[type] = set()  # under way
        self._failing: dict[type, float] = {}  # since when, in this epoch
        self._next_look = self._next_create = 0.0
        self._pool_sign: tuple[int, str] | None = None  # what the last look saw
        self._still_since = math.inf  # since when looks have seen the same
        self._patience = limits.VACANT
        # The head, if that is another host
        self._heard = 0.0
        self._gone_at = math.inf
        self._present = 0
        self._sent: the.Status | None = None
        self._next_status = 0.0

    def handle(self, event: the.Event, now: float) -> list[the.Effect]:
        view = self._view
        view.now = now
        if not self._exited:
            self._happened(event)
        if not (self._exited or self._head):
            self._report()
        effects, view.effects = view.effects, []
        return effects

    def _happened(self, event: the.Event) -> None:
        view = self._view
        match event:
            case the.Tick():
                self._tick()
            case the.Status() if self._head:
                self._head.hear(event)
            case the.Word():
                self._hear(event)
            case the.Gone() if self._head:
                self._head.gone(event.address)
            case the.Gone() if view.epoch.head and view.epoch.head.address == event.address:
                self._gone_at = min(self._gone_at, view.now)
                self._watch_head()
            case the.Seen():
                self._see(event)
            case the.Ready():
                view.update(phase=Phase.IDLE)
                self._next_look = 0.0
            case the.Trained():
                view.update(phase=Phase.TRAINING, trained_in=view.status.group)
                view.training_since = view.now
            case the.Ended():
                view.update(phase=Phase.IDLE, result=event.result)
            case the.Leaving():
                view.update(leaving=True)

    def _tick(self) -> None:
        view = self._view
        if not self._head:
            self._watch_head()
        else:
            if epoch := self._head.tick():
                self._create(epoch)
            self._say_waiting(self._head.waiting)
            self._look(limits.BEAT, beat=self._head.has_enough)
        if view.status.leaving and not view.status.has_workers:
            # It stays to hand over, or to learn whether its result was the run's end.
            self._leave_at = min(self._leave_at, view.now + limits.HAND_OVER)
            if view.me not in view.epoch.hosts or view.now > self._leave_at:
                self._exit(None)

    def _exit(self, ended: Epoch | None, failure: str = "") -> None:
        self._exited = True
        self._view.effects.append(the.Exit(ended, failure))

    # Following the head

    def _report(self) -> None:
        view, head = self._view, self._view.epoch.head
        due = view.status != self._sent or view.now >= self._next_status
        if head and head.address != view.me.address and due:
            self._sent, self._next_status = view.status, view.now + limits.PING
            view.effects.append(the.Send(head.address, view.status))

    def _hear(self, word: the.Word) -> None:
        view = self._view
        if word.epoch:
            self._present = word.present
            self._adopt(word.epoch)
        if word.host == view.epoch.head and not (self._head or self._exited):
            self._heard, self._gone_at, self._present = view.now, math.inf, word.present
            self._pool_sign = None
            view.update(hears_head=True)
            if word.called_off and word.number == view.status.group:
                view.call_off()
            if word.number == view.epoch.number:
                self._say_waiting(word.waiting or self._why_not_in())

    @property
    def _lost_at(self) -> float:
        return min(self._gone_at, self._heard + limits.SILENCE)

    def _watch_head(self) -> None:
        view, head = self._view, self._view.epoch.head
        if view.now >= self._lost_at:
            view.update(hears_head=False)
            if view.epoch.trains and view.me in view.epoch.hosts:
                view.call_off(0)
        if head and view.now > self._heard + limits.VACANT + limits.SILENCE:
            self._say_waiting(
                f"No answer from the pool's head, {named([head])}. It and this host, "
                f"{view.me.address}, must reach each other: check the firewall, and --address."
            )
        listed = view.me in view.epoch.hosts
        if view.now >= self._lost_at or not (listed or view.status.hears_head):
            # Survivors look often at first, but no more often together than a bucket allows.
            waited = max(view.now - self._lost_at, 0) if self._present else math.inf
            interval = min(limits.QUICK_LOOK + waited / 5, limits.LOOK)
            self._look(max(interval, self._present / limits.LOOKS_A_SECOND))

    def _may_take_over(self) -> bool:
        view, hosts = self._view, self._view.epoch.hosts
        if view.status.phase is Phase.PREPARING or view.status.leaving:
            return False
        if view.me in hosts:
            # A head that lives, but is cut off from us, gets the time to take us off its list.
            wait = 0.0 if self._gone_at < math.inf else limits.SUCCESSION
            return view.now >= self._lost_at + wait + turn(hosts.index(view.me))
        vacant = view.now > self._still_since + self._patience
        return not hosts or (vacant and not view.status.hears_head)

    def _take_over(self) -> None:
        view, epoch = self._view, self._view.epoch
        lost = epoch.hosts[:1]
        news = f"Lost {named(lost)}, which was the head." if lost else ""
        self._create(view.next_epoch([view.me], news, lost if epoch.trains else ()))

    # The storage

    def _look(self, interval: float, *, beat: bool = False) -> None:
        view = self._view
        if the.Look not in self._jobs and view.now >= self._next_look:
            self._jobs.add(the.Look)
            self._next_look = view.now + interval
            view.effects.append(the.Look(view.epoch.number, beat))

    def _create(self, epoch: Epoch) -> None:
        if the.Create not in self._jobs and self._view.now >= self._next_create:
            self._jobs.add(the.Create)
            self._view.effects.append(the.Create(epoch))

    def _see(self, seen: the.Seen) -> None:
        view = self._view
        self._jobs.discard(type(seen.job))
        if seen.failure:
            self._pool_sign = None  # In an outage the head can't beat either.
            self._next_create = view.now + limits.LOOK
            self._storage_failed(type(seen.job), seen.failure)
            return
        self._failing.pop(type(seen.job), None)
        if seen.epoch:
            self._adopt(seen.epoch)
        if isinstance(seen.job, the.Look) and not (self._head or self._exited):
            if self._pool_sign != (sign := (view.epoch.number, seen.beat)):
                self._pool_sign, self._still_since = sign, view.now
            if self._may_take_over():
                self._take_over()

    def _storage_failed(self, job: type, failure: str) -> None:
        view = self._view
        if not self._failing:
            view.effects.append(the.Say(f"{failure}. Trying again."))
        since = self._failing.setdefault(job, view.now)
        # A group that trains has no need of the pool.
        if view.now > since + limits.STORAGE and not view.status.has_workers:
            self._exit(None, failure)

    # A new epoch

    def _adopt(self, epoch: Epoch) -> None:
        view, before = self._view, self._view.epoch
        if epoch.number <= before.number:
            return
        view.epoch, view.training_since = epoch, math.inf
        view.update(epoch=epoch.number)
        self._failing.clear()
        if self._head:
            self._present = self._head.announce(epoch)
        if epoch.code is not None:
            self._exit(epoch)
            return
        self._tell_news(epoch, followed=before.number > 0)
        self._end_group(epoch)
        if epoch.head != before.head:
            self._change_head(before)
        elif self._head:
            self._head.begin_epoch()
        if epoch.trains and view.me in epoch.hosts:
            self._start(epoch)

    def _tell_news(self, epoch: Epoch, *, followed: bool) -> None:
        view = self._view
        lines = [epoch.news] * followed + [
            f"Host {address} keeps failing, and is kept out for "
            f"{seconds_out(epoch.strikes[address]):g} s."
            for address in view.strikes.learn(epoch.strikes, view.now)
        ]
        view.effects += [the.Say(line) for line in lines if line]

    def _end_group(self, epoch: Epoch) -> None:
        """Workers that are still at it belong to an earlier epoch."""
        view = self._view
        if view.status.has_workers:
            if view.me not in epoch.hosts:
                view.effects.append(the.Say("The pool has gone on without this host."))
            reached = set(epoch.hosts) if view.me in epoch.hosts else {view.me}
            lost = next((n for n, host in enumerate(view.group) if host not in reached), None)
            view.call_off(lost)
            if lost is None:  # A group of one has been replaced.
                view.effects.append(the.Pause())

    def _change_head(self, before: Epoch) -> None:
        view = self._view
        self._head = Head(view, before, self._present) if view.epoch.head == view.me else None
        self._heard, self._gone_at, self._sent = view.now, math.inf, None
        view.update(hears_head=False)
        if self._head and before.hosts and view.me not in before.hosts:
            # Hosts that can't reach each other would otherwise take turns at this pace for ever.
            self._patience = min(2 * self._patience, limits.VACANT_AT_MOST)

    def _start(self, epoch: Epoch) -> None:
        view = self._view
        view.group, view.called_off, self._patience = epoch.hosts, None, limits.VACANT
        self._said = "", 0.0
        if view.status.leaving:
            view.update(group=epoch.number, result=the.Result())
        else:
            view.update(group=epoch.number, result=None, phase=Phase.STARTING)
            view.effects.append(the.Start(epoch, epoch.hosts.index(view.me)))

    # Telling the user

    def _why_not_in(self) -> str:
        view, epoch = self._view, self._view.epoch
        waits = view.status.phase is Phase.IDLE and not view.status.leaving
        if not (waits and epoch.trains) or view.me in epoch.hosts:
            return ""
        if view.strikes.keeps_out(view.me, view.now):
            return "Waiting, as this host is kept out."
        if len(epoch.hosts) >= view.most:
            return f"Waiting as a spare, as the group is full with {named(epoch.hosts)}."
        return "Waiting for the group to save, and to take this host in."

    def _say_waiting(self, text: str) -> None:
        said, when = self._said
        if text and (text != said or self._view.now > when + limits.REMINDER):
            self._said = text, self._view.now
            self._view.effects.append(the.Say(text))
