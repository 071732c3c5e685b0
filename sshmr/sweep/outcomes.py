"""Hands a sweep's outcomes from the client's loop to the caller's thread."""

import math
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from sshmr.sweep.checkpoint import Stored
from sshmr.worker.codec.ranges import FileRange

HELD_BYTES = 1 << 30  # of results that the caller has not taken; beyond it, no new items start


class ItemProblem(NamedTuple):
    host: str
    message: str
    details: dict[str, str]
    error: bytes = b""  # the encoded exception


Outcome = bytes | FileRange | Stored | ItemProblem  # the first two: an encoded result


class Outcomes:
    def __init__(self, ordered: bool, stops_at_failure: bool) -> None:
        self._ordered, self._stops_at_failure = ordered, stops_at_failure
        self._changed = threading.Condition()
        self._ready: OrderedDict[int, Outcome] = OrderedDict()  # as they arrived
        self._next = self._held_bytes = 0
        self._first_failure = math.inf  # its position
        self._error: BaseException | None = None
        self.is_abandoned = False  # the caller will take no more
        self.on_change: Callable[[], object] = lambda: None  # tells the job of that
        self.is_job_awake = False  # it has been told of news, and has not yet looked
        self.count = self.failures = 0
        self.notices: list[str] = []  # for the caller's thread to warn of
        self.lost_a_host = math.inf  # when, by the monotonic clock

    def wake_job(self) -> None:
        if not self.is_job_awake:
            self.is_job_awake = True
            with suppress(RuntimeError):  # the loop has closed
                self.on_change()

    def warn(self) -> None:
        while self.notices:
            warnings.warn(self.notices.pop(0), stacklevel=3)

    def put(self, outcomes: Iterable[tuple[int, Outcome]]) -> None:
        with self._changed:
            for position, outcome in outcomes:
                self._ready[position] = outcome
                self.count += 1
                if type(outcome) is bytes or type(outcome) is FileRange:
                    self._held_bytes += len(outcome)
                elif type(outcome) is ItemProblem:
                    self.failures += 1
                    self._first_failure = min(self._first_failure, position)
            self._changed.notify()

    def end(self, error: BaseException) -> None:
        with self._changed:
            self._error = error
            self._changed.notify()

    def wants(self, position: int) -> bool:
        """Whether the item should be started now."""
        if self._stops_at_failure and self.failures:
            return self._ordered and position < self._first_failure
        return self._held_bytes < HELD_BYTES or (self._ordered and position <= self._next)

    def take(self, seconds: float) -> list[tuple[int, Outcome]]:
        """Waits at most `seconds` for outcomes. After the last, raises why the job ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_due() or self._error, seconds)
            if self._error and not self._is_due():
                raise self._error
            taken: list[tuple[int, Outcome]] = []
            size = 0
            while self._is_due() and size < 1 << 20 and len(taken) < 1024:
                position = self._next if self._ordered else next(iter(self._ready))
                self._next += 1
                taken.append((position, outcome := self._ready.pop(position)))
                if type(outcome) is bytes or type(outcome) is FileRange:
                    size += len(outcome)
            self._held_bytes -= size
            return taken

    def _is_due(self) -> bool:
        return self._next in self._ready if self._ordered else bool(self._ready)
