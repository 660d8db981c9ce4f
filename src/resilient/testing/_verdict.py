"""What a drill's runs show: whether they differ, from when, and the likely cause."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resilient.log import listing
from resilient.runtime.read_ahead import LEFT_OUT
from resilient.testing._compare import differing
from resilient.testing._drill import Drill, Pass, schedule

# Records of a fit's training metrics, which a lost worker's share of them goes into.
_FROM_METRICS = re.compile(r"callbacks/(History|CSVLogger)|logs$")
_UNSAVED_RANDOMNESS = re.compile(
    r"tf\.random\.(normal|uniform|truncated_normal|shuffle|categorical|gamma|poisson)\("
    r"|tf\.nn\.dropout\(|tf\.image\.random_\w+\(|(np|numpy)\.random\.(?!default_rng|seed)[a-z]\w+\("
    r"|(?<![.\w])random\.(random|choice|shuffle|randint|uniform|sample|gauss)\("
)
_UNSTEADY = (
    "unseeded randomness, ops that aren't deterministic, or the order of a set. Call keras.utils."
    "set_random_seed and tf.config.experimental.enable_op_determinism, and set PYTHONHASHSEED; or "
    "give --tolerance."
)


def verdict(drill: Drill, kinds: Sequence[str], count: int, seed: int) -> tuple[list[str], bool]:
    """Runs the drill. Gives the lines of its result, and whether it passed."""
    calm = drill.run("undisturbed")
    if broken := _not_numbers(calm):
        why = "FAILED: these are NaN even when undisturbed, which would hide any difference:"
        return [why + listing(broken)], False
    rough = drill.run("interrupted", schedule(calm, kinds, count, seed))
    restarts = len(rough.result.attempts) - 1
    lines = [f"the script's last line: {rough.last_line}"] if rough.last_line else []
    lines.append(
        f"faults: {rough.fired}; restarts: {restarts}; steps lost: {rough.result.steps_lost}"
    )
    lines += dict.fromkeys(f"logged: {each}" for each in rough.warnings)
    if not restarts:
        return [*lines, "FAILED: no fault led to a restart, so nothing was tested."], False
    if problem := rough.result._moving_directory():
        return [*lines, f"FAILED: {problem}"], False
    names = set(differing(calm.finals(), rough.finals(), drill.tolerance))
    # Statistics that a killed worker took with it don't decide how training goes on.
    lost = rough.stand_ins
    if excused := {n for n in names if n in lost or (lost and _FROM_METRICS.match(n))}:
        lines.append(f"Statistics that went with a killed worker differ:{listing(sorted(excused))}")
    if names - excused:
        return lines + _explain(drill, calm, rough, names - excused), False
    if untested := calm.result._named.keys() - rough.resumed:
        paths = sorted(min(calm.result._named[loop]) for loop in untested)
        lines.append(f"Too short to interrupt, and so not tested:{listing(paths)}")
    if iterators := _iterators(calm):
        lines.append(f"These iterators were judged only by their effect:{listing(iterators)}")
    if rough.was_capped:
        lines.append(f"Nothing after step {drill.cap} was run.")
    how = f"within {drill.tolerance:g}" if drill.tolerance else "bit for bit"
    what = "all other state" if excused or iterators else "all state"
    return [*lines, f"PASSED: the weights and {what} equal the undisturbed run's {how}."], True


def _explain(drill: Drill, calm: Pass, rough: Pass, names: set[str]) -> list[str]:
    again = drill.run("undisturbed again")
    if unsteady := set(differing(calm.finals(), again.finals(), drill.tolerance)):
        names, first, cause = unsteady, _divergence(calm, again, unsteady), _UNSTEADY
        finding = "isn't deterministic even when undisturbed, so resuming can't be judged"
    else:
        first = _divergence(calm, rough, names)
        finding, cause = "resumes wrongly", _likely_cause(rough, first, names, drill.argv[0])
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


def _likely_cause(rough: Pass, first: _Divergence | None, names: set[str], script: str) -> str:
    if any(names.intersection(final.strays) for final in rough.finals().values()):
        return "training changes variables that are not in state. Add them, or their model."
    if first and first.step in rough.resumed.get(first.loop, ()):
        if rough.approximate:
            return (
                "a killed worker had values of its own, and only older ones were saved. To test "
                "the rest of the script, use --faults term."
            )
        return "these came back from the checkpoint changed. Check their get_state and set_state."
    if rough.warnings:
        return "what the run logged, above."
    guess = (
        "something that training changes is kept outside state, such as a Python counter, a "
        "schedule or an input iterator. Use the loop's step number, or add it to state."
    )
    source = Path(script).read_text(errors="replace")
    if draw := _UNSAVED_RANDOMNESS.search(source):
        line = source.count("\n", 0, draw.start()) + 1
        return (
            f"randomness that can't be saved, if {draw[0]}...) at {script}:{line} runs in a step. "
            f"Draw from a tf.random.Generator or NumPy generator in state. Otherwise, {guess}"
        )
    return guess
