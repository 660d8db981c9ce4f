"""The journal is written with no append, and read within limits."""

import json
import os
from pathlib import Path

import pytest
from helpers import count_to, events

from resilient.store import journal, run
from resilient.store.disk import Disk
from resilient.store.journal import Journal


def write(attempt, count, rank=0):
    pen = Journal(run.resolve("run"), attempt, rank)
    pen.writes = True
    for number in range(count):
        pen.record("save", step=number, padding="x" * 1000)
        pen.flush(60)
    pen._eraser.join()


def places():
    return [(event["attempt"], event["step"]) for event in events("save")]


def test_pages_stay_few_and_every_event_stays_once():
    for attempt in range(1, 31):
        write(attempt, 5)
    assert places() == [(attempt, step) for attempt in range(1, 31) for step in range(5)]
    assert len(os.listdir("run/journal")) == 3


def test_a_straggler_and_a_rescuer_write_beside_the_leader():
    write(2, 2)
    write(1, 1)
    write(2, 1, rank=1)
    assert places() == [(1, 0), (2, 0), (2, 1), (2, 0)]


def test_a_page_that_is_replaced_while_it_is_read(monkeypatch):
    write(1, 1)
    listed = Disk.list

    def then_replace(self, prefix):
        names = listed(self, prefix)
        monkeypatch.setattr(Disk, "list", listed)
        write(2, 1)
        return names

    monkeypatch.setattr(Disk, "list", then_replace)
    assert places() == [(1, 0), (2, 0)]


EVENT = '{"event": "start", "attempt": %s, "time": %s, "more": %s}'
BAD_LINES = {
    "torn": '{"time": 1, "att',
    "brackets": "[" * 2000,
    "nested": EVENT % (1, 1, "[" * 100_000),
    "NaN": EVENT % (1, "NaN", 1),
    "huge": EVENT % (10**400, 1, 1),
    "long": EVENT % (1, 1, json.dumps("x" * 2**20)),
}


@pytest.mark.parametrize("kind", BAD_LINES)
def test_a_bad_line_is_skipped(kind):
    count_to(1)
    for path in [*Path("run/journal").iterdir(), Path("run/journal.jsonl")]:
        with open(path, "a") as file:
            file.write(BAD_LINES[kind])
    assert count_to(2) == 1
    assert [event["attempt"] for event in events("start")] == [1, 2]


def test_only_the_end_of_a_huge_journal_is_read(capsys):
    Path("run").mkdir()
    with open("run/journal.jsonl", "w") as file:
        file.write(EVENT % (1, 1, 1) + "\n")
        file.seek(1 << 40)  # more than any memory, and none of the disk
        file.write("\n" + EVENT % (7, 1, 1) + "\n")
    assert count_to(1) == 0
    assert [event["attempt"] for event in events("start")] == [7, 8]
    assert f"Only its last {journal.MOST_BYTES >> 20} MiB" in capsys.readouterr().err
    os.remove("run/journal.jsonl")
