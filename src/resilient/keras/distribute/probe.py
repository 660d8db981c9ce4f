"""Finds out how the replicas' results of a step must be combined, by trying it on a few rows.

The step is traced once more, with no effect on any variable and with constants for its random
numbers. It is run on some rows at once, as one worker would, and on the same rows in two uneven
parts, as two replicas would. The plan is the way of combining the parts that gives the same.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from resilient.keras.distribute import graphs, shares
from resilient.keras.distribute.shares import Plan, Site
from resilient.runtime import feed, ops, private

_MOST_ROWS = 9
_ROUNDING = 1e-4  # of a relative error, in float32
_COARSE_ROUNDING = 3e-2  # with 16 bits


class CannotTell(Exception):
    """Its message says why."""


@dataclass
class Verdict:
    """A plan in numbers, since only those can be sent to another worker."""

    whole: list[bool]  # for each reduction
    adds_up: list[bool]  # for each outcome
    is_linear: bool
    error: float  # how far the gradients are from one worker's, or 0 if it is only rounding


@dataclass
class _Trial:
    """What one run of the traced step is told, and what it reports, by the number of the total."""

    totals: dict[int, np.ndarray] = field(default_factory=dict)
    whole: frozenset[int] = frozenset()
    is_linear: bool = False
    share: float = 1.0
    taped: dict[int, np.ndarray] = field(default_factory=dict)  # the first trial's gradients
    parts: dict[int, np.ndarray] = field(default_factory=dict)
    outcomes: list[np.ndarray] = field(default_factory=list)


class _ProbedStep(shares.Step):
    def __init__(self, plan: Plan, share: Any, trial: Callable[[], _Trial]) -> None:
        super().__init__(plan, share)
        self.asked: list[Site] = []  # for the number of replicas
        self.early: set[Site] = set()
        self.assigned: list[Any] = []  # by the step itself, as to a running statistic
        self.selections: set[int] = set()  # the means of as many values as the rows' contents say
        self._tapes: dict[Site, tuple[list[Any], list[Any]]] = {}  # gradients, and their stand-ins
        self._results: dict[int, Any] = {}
        self.reductions: dict[int, Site] = {}  # by the number of their total
        self.sums: set[int] = set()  # those that are no means
        self.wholes: list[Any] = []  # Fetched, as a gradient may depend on them but not need them.
        self.outcomes: dict[Site, list[Any]] = {}
        self.gradients: set[Site] = set()
        self.assumed_to_add: set[Site] = set()
        self._trial = trial
        self._totals = 0
        self._replays = itertools.count()

    def total(self, value: Any) -> Any:
        number, self._totals = self._totals, self._totals + 1

        def exchange(part: np.ndarray) -> np.ndarray:
            trial = self._trial()
            trial.parts[number] = np.array(part)
            total = trial.totals.get(number, part)
            if trial.is_linear or np.shape(total) != np.shape(part):
                return np.asarray(part / trial.share)
            return np.asarray(total)

        part = tf.stop_gradient(tf.cast(value, tf.float64))
        return tf.ensure_shape(tf.numpy_function(exchange, [part], tf.float64), part.shape)

    def reduction(self, site: Site, value: Any, mean_of: Any = None) -> Any:
        mine = self.part(value, mean_of)
        number = self._totals
        self.reductions[number] = site
        if mean_of is None:
            self.sums.add(number)
        elif graphs.is_selection(mean_of):
            self.selections.add(number)
        chosen = tf.numpy_function(lambda: np.bool_(number in self._trial().whole), [], tf.bool)
        self.wholes.append(self.whole(value, mine))
        self._results[number] = tf.where(tf.ensure_shape(chosen, []), self.wholes[-1], value)
        return self._results[number]

    def count(self, site: Site, replicas: int) -> int:
        self.asked.append(site)
        return super().count(site, replicas)

    def taped(self, site: Site, gradients: list[Any]) -> list[Any]:
        """Every part goes on with the whole's gradients, as it would after an all-reduce."""

        def replayed(tensor: Any) -> Any:
            if tensor is None:
                return None
            number = next(self._replays)
            first = tf.numpy_function(
                lambda mine: self._trial().taped.setdefault(number, np.array(mine)),
                [tensor],
                tensor.dtype,
            )
            first.set_shape(tensor.shape)
            return first

        given = tf.nest.map_structure(replayed, gradients, expand_composites=True)
        self._tapes[site] = gradients, given
        return given

    def finish(self) -> None:
        """Finds the tapes whose gradients go anywhere but straight to an optimizer."""
        real: dict[int, Any] = {}
        for site, (gradients, given) in self._tapes.items():
            tensors = tf.nest.flatten(given, expand_composites=True)
            if any(each is not None and each.consumers() for each in tensors):
                self.early.add(site)
                self.gradients.add(site)
                self.outcomes[site] = [each for each in gradients if each is not None]
            else:
                real |= zip(map(id, given), gradients, strict=True)
        for site, outcome in self.outcomes.items():
            self.outcomes[site] = [real.get(id(each), each) for each in outcome]

    def nonlinear(self) -> set[int]:
        """The reductions on whose values updates depend, whether or not that shows yet."""
        feeding = graphs.feeding([self.assigned, *(self.outcomes[site] for site in self.gradients)])
        return {number for number, result in self._results.items() if id(result) in feeding}

    def number(self, site: Site, value: Any, *, adds_up: bool = False) -> Any:
        if not self.is_nested():
            self.outcomes[site] = [tf.cast(value, tf.float64)]
            self.assumed_to_add |= {site} if adds_up else set()
        return value

    def update(self, site: Site, apply: Callable[[Any], Any], gradients: Any, of: Any) -> None:
        if self.is_nested():
            raise CannotTell("it applies gradients inside a branch, loop or inner function")
        self.outcomes[site] = [each for each in gradients if each is not None]
        self.gradients.add(site)

    def moments(self, layer: Any, compute: Callable[[Any], Any], inputs: Any) -> Any:
        """Statistics of its own rows would make each part differ from the whole."""
        return tf.convert_to_tensor(layer.moving_mean), tf.convert_to_tensor(layer.moving_variance)


class Probe:
    def __init__(
        self,
        strategy: Any,
        step: Callable[[Any], Any],
        spec: Any,
        counts: frozenset[Site] = frozenset(),
    ) -> None:
        """`counts` is as in a `Plan`."""
        self._trial = _Trial()
        self._rounding = _ROUNDING
        probed: list[_ProbedStep] = []

        @tf.autograph.experimental.do_not_convert
        def replica(share: Any, columns: Any) -> None:
            probed.append(mine := _ProbedStep(Plan(counts=counts), share, lambda: self._trial))
            mine.run(step, tf.nest.pack_sequence_as(spec, columns, expand_composites=True))

        def trace(share: Any, *given: Any) -> None:
            self._graph, inputs = tf.compat.v1.get_default_graph(), iter(given)
            columns = [next(inputs) if isinstance(s, tf.TensorSpec) else s for s in flat]
            stop = private.watch_ops(self._see)
            try:
                strategy.run(replica, (share, columns))
            finally:
                stop()

        flat = tf.nest.flatten(spec, expand_composites=True)
        signature = [
            tf.TensorSpec([], tf.float64),
            *(s for s in flat if isinstance(s, tf.TensorSpec)),
        ]
        self._traced = tf.compat.v1.wrap_function(trace, signature)
        self._step = probed[0]
        self._step.finish()
        self.asked = self._step.asked
        # Pruning leaves out whatever the outcomes don't need, such as updates and prints.
        self._function = self._traced.prune(
            self._graph.inputs[: len(signature)],
            [list(self._step.outcomes.values()), self._step.wholes],
        )
        if any(op.type.startswith("Collective") for op in self._function.graph.get_operations()):
            raise CannotTell("it has collectives of its own")

    def _see(self, kind: str, inputs: Any, outputs: Any, graph: Any) -> Any:
        """Gives every row the same random numbers."""
        while getattr(graph, "is_control_flow_graph", False):
            graph = graph.outer_graph
        if graph is not self._graph:  # An inner function's trace is kept, and used for training.
            return None
        if any(each.dtype in (tf.float16, tf.bfloat16) for each in outputs):
            self._rounding = _COARSE_ROUNDING
        if kind.startswith("Assign") and isinstance(step := shares.current(), _ProbedStep):
            names = [frame.f_code.co_name for frame in shares.callers()]
            step.assigned += [] if any(n.endswith("update_state") for n in names) else inputs[1:]
        if not ops.RANDOM.match(kind):
            return None
        if "Shuffle" in kind:
            return inputs[:1]
        return [tf.ones_like(v) * 0.9 if v.dtype.is_floating else tf.zeros_like(v) for v in outputs]

    def plan(self, verdict: Verdict) -> Plan:
        reductions = zip(self._step.reductions.values(), verdict.whole, strict=True)
        outcomes = zip(self._step.outcomes, verdict.adds_up, strict=True)
        return Plan(
            frozenset(site for site, whole in reductions if whole),
            {site: adds for site, adds in outcomes if adds != (site in self._step.assumed_to_add)},
            verdict.is_linear,
            frozenset(self._step.early),
            self._step.plan.counts,
        )

    def gradients(self, batch: Any, copies: int) -> np.ndarray:
        """Those of a few rows, each given so many times, as its tapes or optimizers have them."""
        outcomes = self._run(_take(batch, np.tile(_few(batch), copies)), _Trial()).outcomes
        sites = self._step.early or self._step.gradients
        pairs = zip(self._step.outcomes, outcomes, strict=True)
        return np.concatenate([[], *(each for site, each in pairs if site in sites)])

    def judge(self, batch: Any) -> Verdict:
        indices = _few(batch)
        cut = len(indices) // 3
        self._parts = [(_take(batch, i), len(i) / len(indices)) for i in np.split(indices, [cut])]
        self._reference = self._run(_take(batch, indices), _Trial())
        if not all(np.isfinite(each).all() for each in self._gradients(self._reference.outcomes)):
            raise CannotTell("its gradients are not finite")
        whole = self._search()
        errors, adds_up = self._errors(whole)
        error = max(self._gradients(errors), default=0.0)
        estimated = self._errors(whole, is_linear=True)[0] if whole else errors
        return Verdict(
            [number in whole for number in self._step.reductions],
            adds_up,
            sum(estimated) < sum(errors) + self._rounding and not whole & self._step.nonlinear(),
            error if error > 10 * self._rounding or error > 0.1 else 0.0,
        )

    def _search(self) -> frozenset[int]:
        """Begins with all that other rows, or a later step, may need over the global batch."""
        totals, plain = self._reference.parts, self._trials(frozenset())
        possible = [
            number
            for number in self._step.reductions.keys() & totals.keys()
            if all(trial.parts[number].shape == totals[number].shape for trial in plain)
        ]
        wanted = self._step.sums | self._step.selections | self._step.nonlinear()
        whole = frozenset(wanted.intersection(possible))
        errors = self._errors(whole)[0]
        while possible and sum(errors) > self._rounding:
            others = [(self._errors(whole ^ {n})[0], whole ^ {n}) for n in sorted(possible)]
            best = min(others, key=lambda other: sum(other[0]))
            if sum(best[0]) > sum(errors) - self._rounding:
                break
            errors, whole = best
        # Where nothing fits, a small gain may be chance.
        off, before = (
            sum(self._gradients(errors)),
            sum(self._gradients(self._errors(frozenset())[0])),
        )
        return frozenset() if off > 10 * self._rounding and off > before / 2 else whole

    def _errors(
        self, whole: frozenset[int], *, is_linear: bool = False
    ) -> tuple[list[float], list[bool]]:
        """For each outcome: its relative error, and whether the parts' values add up."""
        trials, reference = self._trials(whole, is_linear=is_linear), self._reference
        errors, adds_up = [], []
        for place, wanted in enumerate(reference.outcomes):
            added = _error(sum(trial.outcomes[place] for trial in trials), wanted)
            averaged = _error(sum(trial.outcomes[place] * trial.share for trial in trials), wanted)
            adds_up.append(added < averaged / 2)
            errors.append(added if adds_up[-1] else averaged)
        # The trials were given the totals that the parts should add up to.
        for number in whole:
            error = _error(sum(trial.parts[number] for trial in trials), reference.parts[number])
            errors.append(error if error > 10 * self._rounding else 0.0)
        return errors, adds_up

    def _gradients(self, by_outcome: Iterable[Any]) -> list[Any]:
        pairs = zip(self._step.outcomes, by_outcome, strict=False)
        return [each for site, each in pairs if site in self._step.gradients]

    def _trials(self, whole: frozenset[int], *, is_linear: bool = False) -> list[_Trial]:
        totals, taped = self._reference.parts, self._reference.taped
        return [
            self._run(rows, _Trial(totals, whole, is_linear, share, taped))
            for rows, share in self._parts
        ]

    def _run(self, batch: Any, trial: _Trial) -> _Trial:
        self._trial = trial
        flat = tf.nest.flatten(batch, expand_composites=True)
        # An update inside a branch, loop or inner function can't be pruned, so it is undone.
        copies = [copy for v in self._graph.variables for copy in private.copies(v)]
        before = [(copy, copy.read_value()) for copy in copies if not copy.trainable]
        try:
            share = tf.constant(trial.share, tf.float64)
            with feed.unwatched():
                outcomes, _ = self._function(share, *(c for c in flat if isinstance(c, tf.Tensor)))
        finally:
            for copy, value in before:
                private.assign(copy, value)
        trial.outcomes = [np.concatenate([[], *map(_digest, each)]) for each in outcomes]
        return trial


def divides_a_sum(told_one: Probe, told_all: Probe, batch: Any) -> bool:
    """Whether the number of replicas, which only the second was told, scales a sum over rows.

    Then it is part of the global batch size. A mean or a penalty is divided by it only because
    TensorFlow would sum the replicas' gradients, which we average.
    """
    once, twice = (told_one.gradients(batch, n) - told_all.gradients(batch, n) for n in (1, 2))
    if np.linalg.norm(once) <= _ROUNDING * np.linalg.norm(told_one.gradients(batch, 1)):
        return False
    if min(_error(twice, once), _error(twice, 2 * once)) > _COARSE_ROUNDING:
        raise CannotTell("it divides both a sum over rows and something else by the replicas")
    return _error(twice, 2 * once) < _error(twice, once)


def _few(batch: Any) -> np.ndarray:
    rows = min(int(shares.count_rows(batch)), _MOST_ROWS)
    if not rows:
        raise CannotTell("its first batch has no rows")
    return np.arange(max(rows, 3)) % rows


def _take(batch: Any, indices: np.ndarray) -> Any:
    def rows(column: Any) -> Any:
        if isinstance(column, tf.SparseTensor):
            singles = tf.sparse.split(column, int(column.dense_shape[0]), axis=0)
            return tf.sparse.concat(0, [singles[index] for index in indices])
        if isinstance(column, tf.Tensor | tf.RaggedTensor):
            return tf.gather(column, indices) if column.shape.rank else column
        if len(inner := tf.nest.flatten(column, expand_composites=True)) and inner[0] is not column:
            return tf.nest.pack_sequence_as(column, list(map(rows, inner)), expand_composites=True)
        return column

    return tf.nest.map_structure(rows, batch)


def _digest(gradient: Any) -> np.ndarray:
    """At most a few thousand of its numbers, and a linear function of it, so that parts add up."""
    if isinstance(gradient, tf.IndexedSlices):
        gradient = tf.math.unsorted_segment_sum(gradient.values, gradient.indices % 61, 61)
    flat = np.asarray(gradient).reshape(-1)
    return flat[:: len(flat) // 2048 | 1].astype("float64")


def _error(found: Any, wanted: np.ndarray) -> float:
    scale = max(np.linalg.norm(found), np.linalg.norm(wanted))
    error = np.linalg.norm(found - wanted) / scale if scale else 0.0
    return float(error) if np.isfinite(error) else 1.0
