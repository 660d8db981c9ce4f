"""Which of a worker's lines only repeat another worker's: Keras's progress, and warnings.

Each has a gist, which is its text less what always differs, such as the time. The first worker to
print a gist is shown at once. Nothing is held back to be compared, so a crash can lose nothing.
"""

import collections
import re
import time
from collections.abc import Iterator, Sequence

# Workers move in step, so the same words much later are about something else.
_MEMORY_SECONDS = 60.0

_COLOUR = r"\x1b\[\d+m"
_TIME_A_STEP = r"\d+[mu]?s/\w+"
_VALUES = r"(?P<values>(?: - [^:\r\x08]+: (?:-?\d+\.\d{4}(?:e[-+]\d\d)?|nan|-?inf))*)"
# With verbose=1, Keras and tf_keras draw their bar again and again on one line.
_BAR = re.compile(
    rf"(?<!\x08)\x08*\r(?P<bar>(?:{_COLOUR})? *(?P<done>\d+)/(?P<total>\d+|Unknown)"
    rf"(?:{_COLOUR}|[-━=>.\[\] ])+"
    rf"(?:ETA: [\d:]+s?|[\d:]+s?(?:{_COLOUR})? {_TIME_A_STEP}){_VALUES}) *"
)
# With verbose=2, they print one line an epoch.
_SUMMARY = re.compile(rf" *\d+/\d+ - \d+s - .*?{_TIME_A_STEP}")
_TIMES = re.compile(rf" - (\d+s|{_TIME_A_STEP})(?= - |$)")
_ANNOUNCEMENT = re.compile(
    r"Epoch \d+/\d+$|Restoring model weights from the end of the best epoch"
    r"|Epoch \d+: (early stopping|ReduceLROnPlateau |LearningRateScheduler |\S+ did not improve )"
    r"|Epoch \d+: (\S+ improved from |(finished )?saving model to )"
)

_STAMP = r"(?:\[?\d{4}-\d\d-\d\d[ T][\d:.,]+\]?[ :|-]*)?"
_WARNING = re.compile(
    r"W\d{4} [\d:.]+ +\d+ "  # absl, in Python and in C++
    rf"|{_STAMP}(?=(?:[\w.]+[ :|-]+)?\[?WARNING\b)"  # logging, in its usual formats
    r"|(?=.+:\d+: \w*Warning: )"  # warnings.warn
)
_ERROR = re.compile(r"^(Traceback \(|[EF]\d{4} |ERROR\b|CRITICAL\b|Fatal Python error)", re.M)
_ADDRESS = re.compile(r"(?<= at )0x[0-9a-f]+")


class Repeats:
    """Follows the workers of one attempt."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        # For a worker and a gist: when others printed it, for each time that this worker has not.
        self._expected: dict[tuple[int, str], collections.deque[float]] = {}
        self._next_sweep = 0.0

    def news(self, rank: int, stream: str, text: str) -> Iterator[str]:
        """What to show of a line on stdout, or of all the lines of one write to stderr."""
        pieces = _progress(text) if stream == "stdout" else [(text, _gist_of_warning(text))]
        for piece, gist in pieces:
            if gist is None or not self._is_repeat(rank, gist):
                yield piece

    def _is_repeat(self, rank: int, gist: str) -> bool:
        now = time.monotonic()
        self._forget(now)
        if expected := self._expected.get((rank, gist)):
            expected.popleft()
            return True
        for other in self._ranks:
            if other != rank:
                self._expected.setdefault((other, gist), collections.deque()).append(now)
        return False

    def _forget(self, now: float) -> None:
        if now < self._next_sweep:
            return
        self._next_sweep = now + 1
        for key, times in list(self._expected.items()):
            while times and times[0] < now - _MEMORY_SECONDS:
                times.popleft()
            if not times:
                del self._expected[key]


def _progress(line: str) -> Iterator[tuple[str, str | None]]:
    """Parts Keras's progress from the script's own text, which has no gist."""
    bars = list(_BAR.finditer(line))
    if not bars:
        if _SUMMARY.match(line):
            yield line, _TIMES.sub("", line)
        else:
            yield line, line if _ANNOUNCEMENT.match(line) else None
        return
    last, own = bars[-1], _BAR.sub("", line)
    if line[last.end() :]:  # The script printed while the bar was under way.
        yield own, None
        return
    if own:
        yield own, None
    # Keras redraws by the clock, so it is chance at which step a worker's unfinished bar stands.
    unfinished = last["total"] not in (last["done"], "Unknown")
    gist = f"part of {last['total']}" if unfinished else f"{last['done']}{last['values']}"
    yield re.sub(_COLOUR, "", last["bar"]), gist


def _gist_of_warning(text: str) -> str | None:
    start = _WARNING.match(text)
    if start is None or _ERROR.search(text):
        return None
    return _ADDRESS.sub("", text[start.end() :])
