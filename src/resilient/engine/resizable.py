"""Finds out early what another number of workers would do to a run.

A pool that may resize refuses at its first start what a resize would refuse later, or get wrong.
Any run notes its *caveats*: the things that make a resize change its result by more than rounding.
"""

from collections.abc import Iterable

from resilient.engine.engine import Engine
from resilient.log import listing, log, warn_once
from resilient.protocol import effects as do
from resilient.protocol.messages import Names
from resilient.runtime import counts, feed, pool, splitting
from resilient.runtime.first_step import FirstStep
from resilient.runtime.state import LiveState
from resilient.runtime.walk import Contents
from resilient.store.arrays import OBJECT, Role
from resilient.store.manifest import Manifest

_DRAWS = "its step draws random numbers, as Dropout does, and other replicas draw other ones"
_BATCH_NORM = "a BatchNormalization without synchronized=True sees only its replica's rows"
_DRIFTS = "some of its variables differ between the workers, and all then get worker 0's"


class Resizable:
    def __init__(self, engine: Engine, state: LiveState) -> None:
        self.caveats: list[str] = []
        self.knows_input = False  # whether something has judged the input of the steps
        self._engine, self._state = engine, state
        self._has_stepped = False
        self._saving: list[str] = []  # the workers' own values in the save under way
        self._saved: list[str] = []

    def open(self) -> None:
        """Before the restore, which could make equal what the script means to differ."""
        if not pool.may_resize():
            return
        if self._engine.options.on_inexact == "stop":
            raise pool.refusal(
                'on_inexact="stop" would stop the run at the first change of their number.',
                'Set on_inexact="warn".',
            )
        for name, stateful in self._state.find().objects.items():
            what, item = f"the input {name!r}", stateful.owner
            if isinstance(item, feed.Input):
                self.judge_input(what, item)
            elif hasattr(type(item), "__next__"):
                raise splitting.refusal(what, "is an iterator that each worker has for itself")
        self._compare_workers()

    def judge_input(self, what: str, data: object) -> None:
        """`data` gives the training its batches."""
        self.knows_input = True
        splitting.judge(what, data)
        if pool.may_resize() and isinstance(data, feed.Input):
            counts.judge_batch_size(data._batch_size)

    def resume(self, manifest: Manifest) -> None:
        self.caveats = list(manifest.notes.get("caveats", []))
        own = (e.name for e in manifest.arrays if e.worker is not None and e.role == Role.LOCAL)
        self._refuse(own)

    def after_step(self, first: FirstStep | None) -> None:
        self._refuse(self._saved)
        if not self._has_stepped:
            self._has_stepped = True
            self._judge_first_step(streams=bool(first and first.streams))
        if first and first.draws:  # If the first step has made variables, the second may tell.
            self._note(_DRAWS)

    def _note(self, caveat: str) -> None:
        if caveat not in self.caveats:
            self.caveats = sorted([*self.caveats, caveat])
        if pool.may_resize():
            warn_once(
                "Each change in the number of workers will change this run's result by more than "
                f"rounding: {caveat}. To avoid that, use --total_workers in place of --workers."
            )

    def _judge_first_step(self, *, streams: bool) -> None:
        if batch_norm := _has_plain_batch_norm(self._state.find()):
            self._note(_BATCH_NORM)
        if not pool.may_resize():
            return
        if self._compare_workers() and not batch_norm:
            self._note(_DRIFTS)
        if not self.knows_input:
            _doubt_input(streams=streams)
        if self._engine.size == 1 and (own := self._state.unmirrored()):
            log.warning(
                "With one worker we can't tell whether these are the same on every worker. If they "
                "aren't, the run will be refused when the pool grows, and needs --total_workers:%s",
                listing(own),
            )

    def follow(self, job: object) -> None:
        """Sees each stage of a save, on its thread. Values may begin to differ at any step, and
        the leader refuses them only after the commit, so that no step is lost."""
        if isinstance(job, do.Write):
            arrays = job.state.arrays
            self._saving = [n for n in job.plan.own if n in arrays and arrays[n].role is Role.LOCAL]
        elif isinstance(job, do.Prune):
            self._saved = self._saving

    def _compare_workers(self) -> bool:
        """Refuses the workers' own values. Tells whether any mirrored variables have drifted."""
        if self._engine.size == 1:
            return False
        snapshot = self._state.snapshot(0, light=True)
        mine = [
            f"{array.role} {array.checksum} {name}"
            for name, array in snapshot.arrays.items()
            if array.role is Role.LOCAL
            or (
                array.role is Role.MIRRORED and array.dtype != OBJECT and name not in snapshot.slots
            )
        ]
        marks = [set(each.names) for each in self._engine.share(Names(mine))]
        differing = [mark.split(" ", 2) for mark in set.union(*marks) - set.intersection(*marks)]
        self._refuse(name for role, _, name in differing if role == Role.LOCAL)
        return bool(differing)

    def _refuse(self, own: Iterable[str]) -> None:
        if pool.may_resize() and (names := sorted(set(own))):
            raise pool.refusal(
                f"these differ between them, so they can't be shared out anew:{listing(names)}",
                "Make them equal on all workers, as by one seed.",
            )


def _doubt_input(*, streams: bool) -> None:
    if why := splitting.STREAMED if streams else min(splitting.own_shards, default=""):
        raise splitting.refusal("the script's input", why)
    log.warning(
        "The number of workers may change, and we can't see where the steps get their batches. "
        "Each global batch must be the same for any number of workers, as it is with "
        "data.indexed in state, or with loop.batches()."
    )


def _has_plain_batch_norm(found: Contents) -> bool:
    return any(
        layer.trainable and not getattr(layer, "synchronized", False)
        for layer in found.all_layers().values()
        if any(kind.__name__ == "BatchNormalization" for kind in type(layer).__mro__)
    )
