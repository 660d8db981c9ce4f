"""usage: resilient status [--verify] [--json] DIR

Shows a run's attempts and checkpoints. It only reads, so it is safe on a live run.
"""

import json
import sys
import textwrap
import time
from typing import Any

from absl import flags
from rich import filesize
from rich.console import Console
from rich.table import Table

from resilient.errors import CheckpointError, ConfigError, RefusedError
from resilient.store import attempt, journal, run, story
from resilient.store.objects import Objects, is_url

ATTEMPT_COLUMNS = "attempt", "workers", "steps", "ended", "steps lost", "time to recover"


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "verify", False, "Check every checksum; exit 1 on damage.", flag_values=values
    )
    flags.DEFINE_bool("json", False, "Print JSON, for scripts.", flag_values=values)


def open_run(arguments: list[str]) -> tuple[Objects, list[journal.Event]]:
    if len(arguments) != 1:
        raise flags.Error("Name one run directory.")
    path = run.resolve(arguments[0])
    events = journal.read(path)
    if not (events or run.checkpoints(path)):
        bucket = ", and check that the bucket exists" if is_url(path.location) else ""
        raise ConfigError(
            f"{path} holds no run. Give the directory that the script was given{bucket}."
        )
    return path, events


def main(values: flags.FlagValues, arguments: list[str]) -> int:
    path, events = open_run(arguments)
    attempts = story.attempts(events)
    described = (_describe(each, values.verify) for each in run.checkpoints(path))
    checkpoints = list(filter(None, described))
    checkpoints = _vanished(story.history(attempts).last_saved, checkpoints) + checkpoints
    state, useful = state_of(path, attempts), story.useful_share(attempts)
    reasons = story.reasons(attempts)
    if values.json:
        hidden = "progress", "saves", "inexact"
        rows = [{k: v for k, v in vars(a).items() if k not in hidden} for a in attempts]
        whole = {"state": state, "exact": not reasons, "reasons": reasons, "useful_share": useful}
        print(json.dumps(whole | {"attempts": rows, "checkpoints": checkpoints}, indent=2))
    else:
        width = None if sys.stdout.isatty() else 1000  # One line a row, for grep.
        console = Console(markup=False, highlight=False, emoji=False, width=width)
        console.print(f"{path}: {state}", soft_wrap=True)
        if state == "live" and events:
            age = duration(time.time() - events[-1]["time"])
            console.print(f"steps and times are as of the journal's last line, {age} ago")
        console.print("exact: no" if reasons else "exact: yes, as far as the journal knows")
        for line in reason_lines(reasons):
            console.print(textwrap.indent(line, "  "), soft_wrap=True)
        if useful is not None:
            console.print(f"useful share of wall time: {useful:.0%}")
        if len(attempts) > 20:
            console.print(f"the last 20 of {len(attempts)} attempts; --json gives all")
        console.print(_table(ATTEMPT_COLUMNS, attempt_rows(attempts, state)[-20:]))
        rows_of_text = [_checkpoint_row(each, values.verify) for each in checkpoints]
        console.print(_table(("step", "size", "kind", "age", "condition"), rows_of_text))
    return int(values.verify and any(each["problem"] for each in checkpoints))


def state_of(path: Objects, attempts: list[story.Summary]) -> str:
    if attempt.looks_live(path):
        return "live"
    reason = attempts[-1].reason if attempts else "unknown"
    return {"finished": "finished", "error": "failed"}.get(reason, "interrupted")


def reason_lines(reasons: list[dict[str, Any]]) -> list[str]:
    lines = [f"attempt {each['attempt']}: {each['message']}" for each in reasons]
    return lines[:20] + [f"... and {len(lines) - 20} more; --json gives all"] * (len(lines) > 20)


def attempt_rows(attempts: list[story.Summary], state: str) -> list[list[str]]:
    def ending(each: story.Summary) -> str:
        if each.reason == "unknown":
            return "running" if state == "live" and each is attempts[-1] else "killed, with no word"
        return (
            f"{each.reason}: {each.message.splitlines()[0][:80]}"
            if each.message.strip()
            else each.reason
        )

    def known(count: int | None) -> str:
        return "?" if count is None else str(count)

    return [
        [
            str(each.number),
            known(each.workers),
            f"{each.first_step} to {each.last_step}",
            ending(each),
            "" if each is attempts[-1] else known(each.steps_lost),
            "" if each.seconds_to_recover is None else duration(each.seconds_to_recover),
        ]
        for each in attempts
    ]


def duration(seconds: float) -> str:
    for unit, size in [("days", 86400), ("h", 3600), ("min", 60)]:
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{max(seconds, 0):.1f} s"


def _vanished(step: int, found: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A row for the last checkpoint that the journal knows of, if it is gone."""
    if not step or any(row["step"] >= step for row in found):
        return []
    row = dict.fromkeys(["bytes", "kind", "time", "folder"])
    return [row | {"step": step, "problem": "it was saved, but is gone"}]


def _describe(checkpoint: run.Checkpoint, verify: bool) -> dict[str, Any] | None:
    row: dict[str, Any] = dict.fromkeys(["bytes", "kind", "time", "problem"])
    row |= {"step": checkpoint.step, "folder": checkpoint.name}
    try:
        manifest = checkpoint.manifest()
        row |= {"bytes": manifest.size, "kind": manifest.kind, "time": manifest.time}
        if verify:
            from resilient.store import read  # NumPy is slow to import.

            read.verify(checkpoint, manifest)
    except RefusedError:  # It says nothing about the checkpoint.
        raise
    except CheckpointError as error:
        if checkpoint not in run.checkpoints(checkpoint.objects, checkpoint.step):
            return None  # A live run has just pruned it.
        row["problem"] = str(error)
    return row


def _checkpoint_row(row: dict[str, Any], verified: bool) -> list[str]:
    condition = row["problem"] or ("verified" if verified else "not verified")
    if row["kind"] is None:
        return [str(row["step"]), "", "", "", condition]
    age = duration(time.time() - row["time"])
    return [str(row["step"]), filesize.decimal(row["bytes"]), str(row["kind"]), age, condition]


def _table(columns: tuple[str, ...], rows: list[list[str]]) -> Table:
    table = Table(*columns)
    for row in rows:
        table.add_row(*row)
    return table
