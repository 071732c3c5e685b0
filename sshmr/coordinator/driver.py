"""The loop that carries out the scheduler's commands and feeds it what happens."""

from __future__ import annotations

import asyncio
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from sshmr.coordinator import explain
from sshmr.coordinator.fleet import Background, Fleet, Node, as_error, on_each, understood
from sshmr.coordinator.output.parts import PartStore
from sshmr.coordinator.planning.splits import stage_input
from sshmr.coordinator.shuffle.transfer import Transfers
from sshmr.errors import HostError, HostUnreachable, SshmrError
from sshmr.job.payload import Payload
from sshmr.job.plan import Plan
from sshmr.scheduler import Scheduler
from sshmr.scheduler import messages as m
from sshmr.store.record import JobRecord
from sshmr.transport.link import CallFailed, LinkDown, Reply
from sshmr.worker.runtime.clock import WakingClock
from sshmr.worker.runtime.protocol import Json

TICK_SECONDS = 0.1
EARLY_MERGE_RUNS = 150  # fewer are merged in the reduce's one pass, and an early merge only costs

Notes = dict[str, Any]


class Driver:
    def __init__(
        self, record: JobRecord, fleet: Fleet, payload: Payload, plan: Plan, parts: PartStore
    ) -> None:
        job = fleet.job
        rules = m.Policy(
            job.retries, job.host_timeout, job.allow_partial, job.speculate, job.keep_remote
        )
        self.scheduler = Scheduler(plan.work(), rules, record.facts(repair=True))
        self.plan = plan
        self.progress: dict[str, int] = {}  # bytes done by each running attempt
        self.reasons: dict[str, str] = {}  # why hosts are unreachable
        self.failure: m.Abort | None = None
        self._clock = WakingClock()  # a closed laptop must not use up --host-timeout
        self._record, self._fleet, self._payload, self._parts = record, fleet, payload, parts
        self._background = Background()
        self._transfers = Transfers(fleet, self._background)
        self._work: dict[str, asyncio.Task[None]] = {}
        self._loose_runs: Counter[tuple[str, int]] = Counter()
        self._merging: set[str] = set()
        self._outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(
        self, absent: Mapping[str, SshmrError], on_tick: Callable[[Driver], None]
    ) -> None:
        """Returns when every part is collected. `absent` hosts could not be reached at first."""
        lost_parts = await self._parts.missing(self.scheduler.ledger)
        if self.scheduler.ledger.epoch:
            present = (self._fleet.nodes[name] for name in self.plan.slots if name not in absent)
            await on_each(present, self._sweep)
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
            self._warm_up_routes()
            while not self._outcome.done():
                on_tick(self)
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
        nodes = self._fleet.nodes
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
                    self._record.remember("host", host=name, state="lost", time=time.time())
                case m.DropShard():
                    self._record.flush(durably=True)  # invariant 9
                    paths = [f"shards/{command.shard}"]
                    self._background.start(
                        nodes[command.host].link.call("task.prepare.discard", paths=paths)
                    )
                case m.Finish():
                    self._outcome.set_result(None)
                case m.Abort():
                    self.failure = command
                    failure = explain.job_failure(command, self.plan, self._record.id, self.reasons)
                    self._outcome.set_exception(failure)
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
                pass  # the scheduler has heard of it from the link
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

    # Hosts

    def _on_connected(self, node: Node) -> None:
        node.link.on_down = partial(self._on_disconnected, node)
        self.reasons.pop(node.name, None)
        self._record.remember("host", host=node.name, state="up", time=time.time())
        self._post(m.HostUp(node.name, node.session, node.disk))
        if node.link.reason:
            self._on_disconnected(node)

    def _on_disconnected(self, node: Node) -> None:
        if self._outcome.done():
            return
        self.reasons[node.name] = reason = node.link.reason or ""
        self._record.remember("host", host=node.name, state="down", time=time.time(), reason=reason)
        self._spawn(node.name, partial(self._regain, node))
        self._post(m.HostDown(node.name, node.session))

    async def _regain(self, node: Node) -> None:
        try:
            await self._fleet.regain(node, self._payload)
            await self._sweep(node)
        except (SshmrError, CallFailed) as error:
            known = as_error(error) if isinstance(error, CallFailed) else error
            self.reasons[node.name] = known.message
        else:
            self._on_connected(node)

    async def _sweep(self, node: Node) -> None:
        """Frees what the work that was cut short left behind, before any new work starts."""
        ledger = self.scheduler.ledger
        # Revoked outputs stay too, since a shard on the same host may read them where they are.
        boxes = (exchange.outboxes.get(node.name) for exchange in ledger.exchanges)
        wins = [won for box in boxes if box for won in box.log]
        wins += (task.winner for task in ledger.parts() if task.winner)
        self._record.flush(durably=True)  # invariant 9
        with suppress(LinkDown, CallFailed):  # _on_connected looks at the link
            await node.link.call(
                "runtime.cleanup.sweep",
                outputs=[won.attempt for won in wins if won.host == node.name],
                shards=[shard.id for shard in ledger.shards.values() if shard.host == node.name],
            )

    def _warm_up_routes(self) -> None:
        ledger, nodes = self.scheduler.ledger, self._fleet.nodes
        sources = [name for name, host in self.scheduler.hosts.items() if host.running]
        targets = list(dict.fromkeys(shard.host for shard in ledger.shards.values()))
        for step in range(len(targets)):
            for rank, source in enumerate(sources, 1):
                self._transfers.warm_up(nodes[source], nodes[targets[(rank + step) % len(targets)]])

    # Tasks and transfers

    async def _recorded(
        self,
        kind: str,
        notes: Notes,
        work: Awaitable[m.Event],
        failed: Callable[[m.Problem], m.Event],
    ) -> None:
        """Awaits an attempt or a transfer, writes it into the history, and tells the scheduler."""
        notes.update(start=time.time(), outcome="cancelled")
        try:
            event = await work
            notes["outcome"] = "done"
        except CallFailed as failure:
            fault = failure.fault
            details = {**fault.details, "stderr": explain.tail(failure.log)}
            problem = m.Problem(
                failure.host, fault.kind, fault.message, details, fault.file, fault.attempt
            )
            notes.update(outcome="failed", problem=problem, log=failure.log)
            event = failed(problem)
        except HostError as error:
            problem = m.Problem(notes["host"], "error", error.message, error.details)
            notes.update(outcome="failed", problem=problem)
            event = failed(problem)
        finally:
            self._record.remember(kind, **notes, end=time.time())
        self._post(event)

    async def _run_task(self, order: m.RunMap | m.RunReduce) -> None:
        stage = order.stage if isinstance(order, m.RunReduce) else 0
        notes: Notes = {"id": order.attempt, "task": order.task, "stage": stage, "host": order.host}

        def on_progress(progress: Json) -> None:
            if isinstance(done := progress.get("done"), int):
                self.progress[order.attempt] = done

        async def attempt() -> m.Event:
            link = self._fleet.nodes[order.host].link
            tidy = partial(link.call, "runtime.cleanup.of_attempt", attempt=order.attempt)
            try:
                reply = await call_task(self._fleet, self.plan, order, on_progress)
            except asyncio.CancelledError:
                self._background.start(tidy())
                raise
            except CallFailed as failure:
                if failure.fault.file not in (order.files if isinstance(order, m.RunMap) else ()):
                    failure.fault.file = None  # or a host could have another's file left out
                with suppress(CallFailed):
                    await tidy()  # before the retry, which may need the space
                raise
            report = {**reply.result, "counters": reply.counters}
            produced = understood(report.pop("produced", None), m.Tally)
            consumed = understood(report.pop("consumed", []), m.Tally)
            notes["log"] = reply.log
            return m.TaskFinished(order.attempt, produced, consumed, report)

        try:
            await self._recorded("attempt", notes, attempt(), partial(m.TaskFailed, order.attempt))
        finally:
            self.progress.pop(order.attempt, None)

    async def _ship(self, order: m.Ship) -> None:
        notes: Notes = {"id": order.transfer, "source": order.source, "host": order.destination}

        async def ship() -> m.Event:
            receipt = await self._transfers.ship(order, notes)

            def by_partition(name: str) -> dict[int, int]:
                counts = understood(receipt.get(name), dict[str, int])
                return {p: counts[str(p)] for p in order.partitions if str(p) in counts}

            self._loose_runs.update({(order.shard, p): n for p, n in by_partition("runs").items()})
            return m.Shipped(order.transfer, by_partition("records"))

        await self._recorded("copy", notes, ship(), partial(m.TransferFailed, order.transfer))

    async def _collect(self, order: m.Collect) -> None:
        notes: Notes = {"id": order.transfer, "task": order.task, "host": order.host}

        async def collect() -> m.Event:
            await self._parts.collect(self._fleet.nodes[order.host], order)
            notes["bytes"] = order.produced.size
            return m.PartCollected(order.transfer)

        await self._recorded("collect", notes, collect(), partial(m.TransferFailed, order.transfer))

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
        began, name = time.time(), f"{os.urandom(8).hex()}.merged"
        try:
            reply = await self._fleet.nodes[host].link.call(
                "shuffle.shards.merge_early", shard=key[0], partition=key[1], name=name
            )
            if (merged := reply.result["runs"]) > 1:  # or another try would do no better
                self._loose_runs[key] += loose - merged
                self._record.remember("merge", host=host, start=began, end=time.time())
        finally:
            self._merging.discard(host)


async def call_task(
    fleet: Fleet, plan: Plan, order: m.RunMap | m.RunReduce, on_progress: Callable[[Json], None]
) -> Reply:
    """Runs one attempt on its host."""
    node = fleet.nodes[order.host]
    link = node.link
    stage = order.stage if isinstance(order, m.RunReduce) else 0
    common: dict[str, Any] = {
        "task": order.task,
        "attempt": order.attempt,
        "target": plan.target(stage),
        "timeout": fleet.job.task_timeout,
        "on_progress": on_progress,
    }
    if isinstance(order, m.RunReduce):
        source = {name: getattr(order, name) for name in ("shard", "partition", "pieces", "ranges")}
        return await link.call("task.tasks.run_reduce", stage=stage, **source, **common)
    wanted = set(order.files)
    ranges = [part for part in plan.maps[order.index] if part.file in wanted]
    readings = await stage_input(fleet, node, order.attempt, plan.files, ranges)
    reply = await link.call("task.tasks.run_map", index=order.index, readings=readings, **common)
    if key := reply.result.pop("cache_key", None):
        # Not by the task itself, which never sees the counters that its commands report.
        result = {**reply.result, "counters": reply.counters}
        await link.call("task.cache.store", key=key, attempt=order.attempt, result=result)
    return reply
