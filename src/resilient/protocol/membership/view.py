"""What one launcher knows of the pool and of itself, whether or not it is the head."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from resilient.protocol import limits
from resilient.protocol.membership.records import CallOff, Effect, Epoch, Host, Status
from resilient.protocol.membership.strikes import Strikes

_NAMED = 4


class View:
    def __init__(self, me: Host, least: int, most: int) -> None:
        """A group has from `least` to `most` hosts."""
        self.me, self.least, self.most = me, least, most
        self.now = 0.0
        self.effects: list[Effect] = []
        self.epoch = Epoch()
        self.status = Status(me)
        self.strikes = Strikes()
        self.group: tuple[Host, ...] = ()  # of this host's last workers
        self.training_since = math.inf
        self.called_off: CallOff | None = None

    def update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)

    def call_off(self, lost: int | None = None) -> None:
        told = self.called_off and (lost is None or self.called_off.lost is not None)
        if self.status.has_workers and not told:
            self.called_off = CallOff(lost)
            self.effects.append(self.called_off)

    def next_epoch(
        self,
        hosts: Sequence[Host],
        news: str = "",
        failed: Sequence[Host] = (),
        *,
        out_at_once: bool = False,
        **changes: Any,
    ) -> Epoch:
        """One with no group, unless `changes` say otherwise."""
        epoch, number = self.epoch, self.epoch.number + 1
        proved = self.group if self.now > self.training_since + limits.PROVED else ()
        strikes = self.strikes.next(self.now, proved, failed, at_once=out_at_once)
        fields = {"trains": False, "hosts": tuple(hosts), "news": news, "strikes": strikes}
        fields |= (
            {"last_group": number, "groups": epoch.groups + 1} if changes.get("trains") else {}
        )
        return replace(epoch, number=number, author=self.me.token, **fields | changes)


def named(hosts: Sequence[Host]) -> str:
    """Such as "host a" or "hosts a, b, c, d and 7 more"."""
    more = f" and {len(hosts) - _NAMED} more" if len(hosts) > _NAMED else ""
    names = ", ".join(host.address for host in hosts[:_NAMED])
    return f"host{'s' * (len(hosts) > 1)} {names}{more}"
