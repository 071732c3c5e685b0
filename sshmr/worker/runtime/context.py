"""What an operation is given: its job, the job's folder, and ways to reach the coordinator."""

from __future__ import annotations

import operator
import threading
from typing import Any, Callable, Iterable, Iterator, TypeVar

from sshmr.worker.runtime.workspace import Workspace
from sshmr.worker.spec import JobSpec

T = TypeVar("T")

PROGRESS_SECONDS = 0.25


class Context:
    def __init__(
        self,
        job: JobSpec,
        workspace: Workspace,
        tell: Callable[[int], None] = lambda _: None,
        send: Callable[[object], None] = lambda _: None,
    ) -> None:
        self.job = job
        self.workspace = workspace
        self.tell = tell  # reports the bytes done, which also puts off the timeout
        self.send = send  # streams a message to the caller, and waits while the caller is behind
        self.scratch = ""  # a folder that goes when the task ends
        self.done = 0  # bytes of the task's input
        self.steps = 0  # grows whenever anything moves
        self.merged = 0  # records of the partition
        self.keeps_slot = False  # the process holds something that its next task can use
        self.ended = threading.Event()
        self._batch: Iterator[Any] = iter(())

    def stepping(self, items: Iterable[T]) -> Iterator[T]:
        """Yields the items, and counts each as a step of progress."""
        for item in items:
            self.steps += 1
            yield item

    def watch(self, batch: list[T]) -> Iterator[T]:
        """Iterates at no cost per record, while `unread` tells how far the consumer has come."""
        self.steps += 1
        self._batch = iter(batch)
        return self._batch

    @property
    def unread(self) -> int:
        return operator.length_hint(self._batch)

    def report_progress(self) -> None:
        """Tells the coordinator whenever the operation has moved, until it ends."""
        last = (0, 0, 0)
        while not self.ended.wait(PROGRESS_SECONDS):
            if (state := (self.done, self.steps, self.unread)) != last:
                last = state
                self.tell(self.done)
