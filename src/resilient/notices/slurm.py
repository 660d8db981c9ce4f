"""The time limit of the Slurm job that this process is part of."""

import functools
import math
import re
import shutil
import subprocess
import time
from collections.abc import Mapping

from resilient.notices.polling import Source
from resilient.protocol.messages import Recurs

_source = functools.partial(Source, "Slurm's time limit", interval=1.0, recurs=Recurs.EVERYWHERE)
_REQUEUE_SECONDS = 10.0  # for the batch script, which can requeue only a job that still runs
_CALL_SECONDS = 20.0
_RETRY_SECONDS, _REFRESH_SECONDS = 30.0, 300.0
_TIME_LEFT = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


def sources(environ: Mapping[str, str]) -> list[Source]:
    end = environ.get("SLURM_JOB_END_TIME", "")
    if end.isdecimal() and int(end):
        return [_source(lambda: int(end) - time.time() - _REQUEUE_SECONDS)]
    job = environ.get("SLURM_JOB_ID", "")
    if job.isdecimal() and (squeue := shutil.which("squeue", path=environ.get("PATH"))):
        return [_source(_Queue(squeue, job, environ).ask, leader_only=True)]
    return []


class _Queue:
    """Asks seldom, since the controller serves the whole site."""

    def __init__(self, squeue: str, job: str, environ: Mapping[str, str]) -> None:
        self._command = [squeue, "-h", "-j", job, "-o", "%A %L"]
        self._job = job
        # The user's defaults for squeue could filter the job out.
        self._environ = {k: v for k, v in environ.items() if not k.startswith("SQUEUE_")}
        self._end = math.inf
        self._next_call = -math.inf

    def ask(self) -> float:
        now = time.monotonic()
        if now >= self._next_call:
            self._next_call = now + _RETRY_SECONDS
            self._end = now + self._call()
            self._next_call = now + _REFRESH_SECONDS
        return self._end - time.monotonic() - _REQUEUE_SECONDS

    def _call(self) -> float:
        done = subprocess.run(
            self._command,
            env=self._environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_CALL_SECONDS,
        )
        for line in done.stdout.splitlines():  # The id of an array lists all of its jobs.
            job, _, left = line.strip().partition(" ")
            if job == self._job and left == "UNLIMITED":
                return math.inf
            if job == self._job and (match := _TIME_LEFT.fullmatch(left)):
                days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
                return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        raise ValueError(f"squeue gave no time left: {(done.stdout + done.stderr)[:200]}")
