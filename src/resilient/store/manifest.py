"""`manifest.json`, which describes a checkpoint and commits it. See docs/format.md."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from resilient.errors import CheckpointError, DamagedCheckpointError

FORMAT = 1
FILE = "manifest.json"
_PART_NAME = re.compile(r"part-\d+")
_LARGEST_FILE = 1 << 30


def block_file(part: str, block: str) -> str:
    """Where a block's bytes are: it is a Zarr array of one chunk."""
    return f"{part}/{block}/0"


class Piece(NamedTuple):
    """A stretch of bytes in one block of one part."""

    part: str
    block: str
    offset: int
    size: int


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: str
    shape: tuple[int, ...]
    role: str
    checksum: str
    pieces: tuple[Piece, ...]
    worker: int | None = None  # whose value it is; None for all that have none of their own

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Entry":
        pieces = tuple(Piece(*piece) for piece in fields["pieces"])
        return cls(**{**fields, "shape": tuple(fields["shape"]), "pieces": pieces})

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


@dataclass(frozen=True)
class Manifest:
    step: int
    workers: int
    kind: str  # why it was saved
    time: float
    arrays: list[Entry]
    files: dict[str, int]  # every file of every part, with its size
    notes: dict[str, Any] = field(default_factory=dict)  # what a resume needs besides arrays
    approximate: list[dict[str, Any]] = field(default_factory=list)  # stand-ins for lost values
    assumed: list[str] = field(default_factory=list)  # lost values taken to equal a survivor's

    def entries_of(self, worker: int) -> list[Entry]:
        """The common arrays, with a worker's own in place of any of the same name."""
        common = {entry.name: entry for entry in self.arrays if entry.worker is None}
        return list((common | {e.name: e for e in self.arrays if e.worker == worker}).values())

    @property
    def drifting(self) -> set[str]:
        """The names whose values differ between workers."""
        own = {entry.name for entry in self.arrays if entry.worker is not None}
        return own | {each["name"] for each in self.approximate}

    @property
    def size(self) -> int:
        return sum(self.files.values())

    def encode(self) -> bytes:
        body = {"format": FORMAT, **vars(self), "arrays": [vars(entry) for entry in self.arrays]}
        text = _compact(body)
        return b'%s,"checksum":"%s"}' % (text[:-1], xxhash.xxh3_64_hexdigest(text).encode())


def _checksum(body: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(_compact(body))


def _compact(body: dict[str, Any]) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def read(folder: Path, name: str = FILE) -> Manifest:
    """Reads a checkpoint's manifest, and trusts nothing in it."""
    path = folder / name
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is absurdly large")
        body = json.loads(path.read_bytes())
        checksum = body.pop("checksum", None)
        if body["format"] > FORMAT and not _version_has_flipped(body, checksum):
            raise CheckpointError(
                f"{folder} has format version {body['format']}, and this release of resilient "
                f"reads versions up to {FORMAT}. Upgrade resilient-training."
            )
        if checksum != _checksum(body):
            raise ValueError("its checksum is wrong")
        fields = {f.name: body[f.name] for f in dataclasses.fields(Manifest)}
        manifest = Manifest(**{**fields, "arrays": [Entry.from_json(e) for e in body["arrays"]]})
        _check(manifest)
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{FILE} is missing") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedCheckpointError(f"{FILE} is damaged ({error})") from None
    return manifest


def _version_has_flipped(body: dict[str, Any], checksum: str) -> bool:
    flips = (body["format"] ^ 1 << bit for bit in range(4))
    return any(_checksum(body | {"format": v}) == checksum for v in flips if v <= FORMAT)


def _check(manifest: Manifest) -> None:
    numbers = [manifest.step, manifest.workers - 1, *manifest.files.values()]
    for name in manifest.files:
        part, *rest = name.split("/")
        if not _PART_NAME.fullmatch(part) or not rest or {"", ".", ".."} & set(rest):
            raise ValueError(f"the file {name!r} is outside the checkpoint")
    for entry in manifest.arrays:
        numbers += entry.shape
        for piece in entry.pieces:
            numbers += [piece.offset, piece.size]
            if block_file(piece.part, piece.block) not in manifest.files:
                raise ValueError(f"{entry.name} is outside the checkpoint")
    if not isinstance(manifest.notes, dict) or manifest.workers > 1 << 20:
        raise ValueError("a field is out of range")
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("a size is not a whole number")
    # Parts aren't compressed, and the reader holds these sizes against the disk.
    if sum(entry.size for entry in manifest.arrays) > manifest.size:
        raise ValueError("the arrays are larger than the files")
