"""`resilient run -m` and `resilient drill -m`. Python's own `-m` is the reference."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

RESILIENT = [sys.executable, "-m", "resilient"]

DESCRIBE = """
import atexit, json, pickle, sys
from . import seen_by_package
from .sibling import value

class Own: ...

def describe():
    pickle.dumps(Own())  # It looks the class up in `__main__`.
    names = [__name__, __package__, __spec__.name, __file__, __cached__, type(__loader__).__name__]
    special = sorted(name for name in globals() if name.startswith("__"))
    print(json.dumps([sys.argv, sys.path[0], seen_by_package, value, names, special]))

atexit.register(describe)
"""


def write_package(**modules):
    Path("package").mkdir()
    usual = {"__init__": "import sys\nseen_by_package = sys.argv[:]", "sibling": "value = 7"}
    for name, text in (usual | modules).items():
        Path("package", f"{name}.py").write_text(text)


def call(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("name", ["package.train", "package"])
def test_a_module_runs_as_under_python(name):
    write_package(train=DESCRIBE, __main__=DESCRIBE)
    module = "-m", name, "--workers", "a b", "-m", "--help"
    expected = call(sys.executable, *module).stdout
    result = call(*RESILIENT, "run", "--workers", "2", *module)
    assert json.loads(expected) and (result.returncode, result.stderr) == (0, "")
    assert sorted(result.stdout.splitlines(keepends=True)) == [f"[{r}] {expected}" for r in (0, 1)]


@pytest.mark.parametrize(
    "command, name, cause",
    [
        ("run", "nowhere", "No module named nowhere"),
        ("run", "nowhere.train", "No module named 'nowhere'"),
        ("run", "package", "is a package and cannot be directly executed"),
        ("run", "package.sibling.py", "Try using 'package.sibling'"),
        ("run", "", "module ''"),
        ("drill", "package.nowhere", "No module named package.nowhere"),
    ],
)
def test_a_missing_module_gives_one_message(command, name, cause):
    write_package()
    result = call(*RESILIENT, command, "--workers=2", "-m", name)
    message, remedy = result.stderr.splitlines()
    assert result.returncode == 1 and cause in message and "PYTHONPATH" in remedy


def test_a_failed_import_inside_the_package_is_the_scripts_own_error():
    write_package(__init__="import nowhere")
    result = call(*RESILIENT, "run", "-m", "package.sibling")
    assert result.returncode == 1 and '__init__.py", line 1' in result.stderr
    assert "PYTHONPATH" not in result.stderr and "launch/script.py" not in result.stderr


@pytest.mark.long
def test_a_warm_restart_runs_the_module_as_a_cold_start_does():
    package = """
import os, sys
seen_by_package = sys.argv[:]
print("tensorflow" in sys.modules)
import tensorflow, resilient
resilient.init()
"""
    restart_once = (
        "import os\nif not os.path.exists('again'):\n    os.mkdir('again')\n    exit(143)"
    )
    write_package(__init__=package, train=DESCRIBE + restart_once)
    result = call(*RESILIENT, "run", "-m", "package.train", "--flag")
    was_warm, cold, is_warm, warm = result.stdout.splitlines()
    assert (result.returncode, was_warm, is_warm, warm) == (0, "[0] False", "[0] True", cold)
