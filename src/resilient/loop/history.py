"""What a new attempt takes from the journal."""

import itertools
from typing import Any, NamedTuple

from resilient.store.journal import Event


class History(NamedTuple):
    last_attempt: int = 0
    seconds: float = 0.0  # spent in attempts
    losses: int = 0  # attempts that ended with no word, so that all workers were lost at once
    save_seconds: float = 0.0  # what the newest save took, less any outage
    last_saved: int = 0  # its step

    @classmethod
    def of(cls, events: list[Event]) -> "History":
        history = cls()
        for number, group in itertools.groupby(events, lambda event: event["attempt"]):
            attempt = list(group)
            saved = [e for e in attempt if e["event"] == "save"]
            saves = [(e.get("seconds"), e.get("step"), e.get("outage", 0)) for e in saved]
            sound = [save for save in saves if all(isinstance(n, int | float) for n in save)]
            newest: Any = sound[-1] if sound else (history.save_seconds, history.last_saved, 0)
            seconds, step, outage = newest
            history = cls(
                max(history.last_attempt, number),
                history.seconds + max(attempt[-1]["time"] - attempt[0]["time"], 0),
                history.losses + all(event["event"] != "exit" for event in attempt),
                max(seconds - outage, 0),
                step,
            )
        return history
