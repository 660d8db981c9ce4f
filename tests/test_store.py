"""The checkpoint format."""

import json
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import ROOT, assert_codes
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import resilient
from resilient import journal, testing
from resilient.store import layout
from resilient.store.arrays import Array


@seed(0)
@settings(max_examples=50, deadline=None, database=None)
@given(st.lists(st.sampled_from([0, 1, 63, 5000, 3_000_000]), max_size=6), st.integers(1, 5))
def test_shares_are_even_and_cover_every_byte(sizes, workers):
    rng = np.random.default_rng(0)
    arrays = {
        f"a{n}": Array.of(rng.integers(0, 256, size, np.uint8)) for n, size in enumerate(sizes)
    }
    shares = [layout.share(arrays, (), rank, workers) for rank in range(workers)]
    written = [sum(entry.size for entry in share.entries) for share in shares]
    assert sum(written) == sum(sizes) and max(written) - min(written) <= 1
    blocks = {share.part: share.blocks for share in shares}
    read = {
        entry.name: b"".join(
            blocks[p][b].joined()[start : start + n].tobytes() for p, b, start, n in entry.pieces
        )
        for entry in layout.merge([share.entries for share in shares])
    }
    assert read == {name: array.data.tobytes() for name, array in arrays.items()}


def test_equal_arrays_are_stored_once_in_plain_orbax_parts(toy):
    toy(steps=2, ballast=16, batch_norm=True)
    folder = Path("run/step-00000002").resolve()
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["format"], manifest["step"], manifest["workers"]) == (1, 2, 2)
    own = {entry["name"] for entry in manifest["arrays"] if entry["worker"] is not None}
    assert own == {"model/layers/1/moving_mean", "model/layers/1/moving_variance"}
    for rank in (0, 1):
        blocks = ocp.PyTreeCheckpointer().restore(folder / f"part-{rank}")
        assert sum(block.nbytes for block in blocks.values()) == pytest.approx(8 << 20, rel=0.01)
    assert sum(manifest["files"].values()) == pytest.approx(16 << 20, rel=0.01)
    assert (resilient.load("run")["ballast/3"] == 3.5).all()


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


def test_the_journal_outlives_a_torn_line(tmp_path):
    pen = journal.Journal(tmp_path, 1, leader=True)
    pen.record("start")
    with open(journal.FILE, "a") as file:
        file.write('{"time": 1, "att')
    pen.record("exit")
    assert [event["event"] for event in journal.read(tmp_path)] == ["start", "exit"]


def test_loading_an_empty_directory():
    with pytest.raises(resilient.ResilientError, match="holds no checkpoint"):
        resilient.load("nowhere")


def test_large_arrays_that_differ_are_found_and_a_single_one_is_split(script):
    path = script("""
        resilient.init()
        own, huge = np.zeros(1 << 20, np.int32), np.arange(1 << 21, dtype=np.int32)
        own[-1] = rank
        with resilient.Loop("run", {"own": tf.Variable(own), "huge": tf.Variable(huge)}) as loop:
            list(loop.steps(1))
    """)
    assert_codes(testing.run(path), [0, 0])
    assert [resilient.load("run", worker=rank)["own"][-1] for rank in (0, 1)] == [0, 1]
    assert (resilient.load("run")["huge"] == np.arange(1 << 21)).all()
    manifest = json.loads(Path("run/step-00000001/manifest.json").read_text())
    [huge] = [entry for entry in manifest["arrays"] if entry["name"] == "huge"]
    assert [(part, size) for part, _, _, size in huge["pieces"]] == [
        ("part-0", 4 << 20),
        ("part-1", 4 << 20),
    ]
    assert sum(manifest["files"].values()) == pytest.approx(16 << 20, rel=0.01)
