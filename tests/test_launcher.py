"""`resilient run`, as a real command."""

import json
import os
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
from helpers import TOY, events, wait_until

from resilient import testing
from resilient.notices import azure, ec2, file, sources, time_limit
from resilient.protocol.events import Notice

RUN = [sys.executable, "-m", "resilient", "run"]


def run(body, *arguments, workers=2):
    Path("script.py").write_text(f"import json, os, signal, sys, time\n{body}")
    command = [*RUN, "--workers", str(workers), "script.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.fixture
def launch():
    started = []

    def start(*arguments):
        with open("output", "w") as output:
            command = [*RUN, "--workers=2", *arguments]
            started.append(subprocess.Popen(command, stdout=output, stderr=output))
        return started[-1]

    yield start
    for launcher in started:
        launcher.kill()
        launcher.wait()


def gone(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


def test_arguments_environment_and_prefixes():
    body = """
config = json.loads(os.environ["TF_CONFIG"])
print(config["task"]["index"], len(set(config["cluster"]["worker"])), __name__, sys.argv)
sys.stderr.write("no newline")
"""
    result = run(body, "--workers", "a b; $HOME", "--help")
    argv = ["script.py", "--workers", "a b; $HOME", "--help"]
    assert sorted(result.stdout.splitlines()) == [f"[{r}] {r} 2 __main__ {argv}" for r in (0, 1)]
    assert sorted(result.stderr.splitlines()) == ["[0] no newline", "[1] no newline"]
    assert result.returncode == 0


@pytest.mark.parametrize("end", ["sys.exit(143)", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_gives_up_after_three_restarts_without_progress(end):
    result = run(f"print('started')\n{end}", workers=1)
    assert (result.returncode, result.stdout.count("started")) == (1, 4)
    assert "Giving up" in result.stderr


@pytest.mark.long
def test_a_segfault_leaves_a_stack_and_the_status_says_that_the_run_has_failed():
    body = """
import ctypes, tensorflow as tf, resilient
with resilient.Loop("run", {"value": tf.Variable(0)}) as loop:
    for step in loop.steps(9):
        if step == 1:
            ctypes.string_at(0)
"""
    result = run(body, workers=1)
    assert result.returncode == 1 and "Giving up" in result.stderr
    assert "Segmentation fault" in result.stderr and 'script.py", line 7' in result.stderr
    status = subprocess.run([*RUN[:-1], "status", "--json", "run"], capture_output=True, text=True)
    assert json.loads(status.stdout)["state"] == "failed"


def test_several_workers_on_one_of_several_hosts():
    Path("script.py").write_text("import os; print(os.environ['TF_CONFIG'])")
    command = [*RUN, "--workers=2", "--hosts=a,b", "--rank=1", "script.py"]
    lines = sorted(subprocess.check_output(command, text=True, timeout=60).splitlines())
    cluster = {"worker": ["a:21000", "a:21001", "b:21002", "b:21003"]}
    assert [(line[:3], json.loads(line[3:])) for line in lines] == [
        (f"[{rank}]", {"cluster": cluster, "task": {"type": "worker", "index": rank}})
        for rank in (2, 3)
    ]


def test_sigusr1_is_passed_on(launch):
    Path("script.py").write_text(
        "import signal, sys, time\nsignal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))\n"
        "print('ready')\ntime.sleep(600)"
    )
    launcher = launch("script.py")
    wait_until(lambda: Path("output").read_text().count("ready") == 2)
    launcher.send_signal(signal.SIGUSR1)
    assert launcher.wait(60) == 0


def test_a_real_error_is_not_restarted():
    result = run("print('started')\nraise ValueError('bad')")
    assert (result.returncode, result.stdout.count("started")) == (1, 2)
    assert "[1] ValueError: bad" in result.stderr and "worker.py" not in result.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [([], "Name the script"), (["nope.py"], "No such file"), (["--workers=0", "x"], "workers")],
)
def test_bad_command_lines(arguments, message):
    result = subprocess.run([*RUN, *arguments], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.long
def test_restarts_a_preempted_worker_and_forwards_its_own_sigterm(launch, undisturbed):
    launcher = launch(TOY, '{"steps": 100000, "pause": 0.02}')
    wait_until(lambda: events("train"))
    newest = max(
        psutil.Process(launcher.pid).children(recursive=True), key=lambda p: p.num_threads()
    )
    newest.terminate()
    wait_until(lambda: len(events("train")) == 2)
    launcher.terminate()
    assert launcher.wait(60) == 143
    assert [event["reason"] for event in events("exit")] == ["preempted"] * 2
    assert testing.differences("run", undisturbed(steps=events("exit")[-1]["step"])) == []


@pytest.mark.long
def test_ctrl_c_saves_at_once_despite_a_grace_period(launch):
    launcher = launch(TOY, '{"steps": 100000, "grace_period": 3600}')
    wait_until(lambda: events("train"))
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == 130
    assert events("save")[-1]["step"] == events("exit")[-1]["step"] > 0


STUBBORN = """
import os, signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "600"])
subprocess.Popen(["sleep", "600"], start_new_session=True)
print("ready")
time.sleep(600)
"""


@pytest.mark.parametrize("signals", [[signal.SIGINT] * 2, [signal.SIGKILL]])
def test_a_second_ctrl_c_or_a_killed_launcher_leaves_no_orphans(launch, signals):
    Path("script.py").write_text(STUBBORN)
    launcher = launch("script.py")
    wait_until(lambda: Path("output").read_text().count("ready") == 2)
    family = psutil.Process(launcher.pid).children(recursive=True)
    assert len(family) >= 6
    os.kill(launcher.pid, signals[0])
    if signals[1:]:
        wait_until(lambda: "again to abort" in Path("output").read_text())
        os.kill(launcher.pid, signals[1])
    assert launcher.wait(60) == (130 if signals[1:] else -9)
    wait_until(lambda: gone(family), 30)


@pytest.mark.parametrize(
    "hosts, ports",
    [("a,b", [21000, 21001, 21002, 21003]), ("a:5000,b:6000", [5000, 5001, 6000, 6001])],
)
def test_the_flag_for_hosts_beats_tf_config(monkeypatch, hosts, ports):
    alone = {"cluster": {"worker": ["old:1"]}, "task": {"type": "worker", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(alone))
    Path("script.py").write_text("import os; print(os.environ['TF_CONFIG']); exit(9)")
    command = [*RUN, "--workers=2", f"--hosts={hosts}", "--rank=1", "script.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    workers = json.loads(result.stdout.splitlines()[0][4:])["cluster"]["worker"]
    assert workers == [f"{host}:{port}" for host, port in zip("aabb", ports, strict=True)]
    assert "Worker 2 failed" in result.stderr or "Worker 3 failed" in result.stderr


NOTICED = """
from resilient import hooks
with open("attempts", "a") as file:
    file.write("x")
if os.path.getsize("attempts") < 7:
    notice = {"event": "notice", "source": "any name", "signal": 0, "worker": int(sys.argv[2])}
    hooks.observer.recorded(notice | {"recurs": sys.argv[1]})
    sys.exit(143)
"""


@pytest.mark.parametrize(
    "source, worker, code, attempts",
    [
        (time_limit.source(timedelta(hours=1)), 1, 143, 1),
        (*ec2.sources({"AWS_EC2_METADATA_SERVICE_ENDPOINT": "127.0.0.1:9"}), 0, 143, 1),
        (*sources.to_poll([bool], {"RESILIENT_CLOUD": "none"}), 0, 143, 1),
        (Notice("SIGTERM", None, 0), 0, 143, 4),
        (file.source("time limit"), 0, 143, 4),
        (*azure.sources({"RESILIENT_AZURE_ENDPOINT": "127.0.0.1:9"}), 1, 0, 7),
    ],
)
def test_notices_never_end_in_the_code_of_a_bug(source, worker, code, attempts):
    """Worker 1 stands for another host's."""
    result = run(NOTICED, source.recurs, str(worker), workers=1)
    assert (result.returncode, Path("attempts").stat().st_size) == (code, attempts)
