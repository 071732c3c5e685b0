"""The loop that carries out the scheduler's commands and feeds it what happens."""

from __future__ import annotations

import asyncio
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

from sshmr.coordinator import explain
from sshmr.coordinator.attempts import call_task, finished
from sshmr.coordinator.concurrency import Background
from sshmr.coordinator.fleet import Fleet, Node, as_error, on_each
from sshmr.coordinator.output.collect import collect
from sshmr.coordinator.output.parts import PartStore
from sshmr.coordinator.shuffle.transfer import Transfers
from sshmr.coordinator.watcher import Watcher
from sshmr.errors import HostUnreachable, SshmrError
from sshmr.job.payload import Payload
from sshmr.job.plan import Plan
from sshmr.scheduler import Scheduler
from sshmr.scheduler import messages as m
from sshmr.store import history
from sshmr.store.record import JobRecord
from sshmr.transport.link import LinkDown
from sshmr.transport.session import CallFailed, Reply
from sshmr.worker.runtime import cleanup
from sshmr.worker.runtime.calls import Request
from sshmr.worker.runtime.clock import WakingClock
from sshmr.worker.runtime.protocol import Json
from sshmr.worker.shuffle.shards import merge_early
from sshmr.worker.task.program import Report

TICK_SECONDS = 0.1
EARLY_MERGE_RUNS = 150  # fewer are merged in the reduce's one pass, and an early merge only costs
HELD_BYTES = 16 << 20  # of small outputs that came with their replies


class Driver:
    def __init__(
        self, record: JobRecord, fleet: Fleet, payload: Payload, plan: Plan, watcher: Watcher
    ) -> None:
        job = fleet.job
        rules = m.Policy(
            job.retries,
            job.host_timeout,
            job.allow_partial,
            job.speculate,
            job.keep_remote,
            fleet.cluster.shuffle,
        )
        self.scheduler = Scheduler(plan.work(), rules, record.facts(repair=True))
        self.plan = plan
        self.progress: dict[str, int] = {}  # bytes done by each running attempt
        self.reasons: dict[str, str] = {}  # why hosts are unreachable
        self.abort: m.Abort | None = None
        self._clock = WakingClock()  # a closed laptop must not use up --host-timeout
        self._record, self._fleet, self._watcher = record, fleet, watcher
        self._parts = PartStore(record)
        self._background = Background()
        self._transfers = Transfers(fleet, self._background)
        self._work: dict[str, asyncio.Task[None]] = {}
        self._held: dict[str, bytes] = {}  # by attempt
        self._held_bytes = 0
        self._loose_runs: Counter[tuple[str, int]] = Counter()
        self._merging: set[str] = set()
        self._outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self, absent: Mapping[str, SshmrError]) -> None:
        """Returns when every part is collected. `absent` hosts could not be reached at first."""
        lost_parts = []
        if self.scheduler.ledger.epoch:
            lost_parts = await asyncio.to_thread(self._parts.missing, self.scheduler.ledger)
            present = (self._fleet.nodes[name] for name in self.plan.slots if name not in absent)
            await on_each(present, self._discard_leftovers)
        try:
            self._obey(self.scheduler.start(self._clock.now(), lost_parts))
            for name in self.plan.slots:
                node = self._fleet.nodes[name]
                if name in absent:
                    self.reasons[name] = absent[name].message
                    if isinstance(absent[name], HostUnreachable):
                        self._spawn(name, partial(self._regain, node))
                else:
                    self._on_connected(node)
            while not self._outcome.done():
                self._watcher.tick(self)
                self._merge_early()
                await asyncio.wait([self._outcome], timeout=TICK_SECONDS)
                self._post(m.Tick(self._clock.now()))
            self._outcome.result()
        finally:
            self._outcome.cancel()
            for task in self._work.values():
                task.cancel()
            await asyncio.gather(*self._work.values(), return_exceptions=True)
            await self._background.stop()
            self._record.flush(durably=True)

    def _post(self, event: m.Event) -> None:
        if not self._outcome.done():
            try:
                self._obey(self.scheduler.handle(event))
            except Exception as error:  # from a callback, it would only be logged
                self._outcome.set_exception(error)

    def _obey(self, commands: Iterable[m.Command]) -> None:
        for command in commands:
            match command:
                case m.RunMap() | m.RunReduce():
                    self._spawn(command.attempt, partial(self._run_task, command))
                case m.Ship():
                    self._spawn(command.transfer, partial(self._ship, command))
                case m.Collect():
                    self._spawn(command.transfer, partial(self._collect, command))
                case m.Cancel(work=name):
                    self._cancel(name)
                case m.Abandon(host=name):
                    self._cancel(name)
                    self._remember(history.HostEvent(name, "lost", time.time()))
                case m.DropShard():
                    self._record.flush(durably=True)  # invariant 9
                    discard = Request(cleanup.discard, [f"shards/{command.shard}"])
                    self._background.start(self._fleet.nodes[command.host].session.call(discard))
                case m.Finish():
                    self._outcome.set_result(None)
                case m.Abort():
                    self.abort = command
                    self._outcome.set_exception(
                        explain.job_failure(command, self.plan, self.reasons)
                    )
                case _:
                    self._record.write(command)
                    if isinstance(command, m.Began):
                        self._record.flush(durably=True)  # invariant 2
        self._record.flush()

    def _spawn(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        async def guarded() -> None:
            try:
                await work()
            except LinkDown:
                pass  # the scheduler has heard of it from the session
            except Exception as error:
                if not self._outcome.done():
                    self._outcome.set_exception(error)

        def forget(task: asyncio.Task[None]) -> None:
            if self._work.get(name) is task:
                del self._work[name]

        self._work[name] = asyncio.ensure_future(guarded())
        self._work[name].add_done_callback(forget)

    def _cancel(self, name: str) -> None:
        if name in self._work:
            self._work[name].cancel()

    def _remember(self, event: history.HistoryEvent) -> None:
        self._record.remember(event)
        self._watcher.event(event)

    # Hosts

    def _on_connected(self, node: Node) -> None:
        node.session.on_down = partial(self._on_disconnected, node)
        self.reasons.pop(node.name, None)
        self._remember(history.HostEvent(node.name, "up", time.time()))
        self._post(m.HostUp(node.name, node.sessions, node.disk))
        if node.session.reason:
            self._on_disconnected(node)

    def _on_disconnected(self, node: Node) -> None:
        if self._outcome.done():
            return
        self.reasons[node.name] = reason = node.session.reason or ""
        self._remember(history.HostEvent(node.name, "down", time.time(), reason))
        self._spawn(node.name, partial(self._regain, node))
        self._post(m.HostDown(node.name, node.sessions))

    async def _regain(self, node: Node) -> None:
        try:
            await self._fleet.regain(node)
            await self._discard_leftovers(node)
        except (SshmrError, CallFailed) as error:
            known = as_error(error) if isinstance(error, CallFailed) else error
            self.reasons[node.name] = known.message
        else:
            self._on_connected(node)

    async def _discard_leftovers(self, node: Node) -> None:
        """Frees what the work that was cut short left behind, before any new work starts."""
        ledger = self.scheduler.ledger
        # Revoked outputs stay too, since a shard on the same host may read them where they are.
        boxes = (exchange.outboxes.get(node.name) for exchange in ledger.exchanges)
        wins = [won for box in boxes if box for won in box.log]
        wins += (task.winner for task in ledger.parts() if task.winner)
        outputs = [won.attempt for won in wins if won.host == node.name]
        shards = [shard.id for shard in ledger.shards.values() if shard.host == node.name]
        self._record.flush(durably=True)  # invariant 9
        with suppress(LinkDown, CallFailed):  # _on_connected looks at the session
            await node.session.call(Request(cleanup.keep_only, outputs, shards), timeout=0)

    # Tasks and transfers

    async def _recorded(
        self,
        entry: history.TimedEvent,
        work: Awaitable[m.Event],
        failed: Callable[[str, m.Problem], m.Event],
    ) -> None:
        """Awaits an attempt or a transfer, writes it into the history, and tells the scheduler."""
        entry.start, entry.epoch = time.time(), self.scheduler.ledger.epoch
        entry.outcome = "cancelled"
        try:
            event = await work
            entry.outcome = "done"
        except CallFailed as failure:
            entry.outcome, entry.log = "failed", failure.log
            entry.problem = explain.with_stderr(failure.problem, failure.log)
            event = failed(entry.id, entry.problem)
        finally:
            entry.end = time.time()
            self._remember(entry)
        self._post(event)

    async def _run_task(self, order: m.RunMap | m.RunReduce) -> None:
        stage = order.stage if isinstance(order, m.RunReduce) else 0
        entry = history.AttemptEvent(
            id=order.attempt, host=order.host, task=order.task, stage=stage
        )
        session = self._fleet.nodes[order.host].session
        tidy = Request(cleanup.discard_attempt, order.attempt)

        def on_progress(progress: Json) -> None:
            if isinstance(done := progress.get("done"), int):
                self.progress[order.attempt] = done

        async def attempt() -> m.Event:
            small = self._wants_content(order)
            try:
                reply = await self._call_task(order, on_progress, small)
            except asyncio.CancelledError:
                self._background.start(session.call(tidy))
                raise
            except CallFailed:
                with suppress(CallFailed):
                    await session.call(tidy)  # before the retry, which may need the space
                raise
            if (content := reply.result.pop("content", None)) is not None and small:
                self._held[order.attempt] = content
                self._held_bytes += len(content)
            entry.log = reply.log
            return finished(order.attempt, reply.result)

        try:
            await self._recorded(entry, attempt(), m.TaskFailed)
        finally:
            self.progress.pop(order.attempt, None)

    async def _call_task(
        self, order: m.RunMap | m.RunReduce, on_progress: Callable[[Json], None], small: bool
    ) -> Reply[Report]:
        on_message = partial(self._watcher.message, order)
        return await call_task(self._fleet, self.plan, order, on_progress, on_message, small)

    def _wants_content(self, order: m.RunMap | m.RunReduce) -> bool:
        """Whether a small output would be of use here, on its way to the result or to one host."""
        if self._held_bytes > HELD_BYTES:
            return False
        if (sink := self.scheduler.ledger.tasks[order.task].sink) is None:
            return not self._fleet.job.keep_remote
        hosts = {shard.host for shard in sink.shards.values()} or set(self.plan.slots)
        gathered = len(sink.shards) <= 1 and hosts != {order.host}
        return gathered and self._fleet.cluster.shuffle != "direct"

    def _take_held(self, attempt: str) -> bytes | None:
        content = self._held.pop(attempt, None)
        self._held_bytes -= len(content or b"")
        return content

    async def _ship(self, order: m.Ship) -> None:
        entry = history.CopyEvent(id=order.transfer, source=order.source, host=order.destination)
        # Each is used at most once, so a copy that is made again comes from the host's disk.
        taken = ((output.attempt, self._take_held(output.attempt)) for output in order.outputs)
        held = {attempt: content for attempt, content in taken if content and order.whole}

        async def ship() -> m.Event:
            receipt = await self._transfers.ship(order, entry, held)
            records = {p: receipt["records"].get(p, 0) for p in order.partitions}
            if order.mergeable:
                runs = receipt["runs"]
                self._loose_runs.update(
                    {(order.shard, p): runs.get(p, 0) for p in order.partitions}
                )
            return m.Shipped(order.transfer, records)

        await self._recorded(entry, ship(), m.TransferFailed)

    async def _collect(self, order: m.Collect) -> None:
        entry = history.CollectEvent(id=order.transfer, task=order.task, host=order.host)

        async def fetch() -> m.Event:
            await collect(self._fleet, self._parts, order, self._take_held(order.attempt))
            entry.bytes = order.produced.size
            return m.PartCollected(order.transfer)

        await self._recorded(entry, fetch(), m.TransferFailed)

    def _merge_early(self) -> None:
        """An idle slot merges what has arrived, where the reduce would need a second pass."""
        for key in [key for key, runs in self._loose_runs.items() if runs >= EARLY_MERGE_RUNS]:
            shard = self.scheduler.ledger.shards.get(key[0])
            if not (shard and shard.exchange.unfinished):
                del self._loose_runs[key]
            elif self.scheduler.hosts[shard.host].has_room and shard.host not in self._merging:
                self._merging.add(shard.host)
                self._background.start(self._merge(shard.host, key, self._loose_runs.pop(key)))

    async def _merge(self, host: str, key: tuple[str, int], loose: int) -> None:
        began, request = time.time(), Request(merge_early, *key, f"{os.urandom(8).hex()}.merged")
        try:
            merged = await self._fleet.nodes[host].session.call(request)
            if merged > 1:  # or another try would do no better
                self._loose_runs[key] += loose - merged
                self._remember(history.MergeEvent(host=host, start=began, end=time.time()))
        finally:
            self._merging.discard(host)
