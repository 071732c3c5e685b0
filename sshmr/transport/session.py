"""One job's calls to one worker. Each reply is checked here, against its operation's annotation."""

from __future__ import annotations

import asyncio
import functools
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from sshmr.scheduler.messages import Problem
from sshmr.transport.link import Link, LinkDown
from sshmr.worker.runtime.calls import Request, read_file, write_file
from sshmr.worker.runtime.protocol import Json
from sshmr.worker.spec import JobSpec

R = TypeVar("R")

# Small chunks in a bounded window keep bulk data from delaying anything else on the channel.
CHUNK_BYTES = 1 << 18
WINDOW_CHUNKS = 8


class Opened(Struct, frozen=True):
    disk: str  # changes whenever the job's folder had to be made anew
    root: str  # that folder


class _Envelope(Struct):
    result: Any = None
    problem: Json | None = None
    log: str = ""
    counters: dict[str, int] = {}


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
        self._inboxes: dict[int, asyncio.Queue[Json]] = {}
        self._window = asyncio.Semaphore(WINDOW_CHUNKS)
        link.sessions[self._number] = self.go_down
        self._opening = self._send({"op": "open", "job": job, "lease": 2 * link.silence})

    async def opened(self) -> Opened:
        return (await self._receive(self._opening, Opened)).result

    async def call(
        self, request: Request[R], *, inline: bool = False, timeout: float | None = None
    ) -> R:
        """Raises CallFailed or LinkDown. Cancelling it kills the operation on the host.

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
    ) -> Reply[R]:
        """Like `call`, with the operation's stderr, counters, progress and messages.

        `slot` lets it use a process that stayed from an earlier task, and stay in its turn.
        `on_progress` gets the bytes of input that are done.
        """
        timeout = self._timeout if timeout is None else timeout
        call = self._send({**request.message, "inline": inline, "slot": slot, "timeout": timeout})
        return await self._receive(call, _reply_type(request.operation), on_progress, stream)

    def stop(self) -> None:
        """Ends the job's work on the host. Later calls find nothing else running."""
        self.link.send({"op": "stop", "session": self._number})

    def close(self) -> None:
        """Leaves the job's folder as it is."""
        self.on_down = lambda: None
        self.link.send({"op": "close", "session": self._number})
        self.go_down("the job has left the host")

    def go_down(self, reason: str) -> None:
        self.link.sessions.pop(self._number, None)
        if not self.reason:
            self.reason = reason
            self.on_down()
            for call, inbox in self._inboxes.items():
                del self.link.calls[call]
                inbox.put_nowait({})

    def _send(self, message: Json) -> int:
        call = next(self.link.ids)
        inbox = self._inboxes[call] = asyncio.Queue()
        if self.reason:
            inbox.put_nowait({})
        else:
            self.link.calls[call] = inbox.put_nowait
            self.link.send({**message, "id": call, "session": self._number})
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
                if answered := "result" in frame or "problem" in frame:
                    self.round_trip = min(self.round_trip, time.monotonic() - began)
                    return self._checked(frame, kind)
                if "ack" in frame:
                    self.link.send({"op": "ack", "id": call})
                elif "message" in frame and stream:
                    await stream.receive(self._convert(frame["message"], stream.kind))
                elif type(frame.get("progress")) is int and on_progress:
                    on_progress(frame["progress"])
            raise LinkDown(self.reason)
        finally:
            if not answered:
                self.link.send({"op": "cancel", "id": call})
            del self._inboxes[call]
            self.link.calls.pop(call, None)

    def _checked(self, frame: Json, kind: type[R]) -> Reply[R]:
        reply = self._convert(frame, _Envelope)
        if reply.problem is None:
            return Reply(self._convert(reply.result, kind), reply.log, reply.counters)
        raise CallFailed(self._convert({**reply.problem, "host": self.name}, Problem), reply.log)

    def _convert(self, value: object, kind: type[R]) -> R:
        try:
            return msgspec.convert(value, kind, str_keys=True)
        except msgspec.ValidationError as error:
            details = {"reply": str(error)}
            problem = Problem(self.name, "error", "the worker sent a malformed reply", details)
            raise CallFailed(problem) from None

    async def download(self, path: str, size: int) -> AsyncGenerator[bytes, None]:
        """A file of the job's folder. A short or missing one just gives fewer bytes."""
        ahead: list[asyncio.Future[bytes]] = []
        offsets = iter(range(0, size, CHUNK_BYTES))
        try:
            while True:
                for offset in itertools.islice(offsets, WINDOW_CHUNKS - len(ahead)):
                    read = Request(read_file, path, offset, min(CHUNK_BYTES, size - offset))
                    ahead.append(asyncio.ensure_future(self._bulk(read)))
                chunk = (await ahead.pop(0))[:CHUNK_BYTES] if ahead else b""
                if chunk:
                    yield chunk
                if len(chunk) < CHUNK_BYTES:  # the end, whatever size the worker had claimed
                    return
        finally:
            await _abandon(ahead)

    async def upload(self, path: str, chunks: AsyncIterator[bytes]) -> None:
        behind: list[asyncio.Future[None]] = []
        offset = 0
        try:
            async for chunk in chunks:
                for start in range(0, len(chunk), CHUNK_BYTES):
                    piece = chunk[start : start + CHUNK_BYTES]
                    write = Request(write_file, path, offset, piece)
                    behind.append(asyncio.ensure_future(self._bulk(write)))
                    offset += len(piece)
                    if len(behind) == WINDOW_CHUNKS:
                        await behind.pop(0)
            while behind:
                await behind.pop(0)
            if not offset:
                await self._bulk(Request(write_file, path, 0, b""))
        finally:
            await _abandon(behind)

    async def _bulk(self, request: Request[R]) -> R:
        async with self._window:
            return await self.call(request, inline=True)


async def _abandon(calls: list[asyncio.Future[R]]) -> None:
    for call in calls:
        call.cancel()
    await asyncio.gather(*calls, return_exceptions=True)
