"""Putting a wrapper around a function of Keras's or TensorFlow's."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Patch = tuple[Any, str, Callable[..., Any]]  # the owner, the function's name there, the wrapper


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes `owner.name(...)` call `wrapper(original, ...)`. A property stays a property."""
    found = getattr(owner, name)
    original: Any = found.fget if isinstance(found, property) else found

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, property(wrapped) if isinstance(found, property) else wrapped)


@contextlib.contextmanager
def wrapped(patches: Iterable[Patch]) -> Iterator[None]:
    """The same for the length of a block."""
    with contextlib.ExitStack() as undo:
        for owner, name, wrapper in patches:
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            wrap(owner, name, wrapper)
        yield
