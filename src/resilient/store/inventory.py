"""A run's checkpoints as `status` lists them."""

from typing import Any

from resilient.errors import CheckpointError, RefusedError
from resilient.store import keeping, run, threads
from resilient.store.keeping import Label, Labelled
from resilient.store.objects import Objects

Row = dict[str, Any]


def checkpoints(objects: Objects, last_saved: int, *, verify: bool) -> list[Row]:
    """Newest first. `last_saved` is the step that the journal says was saved last."""
    listed = run.checkpoints(objects)
    described = threads.each(lambda each: _describe(each, verify), listed, 1 if verify else 8)
    found = [each for each in described if each]
    whole = [(row, label) for row, label in found if label]
    if whole:
        labels, newest = [Labelled(row["step"], label) for row, label in whole], whole[0][1]
        reasons = keeping.reasons(labels, newest.keep, newest.keep_best)
        for (row, _), why in zip(whole, reasons, strict=True):
            row["kept"] = why
    rows = [row for row, _ in found]
    is_gone = last_saved and not any(row["step"] >= last_saved for row in rows)
    if is_gone and not run.is_rolled_back(objects, last_saved):
        rows.insert(0, _row(last_saved, None) | {"problem": "it was saved, but is gone"})
    return rows


def _row(step: int, folder: str | None) -> Row:
    unknown = dict.fromkeys(["bytes", "kind", "time", "problem", "finite"])
    return unknown | {"step": step, "folder": folder, "metrics": {}, "kept": []}


def _describe(checkpoint: run.Checkpoint, verify: bool) -> tuple[Row, Label | None] | None:
    row, label = _row(checkpoint.step, checkpoint.name), None
    try:
        manifest = checkpoint.manifest()
        row |= {"bytes": manifest.size, "kind": manifest.kind, "time": manifest.time}
        label = checkpoint.label(manifest)
        row |= {"metrics": label.metrics, "finite": label.finite}
        if verify:
            from resilient.store import read  # NumPy is slow to import.

            if not read.verify(checkpoint, manifest):
                row["finite"] = False
    except RefusedError:  # It says nothing about the checkpoint.
        raise
    except CheckpointError as error:
        if checkpoint not in run.checkpoints(checkpoint.objects, checkpoint.step):
            return None  # A live run has just pruned it.
        row["problem"] = str(error)
    return row, label
