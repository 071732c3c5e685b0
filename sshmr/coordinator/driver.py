"""The one run loop: it carries out the scheduler's commands, and feeds it what happens.

program ── offers ──> scheduler ── commands ──> driver ── attempts ──> program ──> worker
                          ^───── finished and failed work, hosts, ticks ─────┘
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from sshmr.coordinator import explain
from sshmr.coordinator.concurrency import Background
from sshmr.coordinator.nodes import HOST_FAULTS, Node, as_error
from sshmr.coordinator.program import Program, finished
from sshmr.errors import HostUnreachable
from sshmr.scheduler import Scheduler
from sshmr.scheduler import messages as m
from sshmr.store import history
from sshmr.transport.session import CallFailed, LinkDown, Request
from sshmr.worker.host.storage import discard_attempt
from sshmr.worker.runtime.machine import WakingClock

TICK_SECONDS = 0.1


class Watcher:
    """How a front end follows a job. It is called on the client's loop, and must not block."""

    def phase(self, name: str) -> None:
        """One of "connecting" or "installing", then "planning", "running" and "cleaning"."""

    def tick(self, program: Program[Any], scheduler: Scheduler) -> None:
        """Ten times a second, while tasks run."""

    def event(self, event: history.HistoryEvent) -> None:
        """Each entry of the history, as it is written."""

    def released(self) -> None:
        """The hosts are released, and the result is next. This call is in the caller's thread."""


class Driver:
    def __init__(self, program: Program[Any], watcher: Watcher) -> None:
        self._program, self._fleet, self._watcher = program, program.fleet, watcher
        self._scheduler: Scheduler | None = None  # until the program has begun
        self._clock = WakingClock()  # a closed laptop must not use up --host-timeout
        self._background = Background()
        self._work: dict[str, asyncio.Task[None]] = {}  # by attempt, transfer or host

    async def run(self) -> None:
        """Returns when the work is finished, or the program wants no more of it."""
        loop, jobs, job_id = asyncio.get_running_loop(), self._fleet.client.jobs, self._fleet.job_id
        self._outcome: asyncio.Future[Exception | None] = loop.create_future()
        self._program.on_change = partial(loop.call_soon_threadsafe, self._post)
        jobs[job_id] = self._post
        self._spawn("", self._begin)
        try:
            while not self._outcome.done():
                await asyncio.wait([self._outcome], timeout=TICK_SECONDS)
                self._post(m.Tick(self._clock.now()))
                if self._scheduler and not self._outcome.done():
                    self._watcher.tick(self._program, self._scheduler)
            if error := self._outcome.result():
                raise error
        finally:
            self._outcome.cancel()
            for task in self._work.values():
                task.cancel()
            del jobs[job_id]
            for wake in self._scheduler.stop() if self._scheduler else ():
                self._fleet.client.wake(wake.job, wake.host)
            await asyncio.gather(*self._work.values(), return_exceptions=True)
            await self._background.stop()

    async def _begin(self) -> None:
        self._watcher.phase("installing" if self._fleet.job.packages else "connecting")
        self._fleet.on_set_up = partial(self._watcher.phase, "planning")
        try:
            scheduler = await self._program.begin()
        except (LinkDown, CallFailed) as error:
            raise as_error(error) from None
        self._scheduler = scheduler
        self._watcher.phase("running")
        self._obey(scheduler.start(self._clock.now(), self._program.lost_parts))
        for name, host in scheduler.hosts.items():
            node = self._fleet.nodes[name]
            if host.state == "joining":
                self._spawn(name, partial(self._connect, node, is_joining=True))
            elif node.error is None:
                self._on_connected(node)
            elif isinstance(node.error, HostUnreachable):
                self._spawn(name, partial(self._connect, node))

    def _post(self, event: m.Event | None = None) -> None:
        """Hands the event to the scheduler, and then whatever the program has to offer."""
        try:
            if not self._outcome.done() and self._program.wants_to_stop:
                self._end(None)
            if (scheduler := self._scheduler) is None or self._outcome.done():
                return
            if event:
                self._obey(scheduler.handle(event))
            for offer in self._program.offers(scheduler):
                self._obey(scheduler.handle(offer))
        except Exception as error:  # from a callback, it would only be logged
            self._end(error)

    def _end(self, error: Exception | None) -> None:
        if not self._outcome.done():
            self._outcome.set_result(error)

    def _obey(self, commands: list[m.Command]) -> None:
        self._program.note(commands)
        for command in commands:
            match command:
                case m.RunMap() | m.RunReduce():
                    self._spawn(command.attempt, partial(self._attempt, command))
                case m.Ship() | m.Collect():
                    self._spawn(command.transfer, partial(self._transfer, command))
                case m.Cancel(work=name) | m.Abandon(host=name):
                    if name in self._work:
                        self._work[name].cancel()
                    if isinstance(command, m.Abandon):
                        self._remember(history.HostEvent(name, "lost", time.time()))
                case m.Wake():
                    self._fleet.client.wake(command.job, command.host)
                case m.Finish():
                    self._end(None)
                case m.Abort():
                    self._end(self._program.failure(command))

    def _spawn(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        async def guarded() -> None:
            try:
                await work()
            except LinkDown:
                pass  # the scheduler has heard of it from the session
            except Exception as error:
                self._end(error)

        def forget(task: asyncio.Task[None]) -> None:
            if self._work.get(name) is task:
                del self._work[name]

        self._work[name] = asyncio.ensure_future(guarded())
        self._work[name].add_done_callback(forget)

    def _remember(self, event: history.HistoryEvent) -> None:
        self._fleet.record.remember(event)
        self._watcher.event(event)

    # Hosts

    async def _connect(self, node: Node, is_joining: bool = False) -> None:
        try:
            if is_joining:
                await self._fleet.set_up(node, *self._program.set_up_actions)
            else:
                await self._fleet.regain(node)
                await self._program.on_return(node)
        except HOST_FAULTS as error:
            node.error = as_error(error)
            if is_joining:
                self._post(m.HostAbsent(node.name))
        else:
            self._on_connected(node)

    def _on_connected(self, node: Node) -> None:
        node.session.on_down, node.error = partial(self._on_disconnected, node), None
        self._remember(history.HostEvent(node.name, "up", time.time()))
        self._post(m.HostUp(node.name, node.sessions, node.disk, node.slots))
        if node.session.reason:
            self._on_disconnected(node)

    def _on_disconnected(self, node: Node) -> None:
        if not self._outcome.done():
            node.error = as_error(LinkDown(reason := node.session.reason or ""))
            self._remember(history.HostEvent(node.name, "down", time.time(), reason))
            self._spawn(node.name, partial(self._connect, node))
            self._post(m.HostDown(node.name, node.sessions))

    # Attempts and transfers

    async def _recorded(
        self,
        entry: history.TimedEvent,
        work: Awaitable[m.Event],
        failed: Callable[[str, m.Problem], m.Event],
    ) -> None:
        """Awaits an attempt or a transfer, writes it into the history, and tells the scheduler."""
        assert self._scheduler
        ledger = self._scheduler.ledger
        entry.start, entry.epoch, entry.outcome = time.time(), ledger.epoch, "cancelled"
        try:
            event = await work
            entry.outcome = "done"
        except CallFailed as failure:
            entry.outcome, entry.log = "failed", failure.log
            entry.problem = explain.with_stderr(failure.problem, failure.log)
            event = failed(entry.id, entry.problem)
        finally:
            entry.end = time.time()
            if entry.log or entry.problem or not ledger.is_open:  # which may go on for ever
                self._remember(entry)
        self._post(event)

    async def _attempt(self, order: m.Order) -> None:
        name, stage = order.attempt, order.stage if isinstance(order, m.RunReduce) else 0
        entry = history.AttemptEvent(id=name, host=order.host, task=order.task, stage=stage)
        session, tidy = self._fleet.nodes[order.host].session, Request(discard_attempt, name)

        async def attempt() -> m.Event:
            try:
                reply = await self._program.run(order)
            except asyncio.CancelledError:
                if not self._outcome.done():  # or the whole folder is about to go, or to stay
                    self._background.start(session.call(tidy))
                raise
            except CallFailed:
                with suppress(CallFailed):
                    await session.call(tidy)  # before the retry, which may need the space
                raise
            entry.log = reply.log
            return finished(name, reply.result)

        await self._recorded(entry, attempt(), m.TaskFailed)

    async def _transfer(self, order: m.Ship | m.Collect) -> None:
        entry = (
            history.CopyEvent(id=order.transfer, source=order.source, host=order.destination)
            if isinstance(order, m.Ship)
            else history.CollectEvent(id=order.transfer, task=order.task, host=order.host)
        )
        await self._recorded(entry, self._program.transfer(order, entry), m.TransferFailed)
