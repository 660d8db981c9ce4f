"""Runs a script beside a subprocess that each step needs, like one that loads its input."""

import runpy
import subprocess
import sys

from resilient import hooks

child = subprocess.Popen(["sleep", "3600"])
reached = hooks.observer.reached


def check_child(phase, step=None):
    reached(phase, step)
    if phase == "step" and child.poll() is not None:
        raise RuntimeError("the input process has died")


hooks.observer.reached = check_child
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
