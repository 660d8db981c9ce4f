"""On a bucket: the walk-through, and what one does with a run's checkpoints."""

import json
import shlex
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_codes, checkpoints, command, count_to, shell, snippets

import resilient
from resilient import testing


@pytest.mark.storage
def test_keeping_copying_rolling_back_and_restoring(url):
    count_to(5, url, keep=1, keep_every_steps=2)
    assert checkpoints(url) == ["step-00000002", "step-00000004", "step-00000005"]
    command("copy", url, "run")
    command("copy", "run", again := f"{url} again")
    found = [json.loads(command("status", "--json", "--verify", each)) for each in (url, again)]
    assert found[0] == found[1]
    command("rollback", "--to", "2", again)
    assert count_to(3, again) == 2
    value = tf.Variable([0] * 5000)
    assert resilient.restore(url, {"value": value}, step=4) == 4 and value[0] == 4


@pytest.mark.storage
@pytest.mark.parametrize("server", ["s3"], indirect=True)
def test_the_walk_through(url):
    blocks = [code.replace("epochs=20", "epochs=3") for _, code in snippets("walkthrough")]
    plain, ported, drill, doctor, train, status, export = blocks

    def do(code):
        return shell(code.replace("s3://my-bucket/first-run", shlex.quote(url)))

    exec(plain, {})
    Path("train.py").write_text(ported)
    assert "PASSED" in do(drill)
    do(doctor)
    assert_codes(
        testing.run("train.py", [url], faults=[testing.Fault(0, 90)], restart=False), [143, 143]
    )
    assert ": interrupted" in do(status)
    assert "Resumed from step" in do(train)
    exec(export.replace("s3://my-bucket/first-run", url), {})
    assert_codes(testing.run("train.py", ["undisturbed"]), [0, 0])
    kernel = resilient.load("undisturbed")["model/layers/0/kernel"]
    assert np.array_equal(keras.saving.load_model("model.keras").get_weights()[0], kernel)
