"""`manifest.json`, which describes a checkpoint and commits it. See docs/format.md."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from resilient.errors import CheckpointError, DamagedCheckpointError

FORMAT = 2
FILE = "manifest.json"
LARGEST = 256 << 20
_LARGEST_DATA_FILE = 5 << 30

# The names that we give to the files of a checkpoint. No file of another name is ever deleted.
DATA_FILE = re.compile(r"ocdbt\.process_\d+/d/[0-9a-f]{16}-[a-z]+\d+")
_INDEX_FILE = r"manifest\.ocdbt|d/index|_METADATA|_strings\.json|commit_success\.txt"
_FORMAT_1_FILE = (
    r"part-\d+/((packed|large)\d+/(0|\.zarray)|_METADATA|_CHECKPOINT_METADATA|commit_success\.txt)"
)
OUR_FILE = re.compile(f"{DATA_FILE.pattern}|{_INDEX_FILE}|{_FORMAT_1_FILE}")


class Piece(NamedTuple):
    """A stretch of bytes in one file."""

    file: str
    offset: int
    size: int


class Entry(NamedTuple):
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
    files: dict[str, int]  # every other file, with its size
    notes: dict[str, Any] = field(default_factory=dict)  # what a resume needs besides arrays
    approximate: list[dict[str, Any]] = field(default_factory=list)  # stand-ins for lost values
    assumed: list[str] = field(default_factory=list)  # lost values taken to equal a survivor's
    index: dict[str, str] = field(default_factory=dict)  # the checksums of Orbax's files

    def entries_of(self, worker: int) -> list[Entry]:
        return entries_of(self.arrays, worker)

    @property
    def drifting(self) -> set[str]:
        """The names whose values differ between workers."""
        own = {entry.name for entry in self.arrays if entry.worker is not None}
        return own | {each["name"] for each in self.approximate}

    @property
    def size(self) -> int:
        return sum(self.files.values())

    def encode(self) -> bytes:
        body = {"format": FORMAT, **vars(self), "arrays": [e._asdict() for e in self.arrays]}
        text = _compact(body)
        return b'%s,"checksum":"%s"}' % (text[:-1], checksum(text).encode())


def entries_of(entries: list[Entry], worker: int) -> list[Entry]:
    """The common arrays, with a worker's own in place of any of the same name."""
    common = {entry.name: entry for entry in entries if entry.worker is None}
    return list((common | {e.name: e for e in entries if e.worker == worker}).values())


def checksum(content: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def _checksum(body: dict[str, Any]) -> str:
    return checksum(_compact(body))


def _compact(body: dict[str, Any]) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def decode(content: bytes | None, where: object) -> Manifest:
    """Reads the manifest of the checkpoint `where`, of any format, and trusts nothing in it."""
    if content is None:
        raise DamagedCheckpointError(f"{FILE} is missing")
    try:
        body = json.loads(content)
        stated = body.pop("checksum", None)
        if body["format"] > FORMAT and not _version_has_flipped(body, stated):
            raise CheckpointError(
                f"{where} has format version {body['format']}, and this release of resilient "
                f"reads versions up to {FORMAT}. Upgrade resilient-training."
            )
        if stated != _checksum(body):
            raise ValueError("its checksum is wrong")
        if body["format"] == 1:
            _upgrade(body)
        fields = {f.name: body[f.name] for f in dataclasses.fields(Manifest)}
        manifest = Manifest(**{**fields, "arrays": [Entry.from_json(e) for e in body["arrays"]]})
        _check(manifest)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedCheckpointError(f"{FILE} is damaged ({error})") from None
    return manifest


def _upgrade(body: dict[str, Any]) -> None:
    """Format 1 named a piece's file by its part and block, and had no index."""
    body["index"] = {}
    for entry in body["arrays"]:
        entry["pieces"] = [(f"{part}/{block}/0", *span) for part, block, *span in entry["pieces"]]


def _version_has_flipped(body: dict[str, Any], stated: str) -> bool:
    flips = (body["format"] ^ 1 << bit for bit in range(4))
    return any(_checksum(body | {"format": v}) == stated for v in flips if v <= FORMAT)


def _check(manifest: Manifest) -> None:
    files = manifest.files
    numbers = [manifest.step, manifest.workers - 1, *files.values()]
    for name, size in files.items():
        if {"", ".", ".."} & set(name.split("/")) or size > _LARGEST_DATA_FILE:
            raise ValueError(f"the file {name!r} is outside the checkpoint, or absurdly large")
    for entry in manifest.arrays:
        numbers += entry.shape
        for file, offset, size in entry.pieces:
            numbers += [offset, size]
            if offset + size > files.get(file, -1):
                raise ValueError(f"{entry.name} is outside the checkpoint")
    in_range = manifest.workers <= 1 << 20 and manifest.index.keys() <= files.keys()
    if not (isinstance(manifest.notes, dict) and in_range):
        raise ValueError("a field is out of range")
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("a size is not a whole number")
    if sum(entry.size for entry in manifest.arrays) > manifest.size:  # Nothing is compressed.
        raise ValueError("the arrays are larger than the files")
