"""Shows a pool on one machine: hosts go and come, and MNIST ends with the same bits.

make demo-pool
"""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import app, flags

import resilient.testing

FOLDER = flags.DEFINE_string("folder", "runs", "The runs and logs go in a new folder in this one.")
EPOCHS = flags.DEFINE_integer("epochs", 12, "The epochs to train for.", lower_bound=1)
RESILIENT = [sys.executable, "-m", "resilient"]
SCRIPT = Path(__file__).with_name("train.py")
WORKERS = 3
STEPS_A_SCENE = 60
PATIENCE_SECONDS = 600


class Demo:
    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder = folder
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self._stack = stack
        self._told = 0  # the last attempt that the demo has told of
        self._began = time.monotonic()

    def say(self, text: str) -> None:
        print(f"{time.monotonic() - self._began:4.0f} s  {text}", flush=True)

    def launch(self, name: str, options: list[str], run: str) -> None:
        script = [str(SCRIPT), f"--directory={self.folder / run}", f"--epochs={EPOCHS.value}"]
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                [*RESILIENT, "run", *options, *script], stdout=log, stderr=log
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)  # Its workers end with it.
        self.running[name] = process

    def join(self, name: str) -> None:
        """Every host runs the same command."""
        pool = [f"--pool={self.folder / 'pool'}", "--min_hosts=2", "--max_hosts=3"]
        self.launch(name, [*pool, f"--total_workers={WORKERS}", "--address=127.0.0.1"], "run")

    def wait(self, name: str, expected: int) -> None:
        if (code := self.running.pop(name).wait(PATIENCE_SECONDS)) != expected:
            sys.exit(f"{name} ended with code {code}. See {self.folder / name}.log")

    def new_attempt(self) -> dict:
        command = [*RESILIENT, "status", "--json", str(self.folder / "run")]
        status = subprocess.run(command, capture_output=True)
        attempts = json.loads(status.stdout)["attempts"] if status.returncode == 0 else []
        return attempts[-1] if attempts and attempts[-1]["number"] > self._told else {}

    def train(self) -> None:
        """Waits until just the running hosts have taken some steps together."""
        hosts, limit = len(self.running), time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < limit:
            over = [name for name, process in self.running.items() if process.poll() is not None]
            for name in over:
                self.wait(name, 0)
            now = self.new_attempt()
            if now.get("hosts") == hosts and now["last_step"] >= now["first_step"] + STEPS_A_SCENE:
                self.say(
                    f"  {hosts} hosts run the {WORKERS} workers, from step {now['first_step']}."
                )
                self._told = now["number"]
                return
            if over:
                sys.exit("The run finished before the demo did. Give it more --epochs.")
            time.sleep(1)
        sys.exit(f"No group of {hosts} hosts has formed. See the logs in {self.folder}")


def main(_: list[str]) -> int:
    Path(FOLDER.value).mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="demo-pool-", dir=FOLDER.value))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with contextlib.ExitStack() as stack:
        demo = Demo(folder, stack)
        demo.say(f"Three launchers, A, B and C, play the hosts. They meet in {folder / 'pool'}")
        for name in "ABC":
            demo.join(name)
        demo.train()

        demo.say("A is killed with no warning. The others save what they hold in memory.")
        demo.running["A"].kill()
        demo.wait("A", -signal.SIGKILL)
        demo.train()

        demo.say("B gets a notice, as before a preemption. The group saves, and B leaves.")
        demo.running["B"].terminate()
        demo.wait("B", 143)
        demo.say("  C is alone, and waits, since this pool was given --min_hosts=2.")

        demo.say("A comes back, imports TensorFlow, and asks in.")
        demo.join("A")
        demo.train()
        for name in list(demo.running):
            demo.wait(name, 0)

        demo.say("The run has finished. Now the same training, undisturbed, to compare.")
        demo.launch("undisturbed", [f"--workers={WORKERS}"], "undisturbed")
        demo.wait("undisturbed", 0)
    print(f"\n$ resilient status {folder / 'run'}", flush=True)
    subprocess.run([*RESILIENT, "status", str(folder / "run")], check=True)
    print(f"To plot it: resilient report {folder / 'run'}\n")
    if names := resilient.testing.differences(folder / "run", folder / "undisturbed"):
        print(f"FAILED: these differ from the undisturbed run's: {', '.join(names)}")
        return 1
    print("PASSED: the weights and all state equal the undisturbed run's bit for bit.")
    return 0


if __name__ == "__main__":
    app.run(main)
