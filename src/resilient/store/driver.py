"""What a kind of storage has to offer. `Objects` adds the deadlines and the retries."""

from collections.abc import Sequence
from typing import Any, Protocol

Chunk = Any  # bytes, or a flat NumPy array of them


class Passing(Exception):
    """A call failed, and may work if it is made again."""


class Lasting(Exception):
    """A call was refused, and would be again."""


class Driver(Protocol):
    """Names are relative, with "/" between their parts. Each call is one try, and may hang."""

    def writes_at_once(self, copies: int, urgent: bool) -> int:
        """There is memory for `copies` of them. Unless `urgent`, they leave training its cores."""

    def read(self, name: str, most: int) -> bytes | None:
        """The object, or its last `most` bytes. None if there is none."""

    def read_into(self, name: str, offset: int, buffer: Chunk) -> bool:
        """Fills `buffer`. False if the object is missing or too short."""

    def create(self, name: str, chunks: Sequence[Chunk], durable: bool) -> bool:
        """False if the name is taken. On a disk a reader may see the object half written."""

    def list(self, prefix: str) -> list[str]:
        """All names that begin with `prefix`, at any depth."""

    def delete(self, name: str) -> None:
        """It is no error if there is no such object."""

    def is_link(self, folder: str) -> bool:
        """Whether the folder only points to one that lies elsewhere."""

    def free_bytes(self) -> float: ...
