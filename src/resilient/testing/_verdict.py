"""What a drill's runs show: whether they differ, from when, and the likely cause."""

import itertools
import random
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from resilient.errors import ConfigError
from resilient.log import listing
from resilient.runtime.read_ahead import LEFT_OUT
from resilient.testing import _alone, _resized
from resilient.testing._compare import differing, least_tolerance
from resilient.testing._drill import Drill, Kind, Pass, kind_of, schedule
from resilient.testing._faults import Fault
from resilient.testing._hosts import HostLoss, HostReturn

# Records of a fit's training metrics, which a lost worker's share of them goes into.
_FROM_METRICS = re.compile(r"callbacks/(History|CSVLogger)|logs$")
_FEWEST_STEPS = 4  # A fault needs a saved step before it, and two after it in which to stop.
_MOST_IDLE_RUNS = 3  # in which no fault has its effect
_UNSTEADY = (
    "unseeded randomness, ops that aren't deterministic, or the order of a set. Call keras.utils."
    "set_random_seed and tf.config.experimental.enable_op_determinism, and set PYTHONHASHSEED; or "
    "give --tolerance."
)


def verdict(drill: Drill, kinds: Sequence[Kind], count: int, seed: int) -> tuple[list[str], bool]:
    """Runs the drill. Gives the lines of its result, and whether it passed."""
    calm = drill.run("undisturbed")
    if broken := _not_numbers(calm):
        why = "FAILED: these are NaN even when undisturbed, which would hide any difference:"
        return [why + listing(broken)], False
    paths = {loop: min(names) for loop, names in calm.result._named.items() if calm.steps(loop)}
    if short := [path for loop, path in paths.items() if len(calm.steps(loop)) < _FEWEST_STEPS]:
        raise ConfigError(
            f"The script takes too few steps to be interrupted in {', '.join(short)}. Each loop or "
            f"fit needs {_FEWEST_STEPS} or more, or as many calls with steps_per_execution."
        )
    alone = _alone.compare(drill, calm) if calm.size > 1 else None
    owed = {loop: [kinds[n % len(kinds)] for n in range(max(count, len(kinds)))] for loop in paths}
    drill.places = [(loop, step) for loop in sorted(paths) for step in calm.steps(loop)[:-1]]
    runs: list[Pass] = []
    excused: set[str] = set()
    magnified: list[str] = []
    for rough in _interrupted(drill, calm, owed, seed):
        runs.append(rough)
        if problem := rough.result._moving_directory():
            return [*_summary(runs), f"FAILED: {problem}"], False
        names, fine = _differences(drill, calm, rough)
        excused |= fine
        if names and alone and _was_resized(rough):
            magnified, passed = _judge_resized(drill, calm, rough, alone, fine)
            if not passed:
                return _summary(runs, excused) + magnified, False
        elif names:
            return _summary(runs, excused) + _explain(drill, calm, rough, names), False
    lines = _summary(runs, excused)
    if left := [f"{kind} in {paths[loop]}" for loop in owed for kind in owed[loop]]:
        why = "FAILED: these faults led to no restart from a checkpoint, and so tested nothing:"
        return [*lines, why + listing(left)], False
    if alone:
        lines.append(alone.line)
        if alone.failed:
            return lines, False
    if iterators := _iterators(calm):
        lines.append(f"These iterators were judged only by their effect:{listing(iterators)}")
    if calm.was_capped:
        lines.append(f"Nothing after step {drill.cap} was run.")
    if magnified:
        return [*lines, *magnified, "PASSED: the runs differ no more than by rounding."], True
    if any(map(_was_resized, runs)):
        gap = max(least_tolerance(calm.finals(), run.finals(), excused) for run in runs)
        lines.append(f"The number of workers changed, and arrays differ by up to {gap:.1g}.")
    how = f"within {drill.tolerance:g}" if drill.tolerance else "bit for bit"
    what = "all other state" if excused or iterators else "all state"
    return [*lines, f"PASSED: the weights and {what} equal the undisturbed run's {how}."], True


def _differences(drill: Drill, calm: Pass, rough: Pass) -> tuple[set[str], set[str]]:
    """The names that fail the drill, and those that differ but are excused."""
    names = set(differing(calm.finals(), rough.finals(), drill.tolerance))
    # Statistics that a killed worker took with it don't decide how training goes on.
    lost = rough.stand_ins
    fine = {n for n in names if n in lost or (lost and _FROM_METRICS.match(n))}
    return names - fine, fine


def _was_resized(run: Pass) -> bool:
    return len({len(attempt.exit_codes) for attempt in run.result.attempts}) > 1


def _interrupted(
    drill: Drill, calm: Pass, owed: dict[int, list[Kind]], seed: int
) -> Iterator[Pass]:
    """Takes each fault that has had its effect out of `owed`. A short loop needs several runs."""
    rng, idle = random.Random(seed), 0
    for number in itertools.count(1):
        name = "interrupted" if number == 1 else f"interrupted {number}"
        rough = drill.run(name, schedule(calm, owed, rng))
        done = [f for f in _faults(rough) if f._loop in rough.resumed]
        for fault in done:
            assert fault._loop is not None
            owed[fault._loop].remove(kind_of(fault))
        yield rough
        idle += not done
        if idle == _MOST_IDLE_RUNS or not any(owed.values()):
            return


def _faults(run: Pass) -> list[Fault]:
    return [fault for fault in run.restarted_by if not isinstance(fault, HostReturn)]


def _summary(runs: list[Pass], excused: Collection[str] = ()) -> list[str]:
    lines = [f"the script's last line: {runs[-1].last_line}"] if runs[-1].last_line else []
    lines.append(
        f"faults: {sum(len(_faults(run)) for run in runs)}; "
        f"restarts: {sum(len(run.result.attempts) - 1 for run in runs)}; "
        f"steps lost: {sum(run.result.steps_lost for run in runs)}"
    )
    moves = [type(fault) for run in runs for fault in run.restarted_by]
    if HostLoss in moves:
        lines.append(f"hosts taken away: {moves.count(HostLoss)}; back: {moves.count(HostReturn)}")
        if HostReturn not in moves:
            lines.append("The run was too short for a host to come back, so that is untested.")
    lines += dict.fromkeys(f"logged: {each}" for run in runs for each in run.warnings)
    if excused:
        lines.append(f"Statistics that went with a killed worker differ:{listing(sorted(excused))}")
    return lines


def _judge_resized(
    drill: Drill, calm: Pass, rough: Pass, alone: _alone.Finding, excused: set[str]
) -> tuple[list[str], bool]:
    """The same faults at a fixed size tell a wrong resume from an effect of the size."""
    assert drill.hosts
    hosts = drill.hosts.with_fixed_size()
    fixed = drill.run(f"{rough.name}, at a fixed size", rough.faults, hosts=hosts)
    if names := _differences(drill, calm, fixed)[0]:
        return _explain(drill, calm, fixed, names), False
    return _resized.judge(drill, calm, rough, alone, excused)


def _explain(drill: Drill, calm: Pass, rough: Pass, names: set[str]) -> list[str]:
    again = drill.run("undisturbed again")
    if unsteady := set(differing(calm.finals(), again.finals(), drill.tolerance)):
        names, first, cause = unsteady, _divergence(calm, again, unsteady), _UNSTEADY
        finding = "isn't deterministic even when undisturbed, so resuming can't be judged"
    else:
        first = _divergence(calm, rough, names)
        finding, cause = "resumes wrongly", _likely_cause(rough, first, names)
    lines = [f"FAILED: the script {finding}. These differ at the end:{listing(sorted(names))}"]
    if first:
        when = f"after step {first.step - 1}" if first.step else "before the first step"
        lines.append(f"The first to differ, {when}:{listing(first.names, 5)}")
    return [*lines, f"Likely cause: {cause}"]


def _not_numbers(run: Pass) -> list[str]:
    finals = run.finals().values()
    return sorted(
        {n for _, values, weights, _ in finals for n in weights if np.any(values[n] != values[n])}
    )


def _iterators(run: Pass) -> list[str]:
    items = (item for final in run.finals().values() for item in final.values.items())
    return sorted({name for name, value in items if isinstance(value, str) and value == LEFT_OUT})


class _Divergence(NamedTuple):
    loop: int
    step: int  # the steps done when a difference first showed
    names: list[str]


def _divergence(first: Pass, second: Pass, among: Collection[str]) -> _Divergence | None:
    def found() -> Iterator[_Divergence]:
        for rank in range(first.size):
            a, b = first.trace(rank), second.trace(rank)
            for key in sorted(a.keys() & b.keys()):
                if names := sorted(n for n in among if a[key].get(n) != b[key].get(n)):
                    yield _Divergence(*key, names)
                    break

    return min(found(), default=None)


def _likely_cause(rough: Pass, first: _Divergence | None, names: set[str]) -> str:
    if any(names.intersection(final.strays) for final in rough.finals().values()):
        return "training changes variables that are not in state. Add them, or their model."
    if first and first.step in rough.resumed.get(first.loop, ()):
        if rough.approximate:
            return (
                "a killed worker had values of its own, and only older ones were saved. To test "
                f"the rest of the script, use --faults {'host_term' if rough.hosts else 'term'}."
            )
        return "these came back from the checkpoint changed. Check their get_state and set_state."
    if rough.warnings:
        return "what the run logged, above."
    return (
        "something that training changes is kept outside state, such as a Python counter, a "
        "schedule or an input iterator. Use the loop's step number, or add it to state."
    )
