"""One job's calls to one worker. Each reply is checked here, against its operation's annotation."""

import asyncio
import functools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import msgspec

from sshmr.scheduler.messages import Problem
from sshmr.transport.link import Link, cancel_all
from sshmr.worker.runtime.calls import Outcome, read_file, write_file
from sshmr.worker.runtime.calls import Request as Request
from sshmr.worker.runtime.protocol import Frame
from sshmr.worker.spec import JobSpec

R = TypeVar("R")

# Small chunks in a bounded window keep bulk data from delaying anything else on the channel.
CHUNK_BYTES = 1 << 18
WINDOW_CHUNKS = 8


class Opened(msgspec.Struct, frozen=True):
    disk: str  # changes whenever the job's folder had to be made anew
    root: str  # that folder


@dataclass(frozen=True)
class Reply(Generic[R]):
    result: R
    log: str  # what the operation wrote to stderr
    counters: dict[str, int]


@dataclass(frozen=True)
class Stream(Generic[R]):
    """Takes the messages that an operation sends. The operation waits while `receive` is behind."""

    kind: Any  # the type against which each is checked
    receive: Callable[[R], Awaitable[None]]


class LinkDown(Exception):
    """The worker may be dead, frozen or cut off, or it has lost the job's folder."""


class CallFailed(Exception):
    """The worker is well, and the operation failed."""

    def __init__(self, problem: Problem, log: str = "") -> None:
        super().__init__(problem.message)
        self.problem, self.log = problem, log


@functools.cache
def _reply_type(operation: Callable[..., object]) -> Any:
    return eval(operation.__annotations__["return"], operation.__globals__)


class Session:
    def __init__(self, link: Link, job: JobSpec, timeout: float) -> None:
        """Asks the worker to open the job's folder. Calls may follow before `opened` is awaited.

        An operation fails once it has made no progress for `timeout` seconds.
        """
        self.link, self.name = link, link.name
        self.on_down: Callable[[], None] = lambda: None
        self.reason = link.reason  # why it is down
        self.began = time.monotonic()
        self.round_trip = float("inf")  # the quickest call so far, in seconds
        self._number, self._timeout = next(link.ids), timeout
        self._inboxes: dict[int, asyncio.Queue[Frame | None]] = {}
        self._window = asyncio.Semaphore(WINDOW_CHUNKS)
        link.sessions[self._number] = self._deliver
        self._opening = self._send("open", (job, 2 * link.silence))

    async def opened(self) -> Opened:
        return (await self._receive(self._opening, Opened)).result

    async def call(
        self, request: Request[R], *, inline: bool = False, timeout: float | None = None
    ) -> R:
        """Runs an operation, or raises CallFailed or LinkDown. Cancelling this kills it.

        `inline` spares the worker a fork, for an operation that is short and opens no input.
        Such calls also take effect in the order in which they were made.
        """
        return (await self.run(request, inline=inline, timeout=timeout)).result

    async def run(
        self,
        request: Request[R],
        *,
        inline: bool = False,
        slot: bool = False,
        timeout: float | None = None,
        on_progress: Callable[[int], None] | None = None,
        stream: Stream[Any] | None = None,
        variables: Mapping[str, str] = {},
    ) -> Reply[R]:
        """Like `call`, with the operation's stderr, counters, progress and messages.

        `slot` lets it use a process that stayed from an earlier task, and stay in its turn.
        `on_progress` gets the bytes of input that are done. `variables` are added to the job's.
        """
        timeout = self._timeout if timeout is None else timeout
        call = self._send(
            "call",
            request.call._replace(timeout=timeout, inline=inline, slot=slot, variables=variables),
        )
        return await self._receive(call, _reply_type(request.operation), on_progress, stream)

    def stop(self) -> None:
        """Ends the job's work on the host. Later calls find nothing else running."""
        self.link.send(Frame("stop", self._number))

    def close(self) -> None:
        """Ends the session and its work, and leaves the job's folder as it is."""
        self.on_down = lambda: None
        self.link.send(Frame("close", self._number))
        self._go_down("the job has left the host")

    def _go_down(self, reason: str) -> None:
        self.link.sessions.pop(self._number, None)
        if not self.reason:
            self.reason = reason
            self.on_down()
            for inbox in self._inboxes.values():
                inbox.put_nowait(None)

    def _deliver(self, frame: Frame) -> None:
        if frame.kind == "lost":
            self._go_down(self.link.reason or "the work folder was lost")
        elif inbox := self._inboxes.get(frame.call):
            inbox.put_nowait(frame)

    def _send(self, kind: Literal["open", "call"], body: object) -> int:
        call = next(self.link.ids)
        inbox = self._inboxes[call] = asyncio.Queue()
        if self.reason:
            inbox.put_nowait(None)
        else:
            self.link.send(Frame(kind, self._number, call, body))
        return call

    async def _receive(
        self,
        call: int,
        kind: type[R],
        on_progress: Callable[[int], None] | None = None,
        stream: Stream[Any] | None = None,
    ) -> Reply[R]:
        began, answered = time.monotonic(), False
        try:
            while frame := await self._inboxes[call].get():
                if answered := frame.kind == "reply":
                    self.round_trip = min(self.round_trip, time.monotonic() - began)
                    outcome = self._convert(frame.body, Outcome)
                    log, counters = outcome.get("log", ""), outcome.get("counters", {})
                    if "problem" not in outcome:
                        return Reply(self._convert(outcome.get("result"), kind), log, counters)
                    problem = self._convert({**outcome["problem"], "host": self.name}, Problem)
                    raise CallFailed(problem, log)
                if frame.kind == "window":
                    self.link.send(frame._replace(kind="ack"))
                elif frame.kind == "message" and stream:
                    await stream.receive(self._convert(frame.body, stream.kind))
                elif frame.kind == "progress" and on_progress:
                    on_progress(self._convert(frame.body, int))
            raise LinkDown(self.reason)
        finally:
            if not answered:
                self.link.send(Frame("cancel", self._number, call))
            del self._inboxes[call]

    def _convert(self, value: object, kind: type[R]) -> R:
        try:
            return msgspec.convert(value, kind, str_keys=True)
        except msgspec.ValidationError as error:
            details = {"reply": str(error)}
            problem = Problem(self.name, "error", "the worker sent a malformed reply", details)
            raise CallFailed(problem) from None

    async def download(self, path: str, size: int) -> AsyncGenerator[bytes, None]:
        """Yields a file of the job's folder. A short or missing one just gives fewer bytes."""

        async def reads() -> AsyncIterator[Request[bytes]]:
            for offset in range(0, size, CHUNK_BYTES):
                yield Request(read_file, path, offset, min(CHUNK_BYTES, size - offset))

        async with aclosing(self._pipelined(reads())) as chunks:
            async for chunk in chunks:
                if chunk:
                    yield chunk[:CHUNK_BYTES]
                if len(chunk) < CHUNK_BYTES:  # the end, whatever size the worker had claimed
                    return

    async def upload(self, path: str, chunks: AsyncIterator[bytes]) -> None:
        async def writes() -> AsyncIterator[Request[None]]:
            offset = 0
            async for chunk in chunks:
                for start in range(0, len(chunk), CHUNK_BYTES):
                    piece = chunk[start : start + CHUNK_BYTES]
                    yield Request(write_file, path, offset + start, piece)
                offset += len(chunk)
            if not offset:
                yield Request(write_file, path, 0, b"")

        async for _ in self._pipelined(writes()):
            pass

    async def _pipelined(self, requests: AsyncIterator[Request[R]]) -> AsyncGenerator[R, None]:
        """Yields the results in order, with a window of calls under way."""
        calls: list[asyncio.Future[R]] = []
        try:
            async for request in requests:
                calls.append(asyncio.ensure_future(self._bulk(request)))
                if len(calls) == WINDOW_CHUNKS:
                    yield await calls.pop(0)
            while calls:
                yield await calls.pop(0)
        finally:
            await cancel_all(calls)

    async def _bulk(self, request: Request[R]) -> R:
        async with self._window:
            return await self.call(request, inline=True)
