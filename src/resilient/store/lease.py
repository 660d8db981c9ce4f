"""A folder that shows whether the process that made it is still at work."""

import contextlib
import errno
import fcntl
import json
import os
import secrets
import shutil
import socket
import threading
import time
from pathlib import Path

from resilient.store import files

_BEAT_SECONDS = 0.5
_SILENCE_SECONDS = 5.0  # A holder that is silent for this long is dead, frozen or cut off.


class Lease:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._released = threading.Event()

    def take(self, token: str = "") -> bool:
        """Makes the folder and holds it. False if someone else has made it."""
        draft = self.folder.with_name(f"debris-{secrets.token_hex(8)}")
        draft.mkdir()
        beat = os.open(draft / "beat", os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            host = socket.gethostname() if _lock(beat, fcntl.LOCK_EX) else None
            files.write(draft / "owner", json.dumps({"token": token, "host": host}).encode())
            draft.rename(self.folder)  # A folder can't replace one that holds files.
        except OSError as error:
            os.close(beat)
            shutil.rmtree(draft, ignore_errors=True)
            if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
                return False
            raise
        threading.Thread(target=self._beat, args=[beat], name="resilient-beat", daemon=True).start()
        return True

    def _beat(self, descriptor: int) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            # Opened anew each time, since NFS only promises to show a write once it is closed.
            with contextlib.suppress(OSError), open(self.folder / "beat", "r+b") as file:
                file.write(secrets.token_bytes(8))
        os.close(descriptor)

    def release(self) -> None:
        """Spares others the wait for silence. Any process that knows the work is over may do it."""
        self._released.set()
        with contextlib.suppress(OSError):
            (self.folder / "released").touch()

    @property
    def released(self) -> bool:
        return (self.folder / "released").exists()

    def owner(self) -> dict[str, str]:
        try:
            return dict(json.loads((self.folder / "owner").read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def is_live(self) -> bool:
        """Watches for a beat, which needs no agreement between clocks."""
        seen = set()
        limit = time.monotonic() + _SILENCE_SECONDS
        with contextlib.suppress(FileNotFoundError):
            while not self.released and time.monotonic() < limit:
                if self._lock_is_free():
                    return False
                seen.add((self.folder / "beat").read_bytes())
                if len(seen) > 1:
                    return True
                time.sleep(0.01)
        return False

    def looks_live(self) -> bool:
        """A quick guess, by the clock."""
        with contextlib.suppress(OSError):
            fresh = time.time() - (self.folder / "beat").stat().st_mtime < 2 * _SILENCE_SECONDS
            return fresh and not (self.released or self._lock_is_free())
        return False

    def _lock_is_free(self) -> bool:
        with open(self.folder / "beat", "rb") as file:
            # Locks may be local to a host, so a free one is proof only on the holder's.
            here = self.owner().get("host") == socket.gethostname()
            return here and _lock(file.fileno(), fcntl.LOCK_SH)


def _lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError:  # It is held, or this file system has no locks. The beat does without.
        return False
    return True
