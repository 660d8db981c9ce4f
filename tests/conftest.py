import gc
import json
import os
import textwrap

import pytest
from helpers import TOY

from resilient import testing

# This machine may be a cloud's, and no test may ask its metadata server.
os.environ["RESILIENT_CLOUD"] = "none"


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TF_CONFIG", raising=False)


@pytest.fixture(autouse=True, scope="module")
def no_old_iterators():
    """Freeing a `tf.data` iterator can stop all threads, for longer the older it is."""
    yield
    gc.collect()


@pytest.fixture
def toy():
    """Runs scripts/toy.py in the test's folder, where its run directory is "run"."""

    def run(workers=2, faults=(), *, restart=True, cold=False, script=TOY, **switches):
        options = {"restart": restart, "cold": cold, "timeout": 180}
        return testing.run(
            script, [json.dumps(switches)], workers=workers, faults=faults, **options
        )

    return run


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The run directory of an undisturbed run, made once for each set of switches."""
    made = {}

    def directory(workers=2, *, script=TOY, **switches):
        arguments = json.dumps(switches, sort_keys=True)
        key = workers, script, arguments
        if key not in made:
            path = tmp_path_factory.mktemp("undisturbed") / "run"
            run = testing.run(script, [arguments], workers=workers, directory=path)
            assert run.exit_code == 0, run.output
            made[key] = path
        return made[key]

    return directory


@pytest.fixture
def script(tmp_path):
    """Writes a script that begins with the usual imports."""

    def write(body, name="script.py"):
        header = (
            "import os, signal, sys, time\nfrom pathlib import Path\n"
            "import numpy as np, tensorflow as tf, resilient\n"
            "rank = resilient.Cluster.from_env().rank\n"
        )
        (tmp_path / name).write_text(header + textwrap.dedent(body))
        return tmp_path / name

    return write
