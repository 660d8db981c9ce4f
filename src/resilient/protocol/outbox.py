"""A worker's effects, and its side of the two ways in which messages travel."""

from collections import Counter, deque
from typing import Any

from resilient.protocol.effects import Announce, Effect, Log, Record, Tell, Topic
from resilient.protocol.events import Event, Gathered, Heard
from resilient.protocol.messages import Closed, Failure, Message


class Outbox:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.now = 0.0  # the time of the event that is being handled
        self.effects: list[Effect] = []
        self.echoes: deque[Event] = deque()  # A worker that is alone hears itself at once.
        self.log_ended = False
        self._heard = 0
        self._unheard: list[Message] = []  # what we have to announce, in order
        self._exchanges: Counter[Topic] = Counter()

    def do(self, effect: Effect) -> None:
        self.effects.append(effect)

    def log(self, level: int, text: str) -> None:
        self.effects.append(Log(level, text))

    def record(self, event: str, **fields: Any) -> None:
        self.effects.append(Record(event, fields))

    def report(self, topic: Topic, report: Message) -> None:
        """All workers report on a topic equally often. The leader then gets `Gathered`."""
        if self.size == 1:
            self.echoes.append(Gathered(topic, [report]))
        else:
            self.effects.append(Tell(topic, self._exchanges[topic], report))
            self._exchanges[topic] += 1

    def announce(self, message: Message) -> None:
        """Everyone gets `Heard`, unless another worker's message of this kind comes first."""
        if self.size == 1:
            if Heard(message) not in self.echoes:
                self.echoes.append(Heard(message))
        elif not (self.log_ended or message in self._unheard):
            self._unheard.append(message)
            if len(self._unheard) == 1:
                self.effects.append(Announce(self._heard, message))

    def heard(self, message: Message) -> None:
        """We only ever write to the first place that we haven't read. If another message takes
        it, we read that one before we try again, so no announcement is out of date."""
        self._heard += 1
        self.log_ended = isinstance(message, Closed | Failure)
        if self._unheard:
            kind = Message if self.log_ended else type(message)
            self._unheard = [each for each in self._unheard if not isinstance(each, kind)]
            if self._unheard:
                self.effects.append(Announce(self._heard, self._unheard[0]))
