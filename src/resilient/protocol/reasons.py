"""Gets the reasons why a run isn't exact to the leader, which writes the journal."""

import logging

from resilient.protocol.messages import Inexact
from resilient.protocol.outbox import Outbox


class Reasons:
    def __init__(self, out: Outbox) -> None:
        self._out = out
        self._noted: set[Inexact] = set()
        self._heard: set[Inexact] = set()
        self._mine: list[Inexact] = []

    def found(self, reason: Inexact) -> None:
        self._note(reason)
        if self._out.rank and reason not in self._mine:
            self._mine.append(reason)
            self._announce_next()

    def heard(self, reason: Inexact) -> None:
        self._heard.add(reason)
        if self._out.rank == 0:
            self._note(reason)
        self._announce_next()  # The outbox has dropped ours, if this was another worker's.

    def _announce_next(self) -> None:
        if unheard := [each for each in self._mine if each not in self._heard]:
            self._out.announce(unheard[0])

    def _note(self, reason: Inexact) -> None:
        if reason not in self._noted:
            self._noted.add(reason)
            self._out.log(logging.WARNING, reason.message)
            self._out.record("inexact", reason=reason.reason, message=reason.message)
