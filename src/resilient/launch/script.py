"""Runs a script in a forked process as `python` would, from its start to its exit."""

import atexit
import builtins
import contextlib
import ctypes
import gc
import importlib.machinery
import io
import os
import runpy
import site
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from itertools import chain, compress, starmap, tee
from pathlib import Path
from typing import Any

import resilient

MODULE_FLAG = "-m"

_FILE = io.IOBase.__base__ or io.IOBase  # the C class: the abstract one is slow to test for
_CODE = types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type
_frozen_files: "weakref.WeakSet[Any]" = weakref.WeakSet()
_keep_alive: list[types.ModuleType] = []


class MissingModuleError(Exception):
    """What follows `-m` names no module that can be run."""


@contextlib.contextmanager
def importing_library() -> Iterator[None]:
    """Hides the library's million objects from the collector, which makes the exit quick."""
    _frozen_files.update(_files())
    yield
    gc.freeze()


def _files() -> list[Any]:
    """The file objects that aren't frozen. TensorFlow itself may hold a summary writer."""
    summaries = sys.modules.get("tensorflow.python.ops.summary_ops_v2")
    kinds = {*_subclasses(_FILE), getattr(summaries, "_ResourceSummaryWriter", None)}
    # All in C, so that no other thread runs: one whose half-filled tuple we held would fail.
    objects, again = tee(chain.from_iterable(starmap(gc.get_objects, [()])))
    return list(compress(objects, map(kinds.__contains__, map(type, again))))


def _subclasses(kind: type) -> Iterator[type]:
    each: type
    for each in type.__subclasses__(kind):
        yield each
        yield from _subclasses(each)


def run(argv: list[str], *, quick_exit: bool) -> None:
    """Does what `python *argv` does, where `argv` begins with a path, or with `-m` and a name.

    Unlike `runpy`, it leaves `__main__` in place for threads and `atexit`.
    """
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    _keep_alive.append(sys.modules.pop("__main__"))
    inherited = set(sys.modules)
    sys.modules["__main__"] = main
    code = _execute(argv, main)
    del main
    if quick_exit and "tensorflow" in sys.modules:
        _exit_quickly(code, inherited)
    sys.exit(code)


def own_files() -> dict[str, str]:
    """By module, the files of the script and of what it has imported that is no library.

    The package of a module that is run with `-m` is no library, wherever it is installed.
    """
    libraries = *site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__)
    folders = tuple(os.path.join(folder, "") for folder in (*libraries, *resilient.__path__))
    own = "__main__", (sys.modules["__main__"].__package__ or "__main__").partition(".")[0]
    found = {}
    for name, module in [*sys.modules.items()]:
        path = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(path, str) or not os.path.isabs(path):
            continue
        generated = name.startswith("__") or not path.endswith(".py")  # by AutoGraph, or a compiler
        if name.partition(".")[0] in own or not (generated or path.startswith(folders)):
            found[name] = path
    return found


def _load_file(argv: list[str], main: types.ModuleType) -> types.CodeType:
    path = os.path.abspath(argv[0])
    sys.argv[:] = argv
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    return compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)


def _load_module(argv: list[str], main: types.ModuleType) -> types.CodeType:
    """Imports the packages above the module, which see "-m" as `sys.argv[0]`, as in Python."""
    flag, name, *arguments = argv
    sys.argv[:] = flag, *arguments
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path.insert(0, os.getcwd())
    # This is the search that `python -m` and `pdb -m` make. It has no public name.
    _, spec, code = runpy._get_module_details(name, MissingModuleError)  # type: ignore[attr-defined]
    sys.argv[0] = spec.origin
    vars(main).update(__file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader)
    vars(main).update(__package__=spec.parent, __spec__=spec)
    return code


def _execute(argv: list[str], main: types.ModuleType) -> int:
    load = _load_module if argv[0] == MODULE_FLAG else _load_file
    try:
        try:
            exec(load(argv, main), vars(main))
        except MissingModuleError:
            raise
        except Exception as error:
            trace = error.__traceback__
            while trace and trace.tb_frame.f_globals is globals():  # Leave out our own frames.
                trace = trace.tb_next
            sys.excepthook(type(error), error.with_traceback(trace), trace)
            return 1
    except SystemExit as request:
        if isinstance(request.code, int | None):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    return 0


def _exit_quickly(code: int, inherited: set[str]) -> None:
    """Python's own exit, but for taking TensorFlow's modules apart, which costs a second."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # Files first, or the collector might close one before the buffer that wraps it.
    for file in [*_frozen_files, *_files()]:
        _flush(file)
    # Names go as they do at Python's own exit, so that destructors close what the script left open.
    # Libraries keep theirs, which those destructors need.
    libraries = sys.prefix, sys.base_prefix
    for name in ["__main__", *(n for n in reversed(list(sys.modules)) if n not in inherited)]:
        namespace = getattr(sys.modules[name], "__dict__", {})
        if name != "__main__" and (namespace.get("__file__") or sys.prefix).startswith(libraries):
            continue
        for key in reversed(list(namespace)):
            if not key.startswith("__") and not issubclass(type(namespace.get(key)), _CODE):
                namespace[key] = None
    sys.unraisablehook = _report_unraisable
    gc.collect()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        _flush(stream)
    ctypes.CDLL(None).fflush(None)
    os._exit(code)


def _report_unraisable(unraisable: Any) -> None:
    # The collector may close the pipe of TensorFlow's thread pool before the pool writes to it.
    if getattr(unraisable.object, "__qualname__", "") != "Pool.__del__":
        sys.__unraisablehook__(unraisable)


def _flush(file: Any) -> None:
    with contextlib.suppress(Exception):
        file.flush()
