"""Signals, the notice file and time limits."""

import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
from helpers import assert_codes, events

import resilient
from resilient import testing
from resilient.engine.options import Options
from resilient.errors import ConfigError
from resilient.notices import polling, process, signals, slurm, sources
from resilient.testing import Fault


def only(*choices, **environ):
    (source,) = sources.to_poll(choices, {"RESILIENT_CLOUD": "none", **environ})
    return source


def heard(answers, **options):
    """The seconds left in the notices that come of `answers`."""
    stop, notices = threading.Event(), []

    def ask():
        answer = answers.pop(0)
        if not answers:
            stop.set()
        if isinstance(answer, Exception):
            raise answer
        return answer

    polling.poll(polling.Source("test", ask, 0, **options), notices.append, stop)
    return [notice.seconds_left for notice in notices]


def test_asking_goes_on_after_errors_and_far_deadlines_wait():
    answers = [None, OSError(), False, 86400, float("inf"), ValueError(), 599, -3, True]
    assert heard(answers) == [599, 0, None]
    assert heard([86400], only_when_near=only(print).only_when_near) == [86400]


@pytest.mark.parametrize("item", [signal.SIGKILL, 10, "USR1", "SIGTERM", "", timedelta(0), None])
def test_bad_sources(item):
    with pytest.raises(ConfigError, match=r"^notices must be a list of signals"):
        Options(notices=[item])


def test_the_defaults_by_name():
    environ = {"RESILIENT_CLOUD": "none", "RESILIENT_SIGNALS": "usr2@60, SIGUSR1"}
    assert signals.defaults(environ)[signal.SIGUSR2] == 60
    names = sources.describe_defaults({**environ, "SLURM_JOB_END_TIME": "2000000000"})
    assert names == ["SIGTERM", "SIGUSR2", "SIGUSR1", "Slurm's time limit"]
    for bad in ("KILL", "USR1@", "USR1@-3"):
        with pytest.raises(ConfigError, match="RESILIENT_SIGNALS has"):
            signals.defaults({"RESILIENT_SIGNALS": bad})


@pytest.mark.parametrize("text", [b"", b"stop", b"nan", b"\xff"])
def test_a_file_without_seconds_gives_the_grace_period(text):
    source = only("stop")
    assert source.ask() is None
    Path("stop").write_bytes(text)
    assert [source.ask(), source.ask()] == [False, True]


@pytest.mark.parametrize("offset", [-5, 86400])
def test_a_file_from_before_the_start_or_the_future_counts_only_once_it_changes(offset):
    Path("stop").write_text("30\n")
    when = time.time() - process.age() + offset
    os.utime("stop", (when, when))
    source = only(Path("stop"))
    assert [source.ask(), source.ask()] == [None, None]
    os.utime("stop", (when - 1, when - 1))  # as on a file server whose clock is behind
    assert 20 < source.ask() <= 30


def test_a_file_written_in_start_up_counts_from_its_writing():
    Path("stop").write_text("300")
    age = process.age() / 2
    os.utime("stop", (time.time() - age,) * 2)
    assert 290 - age < only("stop").ask() <= 300 - age


def test_a_pipe_does_not_block_and_a_folder_is_refused():
    source = only("pipe")
    os.mkfifo("pipe")
    assert [source.ask(), source.ask()] == [False, True]
    with pytest.raises(ConfigError, match="is a folder"):
        only(".")


@pytest.mark.parametrize("fork", [False, True])
def test_a_time_limit_counts_from_the_start_of_this_process(fork):
    code = f"""if True:
        import datetime, os, time
        time.sleep(0.5)
        before = time.monotonic()
        if {fork} and os.fork():
            os._exit(os.wait()[1] and 1)
        from resilient.notices import time_limit
        used = 100 - time_limit.source(datetime.timedelta(seconds=100)).ask()
        print(used - (time.monotonic() - before))
    """
    earlier = float(subprocess.check_output([sys.executable, "-c", code], timeout=60))
    assert (earlier > 0.25) != fork


def squeue(body):
    Path("squeue").write_text(f'#!/bin/sh\necho "$@" >> calls\n{body}\n')
    Path("squeue").chmod(0o755)
    return only(SLURM_JOB_ID="7", PATH=f"{Path.cwd()}:{os.defpath}")


def test_slurms_end_time():
    assert 3580 < only(SLURM_JOB_END_TIME=str(int(time.time()) + 3600)).ask() <= 3590
    assert slurm.sources({"SLURM_JOB_ID": "7", "PATH": str(Path.cwd())}) == []


@pytest.mark.parametrize(
    "left, seconds",
    [("1:05", 65), ("2:01:05", 7265), ("3-02:01:05", 266465), ("UNLIMITED", float("inf"))],
)
def test_squeue_is_asked_once(left, seconds):
    source = squeue(f"echo 8 0:01; echo 7 {left}")
    assert seconds - 20 <= source.ask() <= seconds - 10
    assert source.ask() <= seconds - 10
    assert Path("calls").read_text() == "-h -j 7 -o %A %L\n"


@pytest.mark.parametrize("body", ["exit 1", "echo 7 INVALID", "exec sleep 600"])
def test_squeue_that_fails_or_hangs_is_asked_again(body, monkeypatch):
    monkeypatch.setattr(slurm, "_RETRY_SECONDS", 0)
    source = squeue(body)
    with monkeypatch.context() as patch, pytest.raises((ValueError, subprocess.TimeoutExpired)):
        patch.setattr(slurm, "_CALL_SECONDS", 0.3)
        source.ask()
    squeue("echo 7 5:00")
    assert 280 < source.ask() <= 290


@pytest.mark.long
def test_signals_and_a_file_stop_real_workers_once_each(script):
    path = script("""
        from resilient.store import journal, run
        resilient.init()
        total = tf.Variable(0)
        with resilient.Loop("run", {"total": total}, notices=[signal.SIGUSR1, "stop"]) as loop:
            for step in loop.steps(30):
                total.assign_add(step)
                if step == 20:
                    if rank == 0:
                        Path("stop").touch()
                    while "the file" not in str(journal.read(run.resolve("run"))):
                        time.sleep(0.01)
                if step == 5:
                    while "SIGUSR1" not in str(journal.read(run.resolve("run"))):
                        time.sleep(0.01)
                if step == 25:  # Long enough for the stale file to be looked at twice.
                    time.sleep(0.7)
    """)
    faults = [Fault(1, phase="init", signal=signal.SIGUSR2)]
    faults += [Fault(1, 5, signal=signal.SIGUSR1, attempt=1)]
    run = testing.run(path, faults=faults, env={"RESILIENT_SIGNALS": "USR2"}, timeout=180)
    assert_codes(run, *[[143, 143]] * 3, [0, 0])
    names = dict.fromkeys(event["source"] for event in events("notice"))
    assert list(names) == ["SIGUSR2", "SIGUSR1", "the file stop"]
    assert run.steps_lost == 0
    assert resilient.load("run")["total"] == sum(range(30))
    assert Path("stop").exists()


@pytest.mark.alone
def test_a_time_limit_stops_in_time_and_excuses_no_error(script):
    path = script("""
        from resilient.store import journal, run
        import datetime
        from resilient.notices import process
        state = {"total": tf.Variable(0)}
        with resilient.Loop("warm", state) as loop:
            list(loop.steps(1))
        limit = process.age() + 5
        try:
            with resilient.Loop("run", state, notices=[datetime.timedelta(seconds=limit)]) as loop:
                for step in loop.steps(10**6):
                    time.sleep(0.02)
        except resilient.Preempted:
            assert process.age() < limit
        with resilient.Loop("bug", state, notices=[datetime.timedelta(minutes=9)]) as loop:
            while "notice" not in str(journal.read(run.resolve("bug"))):
                time.sleep(0.01)
            raise EOFError("a bug")
    """)
    run = testing.run(path, workers=1, restart=False, timeout=180)
    assert_codes(run, [1])
    assert "EOFError: a bug" in run.output
    assert events("notice")[0]["source"] == "the time limit"
    assert events("exit")[0]["code"] == 143
    assert events("exit")[0]["step"] == events("save")[-1]["step"]
