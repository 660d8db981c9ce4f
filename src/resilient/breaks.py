"""Tells a `break` from an exception. Python closes a loop's iterator alike for both."""

import dis
import gc
import sys
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType


class Watched(Iterator[int]):
    """Calls `on_break(step)` when a `for` statement is known to have been left on purpose."""

    def __init__(self, steps: Iterator[int], on_break: Callable[[int], None]) -> None:
        self._steps, self._on_break = steps, on_break

    def __next__(self) -> int:
        return next(self._steps)

    def __iter__(self) -> Iterator[int]:
        """Only the `for` statement holds this generator, so it is closed just as that is left."""
        for step in self._steps:
            try:
                yield step
            except GeneratorExit:
                if _lets_go_on_purpose(sys._getframe().f_back):
                    self._on_break(step)
                raise


def _lets_go_on_purpose(frame: FrameType | None) -> bool:
    """An exception leaves a frame at the instruction that raised it. `break` and `return` have an
    instruction of their own for dropping the iterator, which can't raise."""
    while frame:
        name = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if name == "FOR_ITER":  # A wrapper such as `zip` or `islice` has ended, or has raised.
            traces = (each for each in gc.get_referrers(frame) if isinstance(each, TracebackType))
            return frame.f_lasti not in [trace.tb_lasti for trace in traces]
        if name not in ("YIELD_VALUE", "RESUME"):
            return name == "POP_TOP"
        frame = frame.f_back  # A generator in between, such as tqdm's, is being closed as well.
    return False
