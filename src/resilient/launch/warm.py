"""Whether an attempt's workers start cold, or are forked with TensorFlow imported."""

from collections.abc import Callable
from typing import Any

from resilient.launch.process import Message, Parent


class Starter:
    """The first attempt starts cold, and shows what to import for the later ones."""

    def __init__(self, workers: int, say: Callable[[str], None], *, warm: bool) -> None:
        self.warm = warm
        self._workers = workers
        self._say = say
        self._cold_parent: Parent | None = None
        self._warm_parent: Parent | None = None
        self._reports: dict[int, Any] = {}

    def parent(self) -> Parent:
        self._reports = {}
        if self.warm and self._warm_parent:
            obstacle = self._warm_parent.obstacle()
            if not obstacle:
                return self._warm_parent
            self._stay_cold(f"forking isn't safe, as {obstacle}")
        if self._warm_parent:
            self._warm_parent.close()
            self._warm_parent = None
        if not (self._cold_parent and self._cold_parent.alive):
            self._cold_parent = Parent()
        return self._cold_parent

    def heard(self, rank: int, message: Message) -> None:
        if message["event"] == "unfit":
            self._stay_cold(message["reason"])
        elif message["event"] == "imports":
            self._reports[rank] = imports = message["imports"]
            if any(other != imports for other in self._reports.values()):
                self._stay_cold("the workers set different environments before their imports")
            elif self.warm and len(self._reports) == self._workers:
                self._warm_parent = Parent(imports)

    def _stay_cold(self, reason: str) -> None:
        if self.warm:
            self._say(f"Restarts will be cold: {reason}.")
        self.warm = False

    def close(self) -> None:
        for parent in filter(None, [self._cold_parent, self._warm_parent]):
            parent.close()
