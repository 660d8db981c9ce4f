"""The head's part: it watches all other hosts, and decides on the next epoch."""

import math

from resilient.protocol import limits
from resilient.protocol.membership.records import Epoch, Host, Pause, Phase, Send, Status, Word
from resilient.protocol.membership.strikes import OUT
from resilient.protocol.membership.verdict import Verdict, judge
from resilient.protocol.membership.view import View, named


class Head:
    def __init__(self, view: View, before: Epoch, present: int) -> None:
        """In the epoch `before`, the last head knew of `present` hosts, with its spares."""
        self.waiting = ""
        self._view = view
        self._peers: dict[str, Status] = {}  # by address
        self._heard: dict[Host, float] = {}  # when; minus infinity if it is known to be dead
        self._arrived: dict[Host, float] = {}  # since when a host could have joined
        self._next_word = 0.0
        self.begin_epoch()
        place = before.hosts.index(view.me) if view.me in before.hosts else 0
        self._expected = present - max(place, 1)  # Those before us have let their turns pass.
        self._awaited = set(before.hosts[place + 1 :] if place else ())

    def begin_epoch(self) -> None:
        view = self._view
        # A group is formed once these have heard of this epoch, or have had the time to.
        self._awaited = {status.host for status in self._peers.values() if status.hears_head}
        self._expected = 0  # a number, for hosts whose names we don't know
        self._gathered_at = view.now + limits.GATHER
        self._listed = [host for host in view.epoch.hosts if host != view.me]
        self._heard = dict.fromkeys(self._listed, view.now) | self._heard
        self._reports: dict[Host, Status] = {}  # of the hosts whose workers have ended
        self._lost_since = math.inf
        self._paused_at = -math.inf
        self._called_off = False
        self.waiting = ""

    @property
    def has_enough(self) -> bool:
        """If not, hosts that can't reach this head had better choose their own."""
        ready = sum(s.hears_head and s.phase != Phase.PREPARING for s in self._peers.values())
        return self._view.epoch.trains or ready + 1 >= self._view.least

    def hear(self, status: Status) -> None:
        host, view = status.host, self._view
        known = self._peers.get(host.address)
        if host.address == view.me.address or (known and known.host != host):
            return  # Two machines have one address, or we have yet to miss its last launcher.
        self._peers[host.address], self._heard[host] = status, view.now
        self._note_result(status)
        if not known:
            self._tell(status)

    def gone(self, address: str) -> None:
        if status := self._peers.pop(address, None):
            self._heard[status.host] = -math.inf

    def announce(self, epoch: Epoch) -> int:
        """Gives the number of hosts that are present."""
        word = Word(self._view.me, epoch, epoch.number, len(self._peers) + 1)
        self._view.effects += [Send(address, word) for address in self._peers]
        return word.present

    def tick(self) -> Epoch | None:
        """Gives the next epoch, if it is time for one."""
        view = self._view
        self._note_result(view.status)
        lost = self._drop_silent()
        if view.now >= self._next_word:
            self._next_word = view.now + limits.PING
            for status in self._peers.values():
                self._tell(status)
        if lost:
            return self._without(lost)
        self._lost_since = math.inf
        able = self._able()
        if not view.epoch.trains:
            return self._form(able)
        if len(self._reports) == len(view.epoch.hosts):
            paused = self._paused_at > -math.inf
            spares = [s for s in able if s.host not in self._reports]
            needed = view.least - sum(s.host.address not in view.epoch.strikes for s in spares)
            verdict = judge(view.epoch, [*self._reports.values()], needed, paused=paused)
            return self._after(verdict, able)
        self._make_room(able)
        return None

    def _tell(self, status: Status) -> None:
        view, present = self._view, len(self._peers) + 1
        news = view.epoch if status.epoch < view.epoch.number else None
        word = Word(view.me, news, view.epoch.number, present, self._called_off, self.waiting)
        view.effects.append(Send(status.host.address, word))

    def _note_result(self, status: Status) -> None:
        if status.result and status.group == self._view.epoch.number:
            self._reports[status.host] = status
            if not status.result.finished:
                self._call_off(None)

    def _call_off(self, lost: int | None) -> None:
        self._view.call_off(lost)
        if not self._called_off:
            self._called_off, self._next_word = True, 0.0

    def _drop_silent(self) -> list[Host]:
        """Gives the listed hosts that are lost. One that has given its result is free to go."""
        limit, listed = self._view.now - limits.SILENCE, set(self._listed)
        silent = [host for host, when in self._heard.items() if when < limit]
        for host in silent:
            if (status := self._peers.get(host.address)) and status.host == host:
                del self._peers[host.address]
            if host not in listed:
                del self._heard[host]
        return [host for host in silent if host in listed and host not in self._reports]

    def _without(self, lost: list[Host]) -> Epoch | None:
        """Takes them off the list at once, before one that is only cut off takes our place."""
        view, hosts = self._view, self._view.epoch.hosts
        self._call_off(hosts.index(lost[0]))
        self._lost_since = min(self._lost_since, view.now)
        # Hosts that were cut off together fall silent at slightly different times.
        quiet = {host for host in self._listed if self._heard[host] < view.now - limits.SILENCE / 2}
        cut_off = [host for host in quiet if self._heard[host] > -math.inf]
        rest = [host for host in hosts if host not in quiet]
        head_start = limits.SUCCESSION + turn(len(rest)) + limits.MINORITY
        if len(cut_off) > len(rest) and view.now < self._lost_since + head_start:
            return None  # Most may be on the other side of a cut, and should win.
        lost = [host for host in hosts if host in quiet]
        for host in lost:
            self.gone(host.address)
        return view.next_epoch(rest, f"Lost {named(lost)}.", lost if view.epoch.trains else ())

    def _settled(self) -> list[Status]:
        number = self._view.epoch.number
        return [s for s in self._peers.values() if s.hears_head and s.epoch == number]

    def _able(self) -> list[Status]:
        """The hosts that could be in the next group: this one, the last group's, then the rest."""
        view, epoch = self._view, self._view.epoch
        able = [
            status
            for status in [view.status, *self._settled()]
            if status.phase is Phase.IDLE and not status.leaving
            if not view.strikes.keeps_out(status.host, view.now)
        ]
        self._arrived = {s.host: self._arrived.get(s.host, view.now) for s in able}
        # Those that were kept out return one by one, or a sound one would fail with a broken one.
        returning = [s for s in able if self._is_returning(s)]
        later = {
            status.host for status in returning[max(view.least - len(able) + len(returning), 1) :]
        }
        able = [status for status in able if status.host not in later]
        return sorted(able, key=lambda s: (s.host != view.me, s.group != epoch.last_group))

    def _is_returning(self, status: Status) -> bool:
        epoch = self._view.epoch
        was_out = epoch.strikes.get(status.host.address, 0) >= OUT
        return was_out and not (status.trained_in and status.group == epoch.last_group)

    def _are_all_here(self, newcomers: list[Status], room: int) -> bool:
        """Whether it is no use to wait for more hosts that came at about the same time."""
        now, times = self._view.now, [self._arrived[status.host] for status in newcomers]
        if len(newcomers) >= room or now > min(times) + limits.BATCH_AT_MOST:
            return True
        coming = any(status.phase is Phase.PREPARING for status in self._peers.values())
        return not coming and now > max(times) + limits.BATCH

    def _make_room(self, able: list[Status]) -> None:
        view, hosts = self._view, self._view.epoch.hosts
        newcomers = [status for status in able if status.group != view.epoch.number]
        room = view.most - len(hosts)
        if not (newcomers and room and view.status.phase is Phase.TRAINING) or self._reports:
            return
        # After a notice the group trains through the grace period, and then re-forms anyway.
        everyone = [view.status, *self._peers.values()]
        if any(status.leaving and status.has_workers for status in everyone):
            return
        # It asks again, since a request is lost if it comes just as one of the script's loops ends.
        if self._are_all_here(newcomers, room) and view.now > self._paused_at + limits.SILENCE:
            self._paused_at = view.now
            view.effects.append(Pause())

    def _after(self, verdict: Verdict, able: list[Status]) -> Epoch:
        view = self._view
        hosts = [status.host for status in able]
        # Who is kept out shows only in the next epoch, so a group is formed in the one after it.
        trains = len(hosts) >= view.least and not verdict.failed and verdict.code is None
        return view.next_epoch(
            hosts[: view.most] if verdict.code is None else (),
            verdict.news,
            verdict.failed,
            out_at_once=verdict.out_at_once,
            trains=trains,
            code=verdict.code,
            fruitless=verdict.fruitless,
            furthest=verdict.furthest,
        )

    def _form(self, able: list[Status]) -> Epoch | None:
        view, epoch = self._view, self._view.epoch
        hosts = [status.host for status in able][: view.most]
        if view.status.leaving and not view.status.has_workers:
            return view.next_epoch(hosts)
        everyone = [view.status, *self._peers.values()]
        if any(status.has_workers and status.group == epoch.last_group for status in everyone):
            return None  # They are saving.
        settled = {status.host for status in self._settled()}
        gathered = settled >= self._awaited and len(settled) + 1 >= self._expected
        if not gathered and view.now < self._gathered_at:
            return None
        if len(able) < view.least:
            self.waiting = self._lack(len(able), everyone)
            return None
        self.waiting = ""
        newcomers = [s for s in able if not s.group or s.group != epoch.last_group]
        survivors = len(able) - len(newcomers)
        if survivors < view.least and not self._are_all_here(newcomers, view.most - survivors):
            return None
        return view.next_epoch(hosts, trains=True)

    def _lack(self, able: int, everyone: list[Status]) -> str:
        view = self._view
        text = f"Waiting for {view.least - able} more of the {view.least} hosts of --min_hosts."
        others = {
            "Getting ready": [s for s in everyone if s.phase is Phase.PREPARING],
            "Kept out": [s for s in everyone if view.strikes.keeps_out(s.host, view.now)],
        }
        for why, found in others.items():
            text += f" {why}: {named([status.host for status in found])}." if found else ""
        return text


def turn(place: int) -> float:
    """How long the host at this place on the list lets those before it try to become the head."""
    return limits.TURN * (place.bit_length() - 1)
