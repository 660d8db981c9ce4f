"""Which checkpoint a user means by a step."""

from typing import Literal

from resilient.errors import CheckpointError, ConfigError
from resilient.log import log
from resilient.store import keeping, run, threads
from resilient.store.keeping import Labelled
from resilient.store.objects import Objects
from resilient.store.run import Checkpoint

Step = int | Literal["best"] | None


def candidates(objects: Objects, found: list[Checkpoint], step: Step) -> list[Checkpoint]:
    """The checkpoints to try in turn, of which there is at least one. `found` lists the run's."""
    if not found:
        raise no_checkpoint(objects)
    if step is None:
        return found
    if step == "best":
        return [_best(objects, found)]
    if isinstance(step, str):
        raise ConfigError(f'step must be a whole number or "best", not {step!r}.')
    aside = run.rolled_back(objects)
    for among in (found, aside):
        if wanted := [checkpoint for checkpoint in among if checkpoint.step == step]:
            if among is aside:
                log.warning("Step %d is one that a rollback has set aside.", step)
            return wanted
    more = f" A rollback has set aside steps {_steps(aside)}." if aside else ""
    raise CheckpointError(
        f"{objects} has no checkpoint of step {step!r}. It has steps {_steps(found)}.{more}"
    )


def no_checkpoint(objects: Objects) -> CheckpointError:
    return CheckpointError(
        f"{objects} holds no checkpoint. Give the directory that the run was given."
    )


def labelled(found: list[Checkpoint]) -> dict[Checkpoint, Labelled]:
    """Those that have a readable manifest and all of their files."""
    contents = zip(found, threads.each(Checkpoint.contents, found), strict=True)
    return {
        c: Labelled(c.step, each.label) for c, each in contents if each and each.files <= c.files
    }


def _best(objects: Objects, found: list[Checkpoint]) -> Checkpoint:
    labels = labelled(found)
    best = next((each.label.keep_best for each in labels.values() if each.label.keep_best), None)
    if (index := keeping.best_of([*labels.values()], best)) is not None:
        return [*labels][index]
    why = f"none has a finite {best[0]!r} among its metrics" if best else "it has no keep_best"
    raise CheckpointError(
        f"{objects} has no best checkpoint, as {why}. Name one of its steps, {_steps(found)}."
    )


def _steps(found: list[Checkpoint]) -> list[int]:
    return sorted({checkpoint.step for checkpoint in found})
