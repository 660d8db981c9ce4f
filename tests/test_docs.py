"""The snippets of the README and the recipes run, and the docs agree with the source."""

import ast
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ROOT, assert_codes, checkpoints, shell, snippets

import resilient
from resilient import testing

PAGES = [ROOT / "README.md", ROOT / "BUILD.md", *ROOT.glob("docs/*.md")]

# What the snippets leave to the reader.
PRELUDE = """
import keras, numpy as np, tensorflow as tf
images, labels = np.ones((512, 2), "float32"), np.ones((512, 1), "float32")

def build():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model, model.optimizer

@tf.function
def train_step(batch):
    strategy.run(model.train_step, [batch])
"""


@pytest.mark.parametrize("number, directory", [(0, "runs/loop"), (1, "runs/fit")])
def test_the_readmes_snippets(number, directory):
    loop, fit = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    set_up = loop[: loop.index("state = ")]
    Path("snippet.py").write_text(PRELUDE + [loop.replace("10_000", "10"), set_up + fit][number])
    # Killed, since a SIGTERM's grace period would outlast the run.
    run = testing.run("snippet.py", faults=[testing.Fault(1, 5, signal=9)])
    assert_codes(run, [143, -9], [0, 0])
    assert resilient.load(directory)["data/position"] == [10, 40][number]


def test_the_recipes():
    names = {}
    for language, code in snippets("recipes"):
        if language == "python":
            exec(code, names)
        else:
            shell(code)
    x, best = names["x"], resilient.load("archive/a", "best")
    expected = x @ best["model/layers/0/kernel"] + best["model/layers/0/bias"]
    assert names["step"] == 20
    assert np.allclose(keras.saving.load_model("best.keras")(x), expected, atol=1e-5)
    assert np.allclose(tf.saved_model.load("serving/1").serve(x), expected, atol=1e-5)
    assert np.array_equal(names["layer"].kernel, resilient.load("runs/a")["model/layers/0/kernel"])
    assert checkpoints("runs/lower-rate") == ["step-00000016"]
    assert checkpoints("runs/a") == ["step-00000008"]
    assert np.allclose(resilient.load("runs/tuned")["model/layers/0/kernel"], 1, atol=1e-5)


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
                ]


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    for name in resilient.__all__:
        for inner in getattr(getattr(resilient, name), "__all__", [name]):
            assert re.search(rf"[`.]{inner}\b", reference), inner


def test_troubleshooting_quotes_real_messages():
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("src/**/*.py")]
    texts = [str(n.value) for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant)]
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert len(quoted) > 20
    assert [message for message in quoted if not any(message in text for text in texts)] == []
