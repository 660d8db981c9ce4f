"""Turns what the system says about a path that the user gave into a cause and a remedy."""

import contextlib
import errno
import os
from collections.abc import Iterator

from resilient.errors import ConfigError

_LONGEST_SHOWN = 200
_NO_RIGHT = "Check the owner and mode of it and of the folders above it, or choose another path."
_NO_ROOM = "Free some space there, or choose a path on another disk."
_REMEDIES = {
    errno.ENOENT: "Check the spelling and the working directory, and that its folder exists.",
    errno.ENOTDIR: "A file is where a folder is needed. Move that file, or choose another path.",
    errno.EISDIR: "A file is needed, so add a file's name to the path.",
    errno.EACCES: _NO_RIGHT,
    errno.EPERM: _NO_RIGHT,
    errno.EROFS: "Choose a path on a disk that can be written to.",
    errno.ENOSPC: _NO_ROOM,
    errno.EDQUOT: _NO_ROOM,
    errno.ENAMETOOLONG: "Choose a shorter path, with at most 255 bytes in each name.",
    errno.ELOOP: "A symbolic link in it leads back to itself. Repair or remove that link.",
}
_REMEDIES[errno.EEXIST] = _REMEDIES[errno.ENOTDIR]  # what `mkdir` says when it meets a file


def is_bad_path(error: OSError) -> bool:
    """Whether the path is at fault, rather than a disk or a network that may yet recover."""
    return error.errno in _REMEDIES


def explain(error: OSError) -> str:
    remedy = _REMEDIES.get(error.errno or 0, "Check that the disk works, or choose another path.")
    return f"{error.strerror or error}.\n{remedy}"


def quoted(path: object) -> str:
    """Shows unprintable characters, and only the ends of a very long path."""
    text, half = repr(path), _LONGEST_SHOWN // 2
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:half]}...{text[-half:]}"


@contextlib.contextmanager
def using(path: str, role: str) -> Iterator[None]:
    """Raises `ConfigError` if `path` can't be a path, or if the block raises an `OSError`.

    Args:
        role: What the path is for, such as "the script".
    """
    start = f"Can't use {quoted(path)} as {role}"
    if not path:
        raise ConfigError(f"{start}: it is empty.\nGive a path. Is a variable of the shell unset?")
    try:
        if b"\0" in os.fsencode(path):
            raise ConfigError(f"{start}: it has a NUL character.\nGive a path without one.")
        yield
    except UnicodeEncodeError:
        raise ConfigError(f"{start}: it can't be encoded.\nGive a path in plain text.") from None
    except OSError as error:
        raise ConfigError(f"{start}: {explain(error)}") from None
