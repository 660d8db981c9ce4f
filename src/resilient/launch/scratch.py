"""For a test or a drill: scratch run directories in place of those that a script names."""

import os
from pathlib import Path

from resilient.errors import ConfigError
from resilient.store import run as run_directory


class Scratch:
    def __init__(self, first: str, spare_before: float | None) -> None:
        """Files of the user's from before the time `spare_before` must not be put at risk."""
        self._first = first
        self._spare_before = spare_before
        self._stand_ins: dict[str, str] = {}

    def find(self, path: str) -> str:
        return self._stand_ins.get(path, path)

    def claim(self, path: str) -> str:
        if path not in self._stand_ins and path not in self._stand_ins.values():
            self._check(path)
            suffix = f"-{len(self._stand_ins) + 1}" if self._stand_ins else ""
            self._stand_ins[path] = self._first + suffix
        return self.find(path)

    def _check(self, path: str) -> None:
        """Only our own writes go to the stand-in. The script's, such as a best model, would not."""
        if self._spare_before is None:
            return
        for folder, folders, files in os.walk(path):
            folders[:] = [name for name in folders if not run_directory.is_ours(name)]
            for file in (Path(folder, name) for name in files if not run_directory.is_ours(name)):
                if file.lstat().st_ctime < self._spare_before:
                    raise ConfigError(
                        f"The run directory holds {file}, which the script might overwrite in a "
                        "drill. Give the script another directory for the drill, or move that file."
                    )
