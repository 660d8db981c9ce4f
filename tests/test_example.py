"""examples/mnist."""

import gzip
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, assert_codes, assert_refused

import resilient
from resilient import testing

EXAMPLE = ROOT / "examples" / "mnist"


@pytest.mark.extra
def test_the_demo():
    [recipe] = re.findall(r"demo:.*\n\t\$\(BIN\)/(.*) examples", (ROOT / "Makefile").read_text())
    command = [sys.executable, "-m", *recipe.split(), EXAMPLE / "train.py"]
    output = subprocess.check_output(command, text=True, timeout=600)
    assert float(re.search(r"test accuracy: ([\d.]+)%", output)[1]) >= 95
    assert "restarts: 3; steps lost: 0" in output and "PASSED" in output and "bit for bit" in output


@pytest.mark.extra
def test_the_demo_of_the_pool():
    command = [sys.executable, EXAMPLE / "demo_pool.py"]
    output = subprocess.check_output(command, text=True, timeout=900)
    assert re.findall(r"(\d) hosts run the 3 workers", output) == ["3", "2", "2"]
    assert ": finished" in output and "hosts over time: " in output and "PASSED" in output


def test_a_folder_of_idx_files():
    for name, shape in [("train", 70), ("t10k", 10)]:
        images = struct.pack(">4I", 0x803, shape, 28, 28) + bytes(shape * 784)
        Path(f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        labels = struct.pack(">2I", 0x801, shape) + np.full(shape, 7, np.uint8).tobytes()
        Path(f"{name}-labels.idx1-ubyte").write_bytes(labels)
    run = testing.run(EXAMPLE / "train.py", ["--idx=.", "--steps=3"], workers=1)
    assert_codes(run, [0])
    assert "test accuracy: 100.00%" in run.output
    assert resilient.load("runs/mnist")["data/records"] == 70
    Path("t10k-labels.idx1-ubyte").write_bytes(labels[:-1])
    assert_refused(
        testing.run(EXAMPLE / "train.py", ["--idx=."], workers=1), "not a whole IDX file"
    )


@pytest.mark.long
def test_the_keras_form():
    faults = [testing.Fault(1, 100), testing.Fault(0, 300)]
    run = testing.assert_resumes(EXAMPLE / "train_keras.py", ["--epochs=8"], faults=faults)
    assert float(re.search(r"test accuracy: ([\d.]+)%", run.output)[1]) >= 95
