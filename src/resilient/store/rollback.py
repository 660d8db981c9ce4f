"""Making an older checkpoint the newest."""

from typing import NamedTuple

import msgspec

from resilient import hooks
from resilient.errors import ConfigError
from resilient.store import attempt, choosing, read, run
from resilient.store.choosing import Step
from resilient.store.objects import Objects
from resilient.store.run import OUT_OF_USE, ROLLED_BACK, Checkpoint


class _Mark(msgspec.Struct):
    """It is the same in all folders that one rollback has set aside."""

    to: int
    newest: str


class Outcome(NamedTuple):
    newest: Checkpoint
    set_aside: list[Checkpoint]
    finite: bool


def roll_back(objects: Objects, step: Step) -> Outcome:
    """Marks the later checkpoints, the newest last. Until then the run resumes where it did."""

    def verified(checkpoint: Checkpoint) -> tuple[Checkpoint, bool]:
        manifest = checkpoint.manifest()
        finite = read.verify(checkpoint, manifest)
        return checkpoint, finite and checkpoint.label(manifest).finite is not False

    if not run.checkpoints(objects):  # Taking the directory would make it.
        raise choosing.no_checkpoint(objects)
    with attempt.holding(objects):
        target, finite = read.chosen(objects, step, verified)
        revived, fork = _set_aside_with(target)
        # Unfinished saves are marked too, as a worker that was frozen may still commit one.
        unmarked = [f for f in reversed(run.folders(objects)) if not f.files & OUT_OF_USE]
        later = [folder for folder in unmarked if folder > target or folder.step > fork]
        if links := [folder for folder in later if objects.is_link(folder.name)]:
            raise ConfigError(
                f"{links[0]} is a link, and marking it would change the run that it leads to. "
                "Remove the link, and roll back again."
            )
        checkpoints = [folder for folder in later if folder.was_committed()]
        for folder in revived:
            objects.delete(folder.key(ROLLED_BACK))
        for folder in later:
            hooks.observer.reached("rollback", folder.step)
            mark = _Mark(min(fork, target.step), later[-1].name)
            objects.create(folder.key(ROLLED_BACK), msgspec.json.encode(mark))
    return Outcome(target, checkpoints, finite)


def _set_aside_with(target: Checkpoint) -> tuple[list[Checkpoint], int]:
    """A target that was set aside brings back its own past, in place of what was trained since.

    Gives those checkpoints, newest first, and the step after which the two histories part.
    """
    if ROLLED_BACK not in target.files:
        return [], target.step
    marks = {f: f.objects.read(f.key(ROLLED_BACK)) for f in run.rolled_back(target.objects)}
    try:
        fork = msgspec.json.decode(marks[target] or b"", type=_Mark).to
    except msgspec.DecodeError:  # A kill has cut the mark short.
        return [target], target.step
    return [f for f, mark in marks.items() if f <= target and mark == marks[target]], fork
