"""usage: resilient report [--output FILE] DIR

Writes one self-contained HTML page on a run: its progress, and where its time went.
"""

import html
import io
import itertools
import os
from collections.abc import Callable
from typing import Any

from absl import flags
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from resilient import paths
from resilient.cli import status
from resilient.errors import ConfigError, RefusedError
from resilient.store import journal, story
from resilient.store.objects import Objects, is_url, locate
from resilient.store.run import REPORT

_COLOURS = dict(zip(story.USES, ["#2b7bba", "#3a9e5f", "#b5b5b5", "#d1495b"], strict=True))
_MARK = '<meta name="generator" content="resilient report">'
_LARGEST_PAGE = 256 << 20
_FEW_ATTEMPTS = 20  # A pool's run with more gets smaller marks, and a table that unfolds.
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 60rem; margin: 2rem auto;
  padding: 0 1rem }
h1 { font-size: 1.4rem; margin: 0; overflow-wrap: anywhere } h2 { font-size: 1.1rem }
svg { width: 100%; height: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .2rem .6rem; border-bottom: 1px solid #ddd }
li { white-space: pre-wrap }
"""


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("output", None, "By default, DIR/report.html.", flag_values=values)


def main(values: flags.FlagValues, arguments: list[str]) -> int:
    path, events = status.open_run(arguments)
    if not events:
        raise ConfigError(f"{path} has no journal, so there is nothing to plot.")
    page = _page(path, events).encode(errors="replace")
    if values.output is None:
        print(_write_in_run(path, page))
    else:
        _write(values.output, page)
        print(values.output)
    return 0


def _write_in_run(path: Objects, page: bytes) -> str:
    output = f"{path}/{REPORT}"
    try:
        old = path.read(REPORT, _LARGEST_PAGE)
        if old is not None and _MARK.encode() not in old:
            raise ConfigError(f"{output} is someone else's file. Choose another with --output.")
        _replace(path, REPORT, page)
    except RefusedError as error:
        raise ConfigError(f"{error}.\nWrite the page elsewhere with --output.") from error
    return output


def _write(output: str, page: bytes) -> None:
    role = "the file for --output"
    if is_url(location := locate(output, role, folder=False)):
        folder, _, name = location.rpartition("/")
        _replace(Objects.at(folder), name, page)
    else:  # Not at `location`: /dev/stdout may lead to a pipe, which has no path.
        with paths.using(output, role), open(os.path.expanduser(output), "wb") as file:
            file.write(page)


def _replace(objects: Objects, name: str, content: bytes) -> None:
    if not objects.create(name, content):
        objects.delete(name)
        objects.create(name, content)


def _page(path: Objects, events: list[journal.Event]) -> str:
    attempts = story.attempts(events)
    state, name = status.state_of(path, attempts), html.escape(path.location.rpartition("/")[2])
    seconds = story.totals(attempts)
    stretches = story.stretches(attempts)
    hosts = f"\nHosts: {status.hosts_summary(stretches, state)}." if stretches else ""
    reasons = status.reason_lines(attempts)
    exact = (
        f"<p>The run is not exact:</p><ul>{''.join(f'<li>{html.escape(r)}</li>' for r in reasons)}"
        "</ul>"
        if reasons
        else "<p>The run is exact, as far as its journal knows.</p>"
    )
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">{_MARK}
<meta name="viewport" content="width=device-width"><title>{name}</title><style>{_STYLE}</style>
<h1>{name}</h1>
<p>{state.capitalize()}, at step {attempts[-1].last_step:,} in attempt {attempts[-1].number}.
Useful training took
{story.useful_share(attempts) or 0:.0%} of {status.duration(sum(seconds.values()))}.{hosts}</p>
{exact}
<h2>Progress</h2>{_svg(_progress(events, attempts))}
<h2>Where the time went</h2>{_svg(_time_used(seconds))}
<h2>Attempts</h2>
{_attempts(attempts, state)}</html>
"""


def _is_crowded(attempts: list[story.Summary]) -> bool:
    return len(attempts) > _FEW_ATTEMPTS and bool(story.stretches(attempts))


def _attempts(attempts: list[story.Summary], state: str) -> str:
    head = "".join(f"<th>{column}</th>" for column in status.attempt_columns(attempts))
    rows = [
        "<tr>" + "".join(f"<td>{html.escape(cell)}</td>" for cell in row) + "</tr>\n"
        for row in status.attempt_rows(attempts, state)
    ]

    def table(part: list[str]) -> str:
        return f"<table><tr>{head}</tr>\n{''.join(part)}</table>"

    if not _is_crowded(attempts):
        return table(rows)
    earlier, last = rows[:-_FEW_ATTEMPTS], rows[-_FEW_ATTEMPTS:]
    summary = f"<summary>Earlier attempts ({len(earlier)})</summary>"
    return f"<details>{summary}{table(earlier)}</details>\n{table(last)}"


def _progress(events: list[journal.Event], attempts: list[story.Summary]) -> Figure:
    pooled, crowded = bool(story.stretches(attempts)), _is_crowded(attempts)
    figure = Figure(figsize=(9, 4.9 if pooled else 3.6), layout="constrained")
    panels: Any = figure.subplots(2, sharex=True, height_ratios=[5, 2]) if pooled else None
    axes: Any = panels[0] if pooled else figure.subplots()
    origin, span = attempts[0].began, attempts[-1].ended - attempts[0].began
    unit, size = (
        ("hours", 3600) if span > 7200 else ("minutes", 60) if span > 300 else ("seconds", 1)
    )

    def at(moment: float) -> float:
        return (moment - origin) / size

    def shade(spans: list[tuple[float, float]], colour: str, label: str) -> None:
        if spans:
            bars = [(at(start), at(end) - at(start)) for start, end in spans]
            where = axes.get_xaxis_transform()
            axes.broken_barh(bars, (0, 1), transform=where, color=colour, label=label, lw=0)

    trained = [attempt for attempt in attempts if attempt.progress]
    gaps = [(a.progress[-1][0], b.progress[0][0]) for a, b in itertools.pairwise(trained)]
    shade(gaps, "#e8e8e8", "downtime")
    ends = {attempt.number: attempt.ended for attempt in attempts}
    notices = [event for event in events if event["event"] == "notice"]
    graced = [e for e in notices if story.number(e, "seconds_left")]
    shade([(e["time"], ends[e["attempt"]]) for e in graced], "#fdebc4", "countdown")
    for attempt in trained:
        times, steps = zip(*attempt.progress, strict=True)
        label = "training" if attempt is trained[0] else None
        axes.plot([at(t) for t in times], steps, color=_COLOURS["training"], label=label)
    if notices:
        times, where = tuple(at(e["time"]) for e in notices), axes.get_xaxis_transform()
        top, style = (0.04, "solid") if crowded else (1, "dashed")
        axes.vlines(times, 0, top, "#e69500", style, label="notice", transform=where, lw=1)
    for label, marker, use in [("save", "o", "saving"), ("rescue", "X", "redone")]:
        saves = [
            e
            for e in events
            if e["event"] == "save" and (e.get("kind") == "rescue") == (label == "rescue")
        ]
        if saves:
            points = [at(e["time"]) for e in saves], [story.number(e, "step") for e in saves]
            axes.plot(*points, marker, color=_COLOURS[use], label=label, ms=3 if crowded else None)
    if pooled:
        _hosts(panels[1], attempts, at)
    axes.set(ylabel="step")
    figure.axes[-1].set(xlabel=f"wall time ({unit})")
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper center", ncols=6, frameon=False)
    return figure


def _hosts(axes: Any, attempts: list[story.Summary], at: Callable[[float], float]) -> None:
    """A block for each attempt. The gaps are the times in which no group trained."""
    known = [attempt for attempt in attempts if attempt.hosts]
    counts, starts, ends = zip(*((a.hosts, at(a.began), at(a.ended)) for a in known), strict=True)
    widths = [end - start for start, end in zip(starts, ends, strict=True)]
    axes.bar(starts, counts, widths, align="edge", color="#b9d5ea", lw=0)
    axes.hlines(counts, starts, ends, color=_COLOURS["training"])
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5]))
    axes.set(ylabel="hosts", ylim=(0, 1.1 * max(counts)))
    axes.use_sticky_edges = False
    axes.spines[["top", "right"]].set_visible(False)


def _time_used(seconds: dict[str, float]) -> Figure:
    figure = Figure(figsize=(9, 1.4), layout="constrained")
    axes: Any = figure.subplots()
    total = sum(seconds.values()) or 1
    bars = axes.barh(list(seconds), list(seconds.values()), color=list(_COLOURS.values()))
    labels = [f"{status.duration(each)} ({each / total:.0%})" for each in seconds.values()]
    axes.bar_label(bars, labels, padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    return text.getvalue()[text.getvalue().index("<svg") :]
