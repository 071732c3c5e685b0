"""How a front end follows a running job."""

from typing import Any

from sshmr.coordinator.program import Program
from sshmr.scheduler import Scheduler
from sshmr.store.history import HistoryEvent


class Watcher:
    """Is called from the thread of the client's loop, and must not block. This one does nothing."""

    def phase(self, name: str) -> None:
        """One of "connecting" or "installing", then "planning", "running" and "cleaning"."""

    def tick(self, program: Program[Any], scheduler: Scheduler) -> None:
        """Ten times a second, while tasks run."""

    def event(self, event: HistoryEvent) -> None:
        """Each entry of the history, as it is written."""

    def released(self) -> None:
        """The hosts are released, and the result is next. This call is in the caller's thread."""
