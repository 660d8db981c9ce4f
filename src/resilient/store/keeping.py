"""Which checkpoints of a run are kept, and why. Pruning and `status` both ask here."""

import contextlib
import math
import shlex
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from resilient.errors import DamagedCheckpointError

NOTE = "label"  # the key of a `Label` in a manifest's notes

Best = tuple[str, Literal["min", "max"]]


class Label(msgspec.Struct, omit_defaults=True):
    """What a checkpoint says about itself, for choosing among checkpoints."""

    metrics: dict[str, float | None] = {}  # None stands for NaN and infinity, which JSON lacks.
    milestone: bool = False  # whether `keep_every_steps` asked for it
    finite: bool | None = None  # of its trainable variables; None if that wasn't recorded
    keep: int | None = 3  # These two are the options that it was saved with.
    keep_best: Best | None = None

    @classmethod
    def read(cls, notes: dict[str, Any]) -> "Label":
        try:
            return msgspec.convert(notes.get(NOTE, {}), cls)
        except msgspec.ValidationError as error:
            raise DamagedCheckpointError(f"its label is damaged ({error})") from None

    def as_note(self) -> dict[str, Any]:
        return {NOTE: msgspec.to_builtins(self)}

    def with_metrics(self, file: bytes | None) -> "Label":
        """Adds the metrics of a file that was written after the checkpoint, if it is whole."""
        with contextlib.suppress(msgspec.DecodeError):
            more = msgspec.json.decode(file or b"", type=dict[str, float | None])
            return msgspec.structs.replace(self, metrics=self.metrics | more)
        return self

    def loss(self, best: Best | None) -> float:
        """Lower is better. Infinity means that this checkpoint can't be the best."""
        value = self.metrics.get(best[0]) if best else None
        if best is None or value is None or self.finite is False:
            return math.inf
        return value if best[1] == "min" else -value


class Labelled(NamedTuple):
    step: int
    label: Label


def best_of(found: Sequence[Labelled], best: Best | None) -> int | None:
    """The index of the best of `found`, which is newest first. The earlier step wins a tie."""
    loss, _, index = min(
        ((each.label.loss(best), each.step, index) for index, each in enumerate(found)),
        default=(math.inf, 0, 0),
    )
    return index if loss < math.inf else None


def reasons(found: Sequence[Labelled], keep: int | None, best: Best | None) -> list[list[str]]:
    """Why each of these whole checkpoints, newest first, is kept. One with no reason may go."""
    why: list[list[str]] = [[] for _ in found]
    recent: set[int] = set()  # A step that was saved again counts once, by its last save.
    milestones: set[int] = set()
    has_finite = False
    for index, (step, label) in enumerate(found):
        if keep is None or (step not in recent and len(recent) < keep):
            recent.add(step)
            why[index].append("recent" if keep else "all")
        if label.milestone and step not in milestones:
            milestones.add(step)
            why[index].append("milestone")
        # One that doesn't say whether it is finite may be the last good one too.
        if found[0].label.finite is False and not has_finite and label.finite is not False:
            has_finite = bool(label.finite)
            why[index].append("last finite" if has_finite else "may be finite")
    if (index_of_best := best_of(found, best)) is not None:
        why[index_of_best].append("best")
    return why


def way_back(directory: object, last_finite: int | None) -> str:
    """What to tell the user of a run whose weights are not finite."""
    if last_finite is None:
        return (
            f"{directory} has no checkpoint with finite weights. Change what led to this, such as "
            "the learning rate, and start again in a new directory."
        )
    return (
        f"The last checkpoint before that is step {last_finite}, and it is kept. To go back, stop "
        f"the run, do `resilient rollback --to {last_finite} {shlex.quote(str(directory))}`, and "
        "change what led to this, such as the learning rate."
    )
