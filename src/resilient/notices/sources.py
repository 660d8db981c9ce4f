"""Which sources are active: those of this environment, and those that the user chose."""

import dataclasses
import os
import signal
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from inspect import iscoroutinefunction

from resilient import hooks
from resilient.notices import cloud, file, platforms, signals, slurm, time_limit
from resilient.notices.polling import Source
from resilient.protocol.messages import Recurs

Choice = signal.Signals | str | os.PathLike[str] | timedelta | Callable[[], float | bool | None]

CHOICES = (
    "a list of signals (signal.SIGUSR1, SIGUSR2, SIGTERM), paths, timedeltas and plain functions"
)


def is_choice(value: object) -> bool:
    if isinstance(value, signal.Signals):
        return value in signals.ALLOWED
    if isinstance(value, timedelta):
        return value > timedelta(0)
    if isinstance(value, str):  # A signal's name is hardly meant as a file's.
        return bool(value) and not {value, f"SIG{value}"} & signal.Signals.__members__.keys()
    return isinstance(value, os.PathLike) or (callable(value) and not iscoroutinefunction(value))


def chosen_signals(choices: Iterable[Choice]) -> list[signal.Signals]:
    return [choice for choice in choices if isinstance(choice, signal.Signals)]


def to_poll(choices: Iterable[Choice], environ: Mapping[str, str]) -> list[Source]:
    """The default sources and the chosen ones, but for signals. None is asked yet."""
    found = slurm.sources(environ) + cloud.sources(environ)
    for choice in choices:
        if isinstance(choice, timedelta):
            found.append(time_limit.source(choice))
        elif isinstance(choice, str | os.PathLike):
            found.append(file.source(choice))
        elif not isinstance(choice, signal.Signals):
            name = getattr(choice, "__name__", type(choice).__name__)
            found.append(Source(name, choice, only_when_near=False))
    return [*map(_of_this_host, found)] if hooks.observer.pooled else found


def _of_this_host(source: Source) -> Source:
    """Each host of a pool may be a job of its own, with its own time limit."""
    if source.recurs is not Recurs.EVERYWHERE:
        return source
    once = source.once_a_host or source.leader_only
    return dataclasses.replace(source, recurs=Recurs.ON_HOST, leader_only=False, once_a_host=once)


def describe_defaults(environ: Mapping[str, str]) -> list[str]:
    """The names of the sources that every loop here has. Uses no network."""
    names = [number.name for number in signals.defaults(environ)]
    return names + [source.name for source in to_poll((), environ)]


def least_warnings(environ: Mapping[str, str]) -> dict[str, float]:
    """The seconds that default sources leave, where the grace period has no say in it."""
    found = {number.name: seconds for number, seconds in signals.defaults(environ).items()}
    found |= {source.name: source.least_warning for source in to_poll((), environ)}
    found |= {caveat.platform: caveat.seconds for caveat in platforms.caveats(environ)}
    return {name: seconds for name, seconds in found.items() if seconds}
