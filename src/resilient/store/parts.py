"""A part: one worker's blocks of bytes, as a plain Orbax checkpoint. Only this file uses Orbax."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from absl import logging as absl_logging

from resilient.store import files
from resilient.store.layout import Block
from resilient.store.manifest import block_file

_PACKS_AT_ONCE = 3  # Each is a copy, until it is written.
_calls: list[object] = []  # ours to Orbax that are under way


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Orbax logs dozens of lines for each call, at the level that `absl.app` shows by default."""
    chatter = record.levelno == logging.INFO or "Skipping merge of OCDBT" in str(record.msg)
    return not (_calls and chatter and "/orbax/" in record.pathname)


absl_logging.get_absl_logger().addFilter(_is_worth_showing)


class _BlockHandler(ocp.type_handlers.NumpyHandler):
    def __init__(self, blocks: Mapping[str, Block], threads: int) -> None:
        # Our blocks never change, so Orbax's defensive copy would be wasted.
        super().__init__(deepcopy_host_arrays=False)
        self._blocks = blocks
        self._context = tensorstore.Context({"file_io_concurrency": {"limit": threads}})

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> Any:
        """`values` only have the blocks' shapes."""
        infos = [info.replace(ts_context=self._context) for info in infos]
        whole = [info for info in infos if len(self._blocks[info.name].chunks) == 1]
        futures = await self._begin(whole) if whole else []
        packs: list[Any] = []
        for info in (info for info in infos if len(self._blocks[info.name].chunks) > 1):
            if len(packs) == _PACKS_AT_ONCE:
                packs.pop(0).result()
            packs += await self._begin([info])
        return [*futures, *packs]

    async def _begin(self, infos: list[Any]) -> Any:
        return await super().serialize([self._blocks[info.name].joined() for info in infos], infos)


def _checkpointer(blocks: Mapping[str, Block], threads: int) -> ocp.Checkpointer:
    handlers = ocp.type_handlers
    registry = handlers.create_type_handler_registry(
        (np.ndarray, _BlockHandler(blocks, threads)),
        (jax.Array, handlers.ArrayHandler(array_metadata_store=None)),  # Orbax warns without it.
    )
    # With these options a block is one file of its bytes, which `load` reads with no copy.
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False, use_zarr3=False, use_compression=False, type_handler_registry=registry
    )
    return ocp.Checkpointer(handler)


@contextlib.contextmanager
def _calling_orbax(path: Path) -> Iterator[Path]:
    """Gives another name for `path`: Orbax takes it for a pattern, so "[" or "\\" misleads it."""
    # Orbax asks JAX which process it is, and JAX would take the accelerators' memory to answer.
    if not jax.config.values["jax_platforms"]:
        jax.config.update("jax_platforms", "cpu")
    descriptor = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    _calls.append(path)
    try:
        alias = Path(f"/proc/self/fd/{descriptor}")
        yield alias / path.name if alias.is_dir() else path
    finally:
        _calls.remove(path)
        os.close(descriptor)


def write(path: Path, blocks: Mapping[str, Block], *, urgent: bool = True) -> dict[str, int]:
    """Writes `blocks` durably. Gives the size of each file, by its path in the checkpoint."""
    if not blocks:
        return {}
    # Orbax's own 128 threads would crowd training off the cores.
    cores = os.cpu_count() or 1
    threads = max(2 * cores, 8) if urgent else max(cores // 2, 1)
    shapes = {name: np.broadcast_to(np.uint8(0), block.size) for name, block in blocks.items()}
    with _calling_orbax(path) as alias:
        _checkpointer(blocks, threads).save(alias, shapes)
    written = sorted(path.rglob("*"))
    for each in [*written, path, path.parent]:
        files.sync(each)
    sizes = {str(p.relative_to(path.parent)): p.stat().st_size for p in written if p.is_file()}
    for name, block in blocks.items():
        if sizes.get(block_file(path.name, name)) != block.size:
            raise OSError(f"Orbax {ocp.__version__} did not write {name} as one plain file")
    return sizes


def warm_up() -> None:
    """Pays for Orbax's first use, so that the save after a notice doesn't."""
    with contextlib.suppress(OSError, ValueError), tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "part-0"), {"packed0": Block([np.zeros(1, np.uint8)])})
