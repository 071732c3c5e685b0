"""How a front end follows a running job."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sshmr.store.history import HistoryEvent

if TYPE_CHECKING:
    from sshmr.coordinator.driver import Driver
    from sshmr.scheduler.messages import RunMap, RunReduce


class StopJob(Exception):
    """Raised by a watcher that has seen enough. The job ends at once, and keeps nothing."""


class Watcher:
    """Is called from the thread of the client's loop, and must not block. This one does nothing."""

    def phase(self, name: str) -> None:
        """One of "connecting" or "installing", then "planning", "running" and "cleaning"."""

    def tick(self, driver: Driver) -> None:
        """Before the first task ends, and then ten times a second."""

    def event(self, event: HistoryEvent) -> None:
        """Each entry of the history, as it is written."""

    async def message(self, attempt: RunMap | RunReduce, message: Any) -> None:
        """What a task streamed with `context.send`. The task waits while this is behind.

        The attempt may yet fail or lose, and another may then send the same messages again.
        """
