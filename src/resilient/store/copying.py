"""Copying a run, or one of its checkpoints, into another run directory."""

import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from resilient import hooks
from resilient.errors import CheckpointError, ConfigError, DamagedCheckpointError
from resilient.log import listing
from resilient.progress import progress
from resilient.store import attempt, choosing, journal, read, run, threads
from resilient.store import manifest as manifests
from resilient.store.choosing import Step
from resilient.store.journal import Event
from resilient.store.manifest import Manifest
from resilient.store.objects import Objects
from resilient.store.run import DRAFT, METRICS, Checkpoint

_FILES_AT_ONCE = 4


def copy(source: Objects, target: Objects, step: Step) -> list[Checkpoint]:
    """Copies every checkpoint, or that of `step`. It goes on with a copy that was cut short.

    The newest comes first, so a run that starts in half a copy resumes from the right step.
    """
    if source.location == target.location:
        raise ConfigError(f"{source} is both the source and the destination. Name a new directory.")
    inside = target.location.removeprefix(f"{source.location}/")
    if inside != target.location and run.is_ours(inside.partition("/")[0]):
        raise ConfigError(f"{target} is among the files of the run. Name a directory beside it.")
    wanted = choosing.candidates(source, run.checkpoints(source), step)
    wanted = wanted if step is None else wanted[:1]
    events = journal.read(source)
    if step is not None or attempt.looks_live(source) or run.rolled_back(source):
        events = _up_to(events, wanted[0].step)
    _check_is_free(target, wanted, events)
    problems: list[str] = []
    with attempt.holding(target):
        done = _check_is_free(target, wanted, events)
        journal.write_all(target, events)
        todo = [checkpoint for checkpoint in wanted if checkpoint not in done]
        sizes = sum(threads.each(_size, todo))
        with progress("Copying and verifying", sizes, in_bytes=True) as report:
            advance = _adding(report)
            for checkpoint in todo:
                try:
                    _copy_one(checkpoint, target, advance)
                except DamagedCheckpointError as error:
                    problems.append(f"{checkpoint.name}: {error}")
    if problems:
        raise CheckpointError(
            f"{len(wanted) - len(problems)} of {len(wanted)} checkpoints were copied. These are "
            f"damaged, or a live run has pruned them:{listing(problems)}\n"
            "`resilient status --verify` checks the source."
        )
    return wanted


def _up_to(events: list[Event], step: int) -> list[Event]:
    """The journal as it was when `step` was last saved. Its attempt ends there."""
    saves = [i for i, e in enumerate(events) if e["event"] == "save" and e.get("step") == step]
    if not saves:  # A kill came before the journal's line, so only earlier saves are known.
        saves = [i for i, e in enumerate(events) if e["event"] == "save" and _before(e, step)]
    if not saves:
        return []
    save = events[saves[-1]]
    rest = [e for e in events[saves[-1] + 1 :] if e["attempt"] == save["attempt"]]
    end = {key: save[key] for key in ("time", "attempt")}
    end |= {"event": "exit", "step": step, "reason": "copied"}
    # A reason for inexactness may be noted just after the save that it concerns.
    return [*events[: saves[-1] + 1], *(e for e in rest if e["event"] == "inexact"), end]


def _before(event: Event, step: int) -> bool:
    return isinstance(event.get("step"), int) and event["step"] < step


def _check_is_free(
    target: Objects, wanted: list[Checkpoint], events: list[Event]
) -> list[Checkpoint]:
    """Gives the checkpoints that an earlier try has copied."""
    originals = {checkpoint.name: _manifest_file(checkpoint) for checkpoint in wanted}
    folders = run.folders(target)
    done = [folder for folder in folders if folder.was_committed()]
    ours = all(
        _manifest_file(folder) == originals.get(folder.name, b"")
        if folder in done
        else folder.name in originals and not folder.files & run.OUT_OF_USE
        for folder in folders
    )
    known = set(map(repr, events))
    if not ours or any(repr(event) not in known for event in journal.read(target)):
        raise ConfigError(
            f"{target} holds another run, which is left as it is. Name a new directory."
        )
    return done


def _manifest_file(checkpoint: Checkpoint) -> bytes | None:
    return checkpoint.objects.read(checkpoint.key(manifests.FILE), manifests.LARGEST)


def _size(checkpoint: Checkpoint) -> int:
    try:
        return checkpoint.manifest().size
    except DamagedCheckpointError:
        return 0


def _adding(report: Callable[[int], None]) -> Callable[[int], None]:
    lock, total = threading.Lock(), 0

    def advance(count: int) -> None:
        nonlocal total
        with lock:
            total += count
            report(total)

    return advance


def _copy_one(original: Checkpoint, target: Objects, advance: Callable[[int], None]) -> None:
    """The copy is a draft until all of it has been read back and found right."""
    content = _manifest_file(original)
    manifest = manifests.decode(content, original)
    assert content
    folder = replace(original, objects=target, files=frozenset(manifest.files))
    target.create(folder.key(DRAFT), b"{}")
    leftovers = [
        f for each in run.folders(target, folder.step) if each == folder for f in each.files
    ]
    target.delete(
        *map(folder.key, {manifests.FILE, METRICS, *manifest.files}.intersection(leftovers))
    )

    def copy_file(file: str) -> None:
        data = np.empty(manifest.files[file], np.uint8)
        if data.size and not original.objects.read_into(original.key(file), 0, data):
            raise DamagedCheckpointError(f"{file} is missing or too short")
        target.create(folder.key(file), data.tobytes())
        advance(data.size)

    threads.each(copy_file, [*manifest.files], _FILES_AT_ONCE)
    if METRICS in original.files:
        target.create(folder.key(METRICS), original.objects.read(original.key(METRICS)) or b"{}")
    hooks.observer.reached("copy", folder.step)
    _verify(folder, original, manifest)
    target.create(folder.key(manifests.FILE), content)
    target.delete(folder.key(DRAFT))


def _verify(folder: Checkpoint, original: Checkpoint, manifest: Manifest) -> None:
    try:
        read.verify(folder, manifest)
    except DamagedCheckpointError as error:
        read.verify(original, manifest)
        raise CheckpointError(
            f"{folder} did not read back as it was written: {error}. The source is whole. Check "
            "the destination's storage, and copy again."
        ) from None
