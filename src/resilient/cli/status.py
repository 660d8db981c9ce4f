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

from resilient.errors import ConfigError
from resilient.inexact import Reason
from resilient.store import attempt, inventory, journal, live, run, story
from resilient.store.keeping import way_back
from resilient.store.objects import Objects, is_url

_ATTEMPT_COLUMNS = "workers", "steps", "ended", "steps lost", "time to recover"
_CHECKPOINT_COLUMNS = "step", "size", "kind", "age", "condition", "kept as", "metrics"
_STRETCHES_SHOWN = 8


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "verify", False, "Check every checksum; exit 1 on damage or NaN.", flag_values=values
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
    # The journal has a line only now and then, so a live run's last beat counts as one more.
    if events and (news := live.news(path)) and news.steps_per_second:
        beat = {"time": news.step_time, "event": "beat", "step": news.step}
        events.append(beat | {"attempt": events[-1]["attempt"]})
    return path, events


def main(values: flags.FlagValues, arguments: list[str]) -> int:
    path, events = open_run(arguments)
    attempts = story.attempts(events)
    checkpoints = inventory.checkpoints(
        path, story.history(attempts).last_saved, verify=values.verify
    )
    aside = [{"step": each.step, "folder": each.name} for each in run.rolled_back(path)]
    news = live.news(path)
    state, useful = state_of(path, attempts), story.useful_share(attempts)
    reasons, stretches = story.reasons(attempts), story.stretches(attempts)
    if values.json:
        hidden = "progress", "saves", "inexact"
        rows = [{k: v for k, v in vars(a).items() if k not in hidden} for a in attempts]
        whole = {"state": state, "exact": not reasons, "reasons": reasons, "useful_share": useful}
        whole |= {"progress": news and _progress(news), "attempts": rows}
        whole |= {"hosts": [vars(each) for each in stretches]}
        print(json.dumps(whole | {"checkpoints": checkpoints, "set_aside": aside}, indent=2))
    else:
        width = None if sys.stdout.isatty() else 1000  # One line a row, for grep.
        console = Console(markup=False, highlight=False, emoji=False, width=width)
        console.print(f"{path}: {state}", soft_wrap=True)
        if news:
            console.print(_progress_line(news), soft_wrap=True)
        elif state == "live" and events:
            age = duration(time.time() - events[-1]["time"])
            console.print(f"steps and times are as of the journal's last line, {age} ago")
        console.print("exact: no" if reasons else "exact: yes, as far as the journal knows")
        for line in reason_lines(attempts):
            console.print(textwrap.indent(line, "  "), soft_wrap=True)
        if useful is not None:
            console.print(f"useful share of wall time: {useful:.0%}")
        if stretches:
            console.print(f"hosts: {hosts_summary(stretches, state)}", soft_wrap=True)
        if len(stretches) > 1:
            console.print(f"hosts over time: {_hosts_over_time(stretches)}", soft_wrap=True)
        if len(attempts) > 20:
            console.print(f"the last 20 of {len(attempts)} attempts; --json gives all")
        console.print(_table(attempt_columns(attempts), attempt_rows(attempts, state)[-20:]))
        rows_of_text = [_checkpoint_row(each, values.verify) for each in checkpoints]
        console.print(_table(_CHECKPOINT_COLUMNS, rows_of_text))
        if aside:
            names = ", ".join(str(each["folder"]) for each in aside)
            console.print(f"set aside by a rollback, and yours to remove: {names}", soft_wrap=True)
        if checkpoints and checkpoints[0]["finite"] is False:
            good = [each["step"] for each in checkpoints if each["finite"] is not False]
            text = f"THE WEIGHTS ARE NOT FINITE. {way_back(path, next(iter(good), None))}"
            console.print(text, soft_wrap=True)
    bad = any(each["problem"] or each["finite"] is False for each in checkpoints)
    return int(values.verify and bad)


def _progress(news: live.News) -> dict[str, Any]:
    names = "time", "step", "goal", "steps_per_second", "seconds_left"
    return {name: getattr(news, name) for name in names}


def _progress_line(news: live.News) -> str:
    parts = [f"step {news.step}" + (f" of {news.goal}" if news.goal else "")]
    if rate := news.steps_per_second:
        parts.append(f"{rate:,.1f} steps a second" if rate >= 1 else f"{duration(1 / rate)} a step")
    if news.seconds_left is not None:
        parts.append(f"about {duration(news.seconds_left)} left")
    return f"{', '.join(parts)} (as of {duration(time.time() - news.time)} ago)"


def state_of(path: Objects, attempts: list[story.Summary]) -> str:
    return "live" if attempt.looks_live(path) else story.state(path, attempts)


def hosts_summary(stretches: list[story.Stretch], state: str) -> str:
    counts = [each.hosts for each in stretches]
    text = f"{counts[-1]} {'now' if state == 'live' else 'at the end'}"
    if min(counts) == max(counts):
        return f"{text}, as in every attempt"
    text += f", between {min(counts)} and {max(counts)}"
    if seconds := sum(each.seconds for each in stretches):
        text += f", {sum(each.hosts * each.seconds for each in stretches) / seconds:.1f} on average"
    return text


def _hosts_over_time(stretches: list[story.Stretch]) -> str:
    parts = [f"{each.hosts} for {duration(each.seconds)}" for each in stretches[-_STRETCHES_SHOWN:]]
    earlier = len(stretches) - len(parts)
    return ", ".join([f"({earlier} earlier)"] * bool(earlier) + parts)


def reason_lines(attempts: list[story.Summary]) -> list[str]:
    reasons = story.reasons(attempts)
    # A pool's changes of size are routine, and would crowd out the other reasons.
    resizes = [each for each in reasons if each["reason"] == Reason.WORKER_COUNT]
    folded = resizes[1:] if story.stretches(attempts) else []
    lines = [f"attempt {r['attempt']}: {r['message']}" for r in reasons if r not in folded]
    if folded:
        lines.insert(reasons.index(resizes[0]) + 1, "the number of workers changed again later")
    return lines[:20] + [f"... and {len(lines) - 20} more; --json gives all"] * (len(lines) > 20)


def attempt_columns(attempts: list[story.Summary]) -> tuple[str, ...]:
    return "attempt", *["hosts"] * bool(story.stretches(attempts)), *_ATTEMPT_COLUMNS


def attempt_rows(attempts: list[story.Summary], state: str) -> list[list[str]]:
    pooled = bool(story.stretches(attempts))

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
            *[known(each.hosts)] * pooled,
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


def _checkpoint_row(row: dict[str, Any], verified: bool) -> list[str]:
    condition = "verified" if verified else "not verified"
    condition = row["problem"] or ("NOT FINITE" if row["finite"] is False else condition)
    if row["kind"] is None:
        return [str(row["step"]), "", "", "", condition]
    size, age = filesize.decimal(row["bytes"]), duration(time.time() - row["time"])
    values = {name: "NaN" if v is None else f"{v:.5g}" for name, v in row["metrics"].items()}
    metrics = ", ".join(f"{name} {value}" for name, value in values.items())
    kept = ", ".join(row["kept"]) or "due to go"
    return [str(row["step"]), size, str(row["kind"]), age, condition, kept, metrics]


def _table(columns: tuple[str, ...], rows: list[list[str]]) -> Table:
    table = Table(*columns)
    for row in rows:
        table.add_row(*row)
    return table
