"""Making an older checkpoint the newest."""

import json
from typing import NamedTuple

from resilient import hooks
from resilient.errors import ConfigError
from resilient.store import attempt, read, run
from resilient.store.choosing import Step
from resilient.store.objects import Objects
from resilient.store.run import DAMAGED, PRUNED, ROLLED_BACK, Checkpoint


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

    read.chosen(objects, step, lambda found: found)  # A mistake should leave no trace.
    with attempt.holding(objects):
        target, finite = read.chosen(objects, step, verified)
        # Unfinished saves are marked too, as a worker that was frozen may still commit one.
        marks = {PRUNED, DAMAGED, ROLLED_BACK}
        later = [f for f in reversed(run.folders(objects)) if f > target and not f.files & marks]
        if links := [folder for folder in later if objects.is_link(folder.name)]:
            raise ConfigError(
                f"{links[0]} is a link, and marking it would change the run that it leads to. "
                "Remove the link, and roll back again."
            )
        if ROLLED_BACK in target.files:
            objects.delete(target.key(ROLLED_BACK))
        checkpoints = [folder for folder in later if folder.was_committed()]
        for folder in later:
            hooks.observer.reached("rollback", folder.step)
            objects.create(folder.key(ROLLED_BACK), json.dumps({"to": target.step}).encode())
    return Outcome(target, checkpoints, finite)
