"""Lets every worker save a model to one path, and leaves one whole copy there.

Workers don't meet for this, so that one of them may also save alone. Each writes to a folder of its
own beside the path, and then moves the files into place.
"""

import contextlib
import io
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from resilient.runtime import private

_TURN_SECONDS = 30  # Moving takes a moment, so a longer turn is that of a worker that was killed.


def save(original: Any, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    is_local = isinstance(filepath, str | os.PathLike) and "://" not in os.fspath(filepath)
    if not (is_local and private.CoordinationService.find()):
        return original(model, filepath, *args, **kwargs)
    named = Path(filepath)
    place = named.resolve()
    if not place.suffix or original.__name__ == "export":  # A folder is made with its parents.
        place.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(place.parent, os.W_OK):
        return original(model, filepath, *args, **kwargs)
    with tempfile.TemporaryDirectory(prefix=".resilient-", dir=place.parent) as scratch:
        draft = Path(scratch, named.name or place.name)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            result = original(model, str(draft), *args, **kwargs)
        print(printed.getvalue().replace(str(draft), os.fspath(filepath)), end="")
        if draft.exists():
            draft.rename(draft.with_name(place.name))
        written = sorted(Path(scratch).rglob("*"))
        with _turn(place) if len(written) > 1 else contextlib.nullcontext():
            for each in written:
                target = place.parent / each.relative_to(scratch)
                if each.is_dir():
                    target.mkdir(exist_ok=True)
                else:
                    each.replace(target)
    return result


@contextlib.contextmanager
def _turn(place: Path) -> Iterator[None]:
    """Keeps the files of two workers from being mixed."""
    lock = place.with_name(f".resilient-turn-{place.name}")
    limit = time.monotonic() + _TURN_SECONDS
    while time.monotonic() < limit:
        with contextlib.suppress(FileExistsError):
            lock.mkdir()
            break
        time.sleep(0.01)
    try:
        yield
    finally:
        with contextlib.suppress(FileNotFoundError):
            lock.rmdir()
