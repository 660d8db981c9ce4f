"""Encodes the index of an OCDBT database, the key-value format in which Orbax keeps arrays.

TensorStore would copy every value into files of its own. Its specification of the format also
allows an index that points into existing files, and this writes one: a single version, whose tree
is a single leaf, with nothing compressed.
"""

import functools
import secrets
import struct
import time
from collections.abc import Iterable, Mapping, Sequence

import google_crc32c

from resilient.store.manifest import Piece

LARGEST_INLINE = 1024  # as in Orbax's own
_MANIFEST, _NODE = "manifest.ocdbt", "d/index"
_MANIFEST_MAGIC, _NODE_MAGIC = 0x0CDB3A2A, 0x0CDB20DE
_LARGEST_NODE = 100_000_000  # as in Orbax's own; only writers heed it


def index(values: Mapping[bytes, bytes | Piece]) -> dict[str, bytes]:
    """The files, by name, of a database with these keys. A value is its bytes or their place."""
    keys = sorted(values)
    ordered = [values[key] for key in keys]
    outside = [value for value in ordered if isinstance(value, Piece)]
    files = {file: n for n, file in enumerate(dict.fromkeys(piece.file for piece in outside))}
    node = _framed(
        _NODE_MAGIC,
        b"\0",  # the height
        _file_table(list(files)),
        _varints([len(keys)]),
        bytes(len(keys) - 1),  # No key shares a prefix with the one before.
        _varints(map(len, keys)),
        *keys,
        _varints([v.size if isinstance(v, Piece) else len(v) for v in ordered]),
        bytes([isinstance(value, Piece) for value in ordered]),
        _varints([files[piece.file] for piece in outside]),
        _varints([piece.offset for piece in outside]),
        *(value for value in ordered if isinstance(value, bytes)),
    )
    manifest = _framed(
        _MANIFEST_MAGIC,
        secrets.token_bytes(16),  # the database's UUID
        # One manifest file; the limits; 2**4 versions a node; no compression.
        _varints([0, LARGEST_INLINE, _LARGEST_NODE, 4, 0]),
        _file_table([_NODE]),
        # One version, numbered 1, whose root has height 0 and is all of file 0.
        _varints([1, 1, 0, 0, 0, len(node)]),
        _varints([len(keys), len(node), sum(piece.size for piece in outside)]),
        struct.pack("<Q", time.time_ns()),
        _varints([0]),  # no nodes of older versions
    )
    return {_NODE: node, _MANIFEST: manifest}


def _file_table(files: Sequence[str]) -> bytes:
    """With no shared prefixes and no base paths."""
    paths = [file.encode() for file in files]
    prefixes, bases = bytes(max(len(paths) - 1, 0)), bytes(len(paths))
    return b"".join([_varints([len(paths)]), prefixes, _varints(map(len, paths)), bases, *paths])


def _framed(magic: int, *parts: bytes) -> bytes:
    body = b"".join([b"\0\0", *parts])  # version 0, not compressed
    content = struct.pack(">I", magic) + struct.pack("<Q", 4 + 8 + len(body) + 4) + body
    return content + struct.pack("<I", google_crc32c.value(content))


def _varints(numbers: Iterable[int]) -> bytes:
    return b"".join(map(_varint, numbers))


@functools.lru_cache(maxsize=1 << 14)
def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
