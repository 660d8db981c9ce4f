"""A Keras 3 model's `train_function` and `test_function` under a multi-worker strategy."""

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from resilient.keras.distribute import compiled, logs, shares, wrappers
from resilient.keras.distribute.probe import CannotTell, Probe, Verdict, divides_a_sum
from resilient.log import log
from resilient.runtime import alike, feed, private
from resilient.runtime.walk import walk
from resilient.store.arrays import pack, unpack

_REMEDY = (
    "The replicas' gradients are averaged by their rows, which is right for a loss that is a mean "
    "of each row's own loss. Write it as such, with tf.reduce_mean or a Keras loss object."
)
_COUNT = re.compile(r"(?i)(?!num_replicas_in_sync$).*(replicas|workers|world_size).*")


def local_parts(strategy: Any, batch: Any) -> tuple[Any, ...]:
    """A distributed batch as plain tensors, one structure for each of this worker's replicas."""

    def plain(column: Any) -> Any:
        if isinstance(column, tf.experimental.Optional):  # how tf.data carries None
            return None
        return tf.convert_to_tensor(column) if isinstance(column, np.ndarray) else column

    return tf.nest.map_structure(plain, strategy.experimental_local_results(batch))


def from_parts(strategy: Any, parts: Sequence[Any]) -> Any:
    return strategy.experimental_distribute_values_from_function(
        lambda context: parts[context.replica_id_in_sync_group % len(parts)]
    )


@functools.cache
def _gatherer(strategy: Any) -> Callable[[Any], Any]:
    """One graph for all calls. Outside a graph, `strategy.gather` traces a new one each time."""
    function = tf.function(
        lambda mine: strategy.gather(from_parts(strategy, [mine]), 0), autograph=False
    )
    return function.get_concrete_function(tf.TensorSpec([None], tf.int64))


def gather(strategy: Any, numbers: Any) -> list[np.ndarray]:
    """Each replica's list of whole numbers, worker 0's first."""
    mine = tf.constant([len(numbers), *numbers], tf.int64)
    with feed.unwatched():
        rest, lists = _gatherer(strategy)(mine).numpy(), []
    while len(rest):
        lists.append(rest[1 : 1 + rest[0]])
        rest = rest[1 + rest[0] :]
    return lists


def _share(strategy: Any, value: Any) -> list[Any]:
    """Each different value that the workers give, worker 0's first."""
    lists = gather(strategy, list(pack(value)))
    return [unpack(each) for each in dict.fromkeys(bytes(each.tolist()) for each in lists)]


def make_reader() -> Callable[[Iterator[Any]], Iterator[Any]]:
    """Draws from a distributed iterator in a graph, which is several times as fast as `next`."""
    function = tf.function(lambda iterator: iterator.get_next_as_optional(), autograph=False)

    def drawn(iterator: Iterator[Any]) -> Iterator[Any]:
        draw = function.get_concrete_function(iterator)  # Only the first pass has to trace.
        while (batch := draw(iterator)).has_value():
            yield batch.get_value()

    return lambda iterator: drawn(iterator) if private.may_end(iterator) else iterator


def make_function(model: Any, step: Callable[[Any], Any]) -> Callable[[Iterator[Any]], Any]:
    """Each call runs `step` on up to `steps_per_execution` batches, and never reads ahead."""
    strategy = model.distribute_strategy
    name = "train_step" if step == model.train_step else "test_step"
    step = private.undecorated(step)
    run: Callable[[tuple[Any, ...]], Any]
    if strategy.num_replicas_in_sync > 1:
        run = _Together(model, name, step)
    else:
        run = tf.autograph.experimental.do_not_convert(lambda parts: strategy.run(step, parts))
        if not model.run_eagerly:
            run = tf.function(run, reduce_retracing=True, jit_compile=model.jit_compile)
    read = make_reader()

    def function(iterator: Iterator[Any]) -> Any:
        batches = read(iterator)
        found = run(local_parts(strategy, next(batches)))
        for batch in itertools.islice(batches, model.steps_per_execution - 1):
            found = run(local_parts(strategy, batch))
        return found

    return function


class _Together:
    """Runs a step on several replicas. Its first call finds out how."""

    def __init__(self, model: Any, name: str, step: Callable[[Any], Any]) -> None:
        self._model, self._name, self._step = model, name, step
        self._strategy = model.distribute_strategy
        self._plan = shares.Plan()
        self._compiles = bool(model.jit_compile)
        self._doubtful = model.run_eagerly  # Only a trace would tell.
        self._traced: Any = None
        self._known: set[Any] = set()

    def __call__(self, parts: tuple[Any, ...]) -> Any:
        if self._traced is None:
            self._prepare(parts)
        if self._model.run_eagerly:
            return self._run(parts)
        self._trace(parts)
        return self._traced(parts)

    def _prepare(self, parts: tuple[Any, ...]) -> None:
        model = self._model
        found = walk({"model": model}, strict=False)
        if found.adapted:
            alike.check(found, lambda names: _share(self._strategy, names))
        self._trace_anew(parts)
        if self._doubtful or self._is_custom:
            self._plan = self._probe(parts[0])
            if self._plan != shares.Plan():
                self._trace_anew(parts)

    @property
    def _what(self) -> str:
        return f"{type(self._model).__name__}.{self._name}"

    @property
    def _is_custom(self) -> bool:
        return getattr(self._step, "__func__", None) is not getattr(keras.Model, self._name)

    def _trace_anew(self, parts: tuple[Any, ...]) -> None:
        run = tf.autograph.experimental.do_not_convert(lambda parts: self._run(parts))
        self._traced, self._known = tf.function(run, reduce_retracing=True), set()
        try:
            if not self._model.run_eagerly:
                self._trace(parts)
        except compiled.CannotCompile as why:
            log.warning("%s runs without jit_compile, because %s.", self._name, why)
            self._compiles = False
            self._trace_anew(parts)

    def _trace(self, parts: tuple[Any, ...]) -> None:
        """One graph serves any number of rows."""
        specs = tf.nest.map_structure(_any_rows, parts)
        key = tuple(spec for spec in tf.nest.flatten(specs) if isinstance(spec, tf.TypeSpec))
        if key not in self._known:
            self._known.add(key)
            self._traced.get_concrete_function(specs)

    def _run(self, parts: tuple[Any, ...]) -> Any:
        @tf.autograph.experimental.do_not_convert
        def replica(part: Any) -> Any:
            step = shares.Step(self._plan, shares.share_of(part))
            run = compiled.run if self._compiles else shares.Step.run
            found = run(step, self._step, part)
            self._doubtful = self._doubtful or step.doubtful
            return found, logs.terms(self._model, found, step.share)

        batch = from_parts(self._strategy, parts)
        with wrappers.installed():
            found, terms = self._strategy.run(replica, (batch,))
        return logs.combine(self._model, found, terms)

    def _probe(self, batch: Any) -> shares.Plan:
        """All workers follow worker 0's findings, since the plan decides on their collectives."""

        def make(counts: Iterable[shares.Site] = ()) -> Probe:
            spec = tf.nest.map_structure(_any_rows, batch)
            with wrappers.installed():
                return Probe(self._strategy, self._step, spec, frozenset(counts))

        def agreed(find: Callable[[], Any]) -> Any:
            try:
                with _as_cannot_tell():
                    found = find()
            except CannotTell as why:
                found = str(why)
            if isinstance(found := _share(self._strategy, found)[0], str):
                raise CannotTell(found)
            return found

        try:
            with _as_cannot_tell():
                probe = make()
                others = [make([site]) for site in probe.asked]
            if others:
                told = agreed(lambda: [divides_a_sum(probe, each, batch) for each in others])
                probe = make(itertools.compress(probe.asked, told)) if any(told) else probe
            verdict = Verdict(**agreed(lambda: vars(probe.judge(batch))))
        except CannotTell as why:
            self._cannot_tell(str(why))
            return shares.Plan()
        plan = probe.plan(verdict)
        if verdict.error:
            log.warning(
                "THE WORKERS WON'T TRAIN AS ONE WOULD: tried on a few rows, the gradients of %s "
                "were %.3g%% off. A row's loss may depend on other rows, or a sum over rows be "
                "hidden in an op such as tf.nn.l2_loss. %s",
                *(self._what, 100 * verdict.error, _REMEDY),
            )
        elif not (plan.whole or plan.adds_up) and (name := _count_in(self._step)):
            self._cannot_tell(f"it uses {name}, and a mean must not be divided by that")
        return plan

    def _cannot_tell(self, why: str) -> None:
        if self._is_custom and self._name == "train_step":
            log.warning(
                "Can't tell whether %s gives one worker's gradients, because %s. %s",
                *(self._what, why, _REMEDY),
            )


@contextlib.contextmanager
def _as_cannot_tell() -> Iterator[None]:
    try:
        yield
    except CannotTell:
        raise
    except Exception as error:  # If the step itself is at fault, running it will show that.
        why = f"it can't be tried on a few rows ({type(error).__name__}: {error!s:.200})"
        raise CannotTell(why) from None


def _count_in(step: Any) -> str | None:
    """A name for the number of replicas that was read before the step, where we can't answer."""
    code = getattr(inspect.unwrap(step), "__code__", None)
    return next(filter(_COUNT.fullmatch, code.co_names + code.co_freevars), None) if code else None


def _any_rows(column: Any) -> Any:
    if isinstance(column, tf.Tensor):
        return tf.TensorSpec([None, *column.shape[1:]][: column.shape.rank], column.dtype)
    if isinstance(column, tf.__internal__.CompositeTensor):
        return private.any_rows(tf.type_spec_from_value(column))
    return column
