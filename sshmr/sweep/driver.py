"""Feeds the scheduler a map task for each batch, and takes in what the tasks send.

The scheduler places the tasks, and deals with lost hosts and full disks. A failure of one item is
no failure of its task, unless the item is alone there and is to be tried again.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from sshmr.coordinator import explain
from sshmr.coordinator.concurrency import chunks_in_thread
from sshmr.coordinator.driver import Driver
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.watcher import Watcher
from sshmr.errors import JobFailed, UsageError
from sshmr.job.payload import Payload
from sshmr.job.plan import Plan
from sshmr.scheduler import messages as m
from sshmr.store.record import JobRecord
from sshmr.sweep.batches import Batch, Batcher
from sshmr.sweep.items import Items
from sshmr.sweep.lines import ResultLines
from sshmr.sweep.outcomes import ItemProblem, Outcomes
from sshmr.transport.session import CallFailed, Reply
from sshmr.worker import errors
from sshmr.worker.codec.values import decode_value
from sshmr.worker.runtime.calls import Request
from sshmr.worker.runtime.protocol import Json
from sshmr.worker.task import sweep
from sshmr.worker.task.program import Report
from sshmr.worker.task.tasks import run_map

INLINE_BYTES = 1 << 20  # of items that travel in the request
COPY_SPEEDUP = 32  # how much quicker it is to copy what items share than to send it


class OpenPlan(Plan, frozen=True):
    def work(self) -> m.Work:
        return m.Work(self.slots, (), (), is_open=True)


class _Attempt:
    def __init__(self, host: str, batch: Batch, positions: list[int]) -> None:
        self.host, self.batch, self.positions = host, batch, positions
        self.received = 0
        self.lines = ResultLines()
        self.to_retry: ItemProblem | None = None


class SweepDriver(Driver):
    def __init__(
        self,
        record: JobRecord,
        fleet: Fleet,
        payload: Payload,
        slots: dict[str, int],
        items: Items,
        batcher: Batcher,
        outcomes: Outcomes,
        retries_errors: bool,
    ) -> None:
        """Without `retries_errors`, only an item that ends or stalls its process is retried."""
        super().__init__(record, fleet, payload, OpenPlan(slots, [], [], []), Watcher())
        self._items, self._batcher, self._outcomes = items, batcher, outcomes
        self._retries_errors = retries_errors
        self._batches: list[Batch] = []  # by the number of their task
        self._began = time.monotonic()

    def _post(self, event: m.Event) -> None:
        super()._post(event)
        self._feed()

    def _feed(self) -> None:
        batcher = self._batcher
        while (position := batcher.next_waiting) is not None and not self._outcome.done():
            if not (self._outcomes.wants(position) and self.scheduler.wants_map):
                return
            slots, elapsed = sum(self.plan.slots.values()), time.monotonic() - self._began
            self._batches.append(batcher.take(slots, elapsed))
            super()._post(m.MapOffered(len(self._batches) - 1))
        if not batcher.unsettled:
            super()._post(m.NoMoreMaps())

    async def _collect(self, order: m.Collect) -> None:
        self._post(m.PartCollected(order.transfer))  # the results have all arrived

    async def _call_task(
        self, order: m.RunMap | m.RunReduce, on_progress: Callable[[Json], None], small: bool
    ) -> Reply[Report]:
        assert isinstance(order, m.RunMap)
        batch = self._batches[order.index]
        attempt = _Attempt(order.host, batch, self._batcher.open_items(batch))
        try:
            await self._run_batch(order, attempt)
        except CallFailed as failure:
            if failure.problem.kind not in (errors.Failure.kind, errors.BadInput.kind):
                raise
            self._blame(attempt, explain.with_stderr(failure.problem, failure.log))
        if (retry := attempt.to_retry) and len(batch.held) == 1:
            raise CallFailed(m.Problem(retry.host, "error", retry.message, retry.details))
        self._batcher.give_back(batch, batch.held)
        return Reply({"produced": (0, 0, m.Tally().digest)}, "", {})

    async def _run_batch(self, order: m.RunMap, attempt: _Attempt) -> None:
        session = self._fleet.nodes[order.host].session
        content, copied = self._dump(attempt)
        self._batcher.note_size(len(attempt.positions), max(len(content), copied // COPY_SPEEDUP))
        settings: sweep.BatchSpec = {
            "items": content,
            "tells_files": self._items.checkpoint is not None,
            "careful": attempt.batch.careful,
            "patience": 2 * attempt.batch.seconds,
        }
        if len(content) > INLINE_BYTES:
            settings["items"] = path = f"uploads/{order.attempt}-items"
            await session.upload(path, chunks_in_thread(iter([content])))
        request = Request(
            run_map,
            {
                "id": order.attempt,
                "task": order.task,
                "index": order.index,
                "partitioning": None,
                "settings": settings,
                "return_small": False,
            },
            [],
        )
        reply = await session.run(request, slot=True, on_message=partial(self._receive, attempt))
        self._outcomes.strays = self._outcomes.strays or reply.result.get("strays", [])

    def _dump(self, attempt: _Attempt) -> tuple[bytes, int]:
        """An item that cannot be pickled fails, and the others go without it."""
        try:
            return self._items.dump(attempt.positions)
        except UsageError:
            for position in attempt.positions:
                try:
                    self._items.dump([position])
                except UsageError as error:
                    self._fail(
                        attempt, position, ItemProblem("", error.message, error.details), False
                    )
        attempt.positions = self._batcher.open_items(attempt.batch)
        return self._items.dump(attempt.positions)

    async def _receive(self, attempt: _Attempt, message: Any) -> None:
        try:
            if isinstance(message, bytes):
                self._receive_lines(attempt, message)
                return
            if self._items.checkpoint and isinstance(message, dict) and "files" in message:
                self._items.checkpoint.add_code(msgspec.convert(message, sweep.Loaded)["files"])
                return
            pace = msgspec.convert(message, sweep.Handback)
        except (msgspec.ValidationError, errors.Failure, IndexError):
            raise JobFailed(f"the worker on {attempt.host} sent a malformed result") from None
        self._batcher.note_pace(pace["kept"], pace["seconds"])
        if given_up := attempt.positions[pace["kept"] :]:
            del attempt.positions[pace["kept"] :]
            self._batcher.give_back(attempt.batch, given_up)
            self._feed()

    def _receive_lines(self, attempt: _Attempt, data: bytes) -> None:
        results = []
        for line in attempt.lines.feed(data):
            position = attempt.positions[attempt.received]
            attempt.received += 1
            if isinstance(line, bytes) and not line.startswith(sweep.RESULT):
                message, details = msgspec.convert(
                    decode_value(line[1:]), tuple[str, dict[str, str]]
                )
                failure = ItemProblem(attempt.host, message, details)
                self._fail(attempt, position, failure, self._retries_errors)
            elif self._batcher.settle(position):
                results.append((position, line[1:] if isinstance(line, bytes) else line))
        self._items.save(results)  # first, so that whatever the caller has seen is on disk
        self._outcomes.put(results)

    def _blame(self, attempt: _Attempt, problem: m.Problem) -> None:
        """The process has ended, stalled, or failed to load its items."""
        lost = attempt.positions[attempt.received :]
        unloadable = problem.kind == errors.BadInput.kind
        if len(lost) > 1 and unloadable:
            self._batcher.isolate(lost)
        elif len(lost) > 1 and not attempt.batch.careful:
            self._batcher.suspect(lost)
        elif lost:
            failure = ItemProblem(attempt.host, problem.message, problem.details)
            self._fail(attempt, lost[0], failure, self._retries_errors or not unloadable)

    def _fail(
        self, attempt: _Attempt, position: int, failure: ItemProblem, may_retry: bool
    ) -> None:
        if may_retry and self._batcher.failures[position] < self._fleet.job.retries:
            self._batcher.failures[position] += 1
            attempt.to_retry = failure
        elif self._batcher.settle(position):
            self._outcomes.put([(position, failure)])
