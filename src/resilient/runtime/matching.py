"""Which saved array belongs to which part of the live state, when the script has changed."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import tensorflow as tf

from resilient.errors import CheckpointError
from resilient.log import listing
from resilient.runtime.walk import Contents
from resilient.store.arrays import OBJECT, Array

COPY = "@"  # "name@1" is a variable's value on this worker's second device
RESUME_REMEDY = (
    "Resume with the model that saved it, or use a new run directory. To let a part such as a new "
    "optimizer start afresh, name it in may_change."
)


@dataclass
class Match:
    arrays: dict[str, Array]  # by their live names. Whatever has none starts afresh.
    changed: dict[str, list[str]] = field(default_factory=dict)  # the misfits that were allowed


def variable_name(name: str) -> str:
    stem, mark, index = name.rpartition(COPY)
    return stem if mark and index.isdecimal() else name


def is_under(name: str, path: str) -> bool:
    return name == path or name.startswith((f"{path}/", f"{path}{COPY}"))


def metric_labels(found: Contents) -> dict[str, str]:
    """What tells each metric from the others, when its place in a list has changed."""
    return {
        path: f"{re.sub(r'/[0-9]+', '', path)} {type(metric).__name__} {metric.name}"
        for path, metric in sorted(found.metrics.items())
        if any(name.rpartition("/")[0] == path for name in found.variables)
    }


def match(
    found: Contents,
    saved: Mapping[str, Array],
    saved_metrics: Mapping[str, str] | None,
    *,
    late: Collection[str],
    may_change: Iterable[str],
    optional: Iterable[str],
) -> tuple[Match, dict[str, str]]:
    """Gives the match, and the problems by name that stand in its way.

    Variables in `late` will be made later. Things under a path in `optional` may come and go.
    """
    metrics = metric_labels(found)
    if saved_metrics is None:  # Older checkpoints don't say, so the paths have to do.
        saved_metrics = _guess_metrics(saved, metrics)
    arrays, new_metrics = _follow_metrics(saved, saved_metrics, metrics)
    arrays |= {name: array for name, array in saved.items() if name in late and name not in arrays}
    rates = [f"{name}/learning_rate" for name in found.optimizers]  # A schedule has no variable.
    free = [*optional, *new_metrics, *rates]
    problems = misfits(found, arrays)
    live = found.variables.keys() | found.objects.keys() | found.adapted.keys()
    for name in [name for name in arrays if variable_name(name) not in live]:
        if variable_name(name) in late:
            continue
        if not name.endswith("/adapted"):
            problems[name] = f"{_describe(arrays[name])} in the checkpoint, not in state"
    result = Match(arrays)
    for path in [*may_change, *metrics]:
        misfit = [name for name in sorted(problems) if is_under(name, path)]
        misfit = [name for name in misfit if not any(is_under(name, each) for each in free)]
        if misfit:
            result.changed[path] = [f"{name}: {problems[name]}" for name in misfit]
            free.append(path)
            result.arrays = {n: a for n, a in result.arrays.items() if not is_under(n, path)}
    for name in [name for name in problems if any(is_under(name, path) for path in free)]:
        del problems[name]
        result.arrays.pop(name, None)
    return result, problems


def _guess_metrics(saved: Mapping[str, Array], live: Mapping[str, str]) -> dict[str, str]:
    """If a model has other compiled metrics than it had, they all start afresh."""
    compiled = {name.rpartition("/")[0] for name in saved if "/compile_metrics/" in name}
    if compiled == {path for path in live if "/compile_metrics/" in path}:
        compiled = set()
    same = {path: label for path, label in live.items() if path not in compiled}
    return dict.fromkeys(compiled, "") | {
        path: label for path, label in same.items() if any(is_under(name, path) for name in saved)
    }


def _follow_metrics(
    saved: Mapping[str, Array], before: Mapping[str, str], now: Mapping[str, str]
) -> tuple[dict[str, Array], list[str]]:
    """Renames each metric's arrays, and drops a removed one's. Also gives the new metrics."""
    moves: dict[str, str] = {}
    for numbers in ("$", r"_\d+"):  # Keras numbers the names that it makes up as it goes along.
        for old, label in before.items():
            for new in (path for path in now if path not in moves.values()):
                if old not in moves and re.sub(numbers, "", label) == re.sub(numbers, "", now[new]):
                    moves[old] = new
    arrays = {}
    for name, array in saved.items():
        owner, _, last = name.rpartition("/")
        if owner in moves:
            arrays[f"{moves[owner]}/{last}"] = array
        elif owner not in before:
            arrays[name] = array
    return arrays, [path for path in now if path not in moves.values()]


def _describe(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def misfits(found: Contents, arrays: Mapping[str, Array]) -> dict[str, str]:
    """The live things that `arrays` can't be put into."""
    problems = {}
    for name, variable in found.variables.items():
        value = variable.value
        dtype = OBJECT if value.dtype == tf.string else value.dtype.name
        live = f"{dtype}{value.shape.as_list() if value.shape.rank is not None else '[...]'}"
        if name not in arrays:
            problems[name] = f"{live} in state, not in the checkpoint"
        elif arrays[name].dtype != dtype or not value.shape.is_compatible_with(arrays[name].shape):
            problems[name] = f"{live} in state, {_describe(arrays[name])} in the checkpoint"
    for name in found.objects:
        if name not in arrays or arrays[name].dtype != OBJECT:
            problems[name] = "an object in state, not in the checkpoint"
    for name, each in found.adapted.items():
        if not each.restorable and name in arrays and arrays[name].value() != each.get():
            problems[name] = "a table with other contents than it had, which can't be restored"
    return problems


def does_not_fit(
    step: int | None, problems: Mapping[str, str], remedy: str = RESUME_REMEDY
) -> CheckpointError:
    which = "The checkpoint" if step is None else f"The checkpoint of step {step}"
    lines = [f"{name}: {problem}" for name, problem in sorted(problems.items())]
    return CheckpointError(
        f"{which} does not fit state:{listing(lines, 50)}\n{remedy} resilient.load() gives the "
        "arrays by name."
    )
