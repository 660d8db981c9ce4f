"""The checkpoint format, with Orbax as its judge."""

import functools
import json
import math
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorflow as tf
from helpers import ROOT, SCRIPTS, assert_codes, checkpoints, events, folders
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import resilient
from resilient import testing
from resilient.store import layout
from resilient.store.arrays import Array, unpack


def orbax_restore(folder):
    return ocp.PyTreeCheckpointer().restore(Path(folder).resolve())


def assert_orbax_agrees(folder, loaded):
    tree = orbax_restore(folder)
    assert tree.keys() == loaded.keys()
    for name, value in loaded.items():
        assert (tree[name].dtype, tree[name].shape) == (value.dtype, value.shape), name
        assert tree[name].tobytes() == value.tobytes(), name


class Holding:
    def __init__(self, value):
        self.value = value

    def get_state(self):
        return self.value

    def set_state(self, value):
        self.value = value


def save(state):
    with resilient.Loop("run", state) as loop:
        list(loop.steps(1))
    return "run/step-00000001"


@seed(0)
@settings(max_examples=50, deadline=None, database=None)
@given(st.lists(st.sampled_from([0, 1, 63, 5000, 9_000_001]), max_size=6), st.integers(1, 5))
def test_shares_are_even_and_cover_every_byte(sizes, workers):
    rng = np.random.default_rng(0)
    arrays = {
        f"a{n}": Array.of(np.frombuffer(rng.bytes(size), "u1")) for n, size in enumerate(sizes)
    }
    places = layout.Layout(arrays, range(workers), "label")
    shares = [
        {file: b"".join(chunks) for file, chunks in places.files_of(rank).items()}
        for rank in range(workers)
    ]
    for share in shares:  # to within a chunk
        assert abs(sum(map(len, share.values())) - sum(sizes) / workers) < 4 << 20
    files = {file: content for share in shares for file, content in share.items()}
    assert {file: len(content) for file, content in files.items()} == places.sizes
    read = {
        entry.name: b"".join(files[file][at : at + size] for file, at, size in entry.pieces)
        for entry in places.entries()
    }
    assert read == {name: array.data.tobytes() for name, array in arrays.items()}


@seed(0)
@settings(max_examples=300, deadline=None, database=None)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=2), st.sampled_from([64, 1000, 9999]))
def test_chunks_are_small_and_waste_little(shape, most):
    size = 4 * math.prod(shape)
    cut = layout.grid(tuple(shape), size, most)
    assert sum(cut.sizes) == size and cut.chunk_bytes == 4 * math.prod(cut.chunk) <= most
    assert len(set(cut.keys)) == math.prod(
        -(-a // b) for a, b in zip(shape, cut.chunk, strict=True)
    )
    assert len(cut.keys) * cut.chunk_bytes <= 1.01 * size


def test_orbax_gives_the_named_arrays_and_worker_0s_values(toy):
    toy(steps=2, ballast=16, batch_norm=True, walkers=True)
    folder = Path("run/step-00000002")
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["format"], manifest["step"], manifest["workers"]) == (2, 2, 2)
    own = {entry["name"] for entry in manifest["arrays"] if entry["worker"] is not None}
    assert own == {"model/layers/1/moving_mean", "model/layers/1/moving_variance", "walkers"}
    for rank in (0, 1):  # Equal arrays are stored once, half by each worker.
        written = sum(p.stat().st_size for p in folder.glob(f"ocdbt.process_{rank}/d/*"))
        assert written == pytest.approx(8 << 20, rel=0.01)
    assert [resilient.load("run", worker=rank)["walkers"] for rank in (0, 1)] == [3, 6]
    assert_orbax_agrees(folder, resilient.load("run"))
    shutil.copytree(folder, "a copy")
    shutil.rmtree("run")
    code = """if True:
        import os, sys, orbax.checkpoint as ocp
        sys.modules["resilient"] = None
        tree = ocp.PyTreeCheckpointer().restore(os.path.abspath("a copy"))
        print(tree["walkers"], tree["ballast/3"].mean(), tree["data/position"])
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[3.] 3.5 2\n"


def test_orbax_reads_every_shape_and_dtype():
    rng = np.random.default_rng(0)
    dtypes = ["bool", "int8", "uint16", "int64", "float16", "float32", "float64", "complex64"]
    dtypes += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    values = {np.dtype(each).name: rng.uniform(0, 9, (2, 3)).astype(each) for each in dtypes}
    shapes = [(), (0,), (3, 0, 2), (1_500_001,), (1031, 1031), (3, 1_100_003), (2, 1, 7, 200_001)]
    values |= {f"é {shape}.x": np.asarray(rng.random(shape, np.float32)) for shape in shapes}
    values["scalar bfloat16"] = np.array(1.5, ml_dtypes.bfloat16)
    folder = save({name: tf.Variable(value) for name, value in values.items()})
    assert_orbax_agrees(folder, values)
    assert_orbax_agrees(folder, resilient.load("run"))


def test_orbax_reads_the_values_inside_objects():
    table = np.arange(5000.0).reshape(50, 100)
    numbers = {"n": 3, "x": [0.5, True, None], "table": table.T, "again": table, "no": table[:0]}
    texts = {"text": "é", "a~b": "c", "blob": b"\xff" * 2000, "huge": 1 << 100}
    many = [0] * 10_001
    folder = save(
        {"numbers": Holding(numbers), "texts": Holding(texts), "many": Holding(many)}
        | {"word": tf.Variable("one"), "words": tf.Variable(["a", "b"])}
    )
    tree, loaded = orbax_restore(folder), resilient.load("run")
    for name in ("n", "x/0", "x/1", "table", "again", "no"):
        np.testing.assert_array_equal(
            tree[f"numbers/{name}"], loaded[f"numbers/{name}"], strict=True
        )
    assert (tree["texts/text"], tree["texts/huge"]) == ("é", str(1 << 100))
    assert (bytes(tree["texts/blob"]), bytes(tree["texts/a~b"])) == (texts["blob"], b"c")
    assert (tree["word"], tree["words"]) == ("b'one'", "[b'a', b'b']")
    assert unpack(bytes(tree["many"])) == many
    assert tree.keys() - {"many"} == {name for name in loaded if not name.startswith("many/")}


def test_training_leaves_jax_and_logging_alone(script):
    path = script("""
        import absl.logging, jax
        settings = lambda: (dict(jax.config.values), [*absl.logging.get_absl_logger().filters])
        before = settings()
        with resilient.Loop("run", {"v": tf.Variable(0)}) as loop:
            list(loop.steps(1))
        assert settings() == before and not jax._src.xla_bridge._backends
    """)
    assert_codes(testing.run(path, workers=1), [0])


def test_loading_an_empty_directory():
    with pytest.raises(resilient.ResilientError, match="holds no checkpoint"):
        resilient.load("nowhere")


SPLIT = """
    resilient.init()
    own, huge = np.zeros(1 << 20, np.int32), tf.Variable(tf.range(int(sys.argv[1])))
    own[-1] = rank
    with resilient.Loop("run", {"own": tf.Variable(own), "huge": huge}) as loop:
        list(loop.steps(1))
"""


@pytest.mark.parametrize("length", [1 << 21, pytest.param(1 << 29, marks=pytest.mark.alone)])
def test_large_arrays_that_differ_are_found_and_a_single_one_is_split(script, length):
    assert_codes(testing.run(script(SPLIT), [length]), [0, 0])
    assert resilient.load("run", worker=1)["own"][-1] == 1
    for read in (lambda: resilient.load("run"), lambda: orbax_restore("run/step-00000001")):
        arrays = read()
        assert arrays["own"][-1] == 0
        assert np.array_equal(arrays["huge"], np.arange(length, dtype=np.int32))
        del arrays
    for rank in (0, 1):
        files = Path(f"run/step-00000001/ocdbt.process_{rank}").rglob("*-*")
        assert sum(file.stat().st_size for file in files) == 2 * length + (4 << 20)
    shutil.rmtree("run")


@pytest.mark.parametrize(
    "fixture", sorted(ROOT.glob("tests/fixtures/format-*")), ids=lambda p: p.name
)
def test_every_released_format_opens_and_resumes(toy, fixture):
    shutil.copytree(fixture, "run")
    first, second = resilient.load("run"), resilient.load("run", worker=1)
    assert (first["trail"], first["data/position"], first["optimizer/iterations"]) == (1026, 3, 3)
    assert first["model/layers/0/kernel"].shape == (4, 8)
    assert (first["model/layers/1/moving_mean"] != second["model/layers/1/moving_mean"]).any()
    run = toy(steps=4, batch_norm=True)
    assert_codes(run, [0, 0])
    assert run.attempts[0].steps == [[3], [3]]
    assert "trail" in testing.differences("run", fixture)
    assert resilient.load("run")["trail"] == 1026 * 31 + 4


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    """The run directory of scripts/exact.py, undisturbed."""

    @functools.cache
    def directory(kind):
        path = tmp_path_factory.mktemp("exact")
        assert_codes(testing.run(SCRIPTS / "exact.py", [kind], directory=path), [0, 0])
        return path

    return directory


@pytest.mark.parametrize(
    "fixture", sorted(ROOT.glob("tests/fixtures/interrupted/*")), ids=lambda p: p.name
)
def test_an_interrupted_run_of_every_format_ends_exactly(exact, fixture):
    shutil.copytree(fixture, "run")
    kind = "keras" if "keras" in fixture.name else "loop"
    old, saves = checkpoints(), events("save")
    stop = saves[-1]["step"]
    faults = [testing.Fault(0, 8, phase="committed", signal=signal.SIGKILL, targets=[0, 1])]
    first = testing.run(SCRIPTS / "exact.py", [kind], faults=faults, restart=False)
    assert first.attempts[0].steps[0][0] == stop
    assert old[-1] in checkpoints()
    assert_codes(testing.run(SCRIPTS / "exact.py", [kind]), [0, 0])
    assert testing.differences("run", exact(kind)) == []
    assert folders() == folders(exact(kind)) and len(folders()) == 2
    assert events("save")[: len(saves)] == saves
    assert [event["attempt"] for event in events("start")] == [1, 2, 3]
    assert orbax_restore(f"run/{folders()[-1]}")["model/layers/0/kernel"].any()


@pytest.mark.long
def test_a_new_rate_that_format_1_cannot_tell_from_a_lowered_one_is_named():
    shutil.copytree(ROOT / "tests/fixtures/interrupted/format-1-loop", "run")
    Path("new.py").write_text((SCRIPTS / "exact.py").read_text().replace("1 / 16", "1 / 8"))
    assert "at the saved 0.0625, not at 0.125" in testing.run("new.py", ["loop"]).output


def test_a_prune_that_format_1_left_half_done_is_finished():
    shutil.copytree(ROOT / "tests/fixtures/interrupted/format-1-loop", "run")
    Path("run/step-00000004/manifest.json").rename("run/step-00000004/pruned.json")
    assert checkpoints() == ["step-00000006"]
    assert_codes(testing.run(SCRIPTS / "exact.py", ["loop"]), [0, 0])
    assert folders() == ["step-00000010", "step-00000012"]
