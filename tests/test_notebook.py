"""The cells of a notebook, in a real IPython kernel."""

import os
import shutil
import textwrap
from pathlib import Path

import pytest
from jupyter_client.manager import KernelManager

pytestmark = pytest.mark.long

SET_UP = """
import os, time, keras, numpy as np, tensorflow as tf, resilient
strategy = resilient.init()
x = np.random.default_rng(0).normal(size=(32, 2)).astype("float32")

class Steps(keras.callbacks.Callback):
    done, wait_at = 0, None

    def on_train_batch_begin(self, batch, logs=None):
        if Steps.done == Steps.wait_at:
            Steps.wait_at = None
            print("waiting", flush=True)
            while not os.path.exists("interrupted"):
                time.sleep(0.01)

    def on_train_batch_end(self, batch, logs=None):
        Steps.done += 1

def build():
    global model, data
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
        model.compile("adam", "mse")
    data = tf.data.Dataset.from_tensor_slices((x, -x)).shuffle(32, seed=1).batch(8)
    Steps.done = 0

def fit(directory, epochs):
    protect = resilient.keras.PreemptionCheckpoint(directory)
    model.fit(data, epochs=epochs, verbose=0, callbacks=[Steps(), protect])

def weights():
    return model.get_weights()[0].tobytes()

build()
fit("calm", 3)
calm = weights()
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    manager = KernelManager(transport="ipc", ip=str(folder / "k"))
    manager.start_kernel(cwd=folder, env={**os.environ, "IPYTHONDIR": str(folder)})
    client = manager.blocking_client()
    client.start_channels()

    def cell(code, error=None):
        """Gives what it printed. It is interrupted if it says that it waits for that."""
        printed = []

        def hear(message):
            printed.append(message["content"].get("text", ""))
            if "waiting" in printed[-1]:
                manager.interrupt_kernel()
                (folder / "interrupted").touch()

        (folder / "interrupted").unlink(missing_ok=True)
        reply = client.execute_interactive(textwrap.dedent(code), timeout=180, output_hook=hear)
        content = reply["content"]
        assert content.get("ename") == error, "\n".join([*printed, *content.get("traceback", [])])
        return "".join(printed)

    try:
        client.wait_for_ready(120)
        cell(SET_UP)
        yield cell, folder
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_fit_cell_again_with_more_epochs_and_after_deleting_the_directory(kernel):
    cell, folder = kernel
    cell("build(); fit('run', 2); first = weights()")
    assert "has finished already" in cell("fit('run', 2)")
    cell("assert (Steps.done, weights()) == (8, first)")
    assert "NOT EXACT" not in cell("fit('run', 3); assert (Steps.done, weights()) == (12, calm)")
    shutil.rmtree(folder / "run")
    cell("fit('run', 1); assert Steps.done == 16 and weights() != calm")
    shutil.rmtree(folder / "run")
    cell("build(); fit('run', 3); assert (Steps.done, weights()) == (12, calm)")


@pytest.mark.parametrize("again", ["", "build(); Steps.done = 6"], ids=["same", "rebuilt"])
def test_an_interrupt_saves_its_step_and_the_fit_goes_on_exactly(kernel, again):
    cell, folder = kernel
    name = f"stopped-{len(again)}"
    cell(f"build(); Steps.wait_at = 5; fit({name!r}, 3)", error="KeyboardInterrupt")
    assert max(Path(folder, name).glob("step-*")).name == "step-00000006"
    cell("assert Steps.done == model.optimizer.iterations.numpy() == 6")
    cell(again)
    assert "NOT EXACT" not in cell(f"fit({name!r}, 3)")
    cell("assert (Steps.done, weights()) == (12, calm)")


def test_an_interrupted_loop(kernel):
    cell, _ = kernel
    loop = """
        with resilient.Loop("loop", {"total": total}) as loop:
            for step in loop.steps(9):
                Steps().on_train_batch_begin(step)
                Steps().on_train_batch_end(total.assign_add(1))
    """
    cell("total = tf.Variable(0); Steps.done, Steps.wait_at = 0, 5")
    cell(loop, error="KeyboardInterrupt")
    cell("assert int(total) == resilient.load('loop')['total'] == 6")
    cell(loop)
    cell("assert int(total) == Steps.done == 9")
