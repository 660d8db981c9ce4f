"""What must be the same on all hosts of a pool, and how a host differs from it."""

import dataclasses
import importlib.metadata
import os
import platform
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

import resilient
from resilient import versions
from resilient.errors import ConfigError
from resilient.launch.pool.plan import Plan
from resilient.launch.script import MODULE_FLAG
from resilient.log import listing
from resilient.store.manifest import checksum

SCRIPT = "__main__"


def describe(argv: list[str], plan: Plan) -> dict[str, str]:
    """All that is known before the script has run. Its path may differ between hosts."""
    is_module = argv[0] == MODULE_FLAG
    found = {module: version for module, _, version in versions.installed()}
    found["python"] = ".".join(platform.python_version_tuple()[:2])
    ours = sorted(Path(resilient.__file__).parent.rglob("*.py"))
    return {
        "the arguments": shlex.join(argv if is_module else argv[1:]),
        **{f"--{flag}": str(value or "") for flag, value in dataclasses.asdict(plan).items()},
        **{name: found.get(name, "") for name in ("python", "tensorflow", "keras")},
        "numpy": importlib.metadata.version("numpy"),
        "resilient": _digest(ours),
        **of_files({} if is_module else {SCRIPT: argv[0]}),
    }


def of_files(files: Mapping[str, str]) -> dict[str, str]:
    """Takes the paths of the script and of the user's own modules, by module."""
    return {
        "the script" if name == SCRIPT else f"the module {name}": _digest([Path(path)])
        for name, path in files.items()
    }


def edited(files: Mapping[str, str], job: Mapping[str, str]) -> list[str]:
    """The paths that no longer hold what `job` says. One that is gone was a temporary file."""
    return [
        path
        for name, path in files.items()
        if os.path.exists(path) and not of_files({name: path}).items() <= job.items()
    ]


def _digest(paths: Iterable[Path]) -> str:
    contents = (path.read_bytes() if path.is_file() else b"" for path in paths)
    return f"checksum {checksum(b''.join(contents))}"


def check(mine: Mapping[str, str], pools: Mapping[str, str], pool: str) -> None:
    """Compares what both have, since a script may import a module on some hosts only."""
    differences = [
        f"{name}: {value or 'none'} here, but {pools[name] or 'none'} in the pool"
        for name, value in mine.items()
        if pools.get(name, value) != value
    ]
    if differences:
        raise ConfigError(
            f"This host differs from the one that started the pool {pool}:{listing(differences)}\n"
            "Give all hosts the same. To change the job, stop all of them and use a new --pool. "
            "The run goes on from its checkpoints."
        )
