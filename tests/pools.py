"""Real launchers in a pool, on loopback."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
from helpers import TOY, events, wait_until

SWITCHES = {"steps": 300, "slow_until": "hurry"}
# For tests of the launcher alone. Its workers run until the file "code" says how to exit.
BARE = """
import os, sys, time
import own
from resilient import hooks
hooks.observer.reached("init")
if os.path.exists("late.py"):
    import late
hooks.observer.opened(os.path.abspath("run"))
if os.environ.get("CRASH") and '"index": 3' in os.environ["TF_CONFIG"]:
    os.kill(os.getpid(), 9)
print("started with", os.environ["TF_CONFIG"])
while not os.path.exists("code"):
    time.sleep(0.02)
sys.exit(int(open("code").read() or 0) if '"index": 0' in os.environ["TF_CONFIG"] else 0)
"""


def bare(folder="."):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "own.py").write_text("RATE = 1")
    Path(folder, "bare.py").write_text(BARE)
    return f"{folder}/bare.py"


def exit_with(code):
    Path("next").write_text(str(code))
    Path("next").rename("code")


class Launcher(subprocess.Popen):
    def __init__(self, name, command, env=None):
        self._log = Path(f"{name}.log")
        with self._log.open("w") as log:
            super().__init__(command, stdout=log, stderr=log, env=os.environ | (env or {}))

    @property
    def output(self):
        return self._log.read_text()

    @property
    def address(self):
        self.await_words("This is host")
        return re.search(r"This is host (\S+)\. ", self.output)[1]

    def await_words(self, words):
        wait_until(lambda: self.poll() is not None or words in self.output)
        assert words in self.output

    @property
    def leads(self):
        """Whether it had worker 0 in its last group."""
        return re.findall(r"This host has workers? (\d+)", self.output)[-1:] == ["0"]

    def family(self):
        me = psutil.Process(self.pid)
        return [me, *me.children(recursive=True)]

    def workers(self):
        return [process for process in self.family()[1:] if process.ppid() != self.pid]

    def signal_all(self, number):
        """As if it happened to the whole machine."""
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def wait(self, timeout=180):
        return super().wait(timeout)


class Pool(contextlib.AbstractContextManager):
    def __init__(self, *flags, script=TOY, url="pool", **switches):
        flags = f"--pool={url}", *flags
        self.launchers, self.groups = [], 0
        self._flags, self._script, self._switches = flags, script, SWITCHES | switches

    def start(self, *flags, script=None, env=None, **switches):
        command = [sys.executable, "-m", "resilient", "run", "--address=127.0.0.1"]
        arguments = json.dumps(self._switches | switches)
        command += [*self._flags, *flags, script or self._script, arguments]
        self.launchers.append(Launcher(f"host-{len(self.launchers)}", command, env))
        return self.launchers[-1]

    def await_training(self, hosts):
        """Waits for the first step of a further group, which must be of this many hosts."""
        self.groups += 1
        wait_until(lambda: len(events("train")) >= self.groups or not self._any_live())
        attempt = events("train")[self.groups - 1]["attempt"]
        assert [e["hosts"] for e in events("start") if e["attempt"] == attempt] == [hosts]

    def _any_live(self):
        return any(launcher.poll() is None for launcher in self.launchers)

    def finish(self, *launchers):
        Path("hurry").touch()
        assert [launcher.wait() for launcher in launchers] == [0] * len(launchers)

    def __exit__(self, *details):
        for number, launcher in enumerate(self.launchers):
            if launcher.poll() is None:
                launcher.signal_all(signal.SIGKILL)
                launcher.wait()
            print(f"--- host {number}\n{launcher.output}")
