"""Calls to one worker over its channel, with heartbeats both ways."""

from __future__ import annotations

import asyncio
import itertools
import queue
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from sshmr.transport import Channel
from sshmr.worker.runtime import protocol
from sshmr.worker.runtime.protocol import Json

T = TypeVar("T")
HEARTBEAT_SECONDS = 1.0
# Small chunks in a bounded window keep bulk data from delaying anything else on the channel.
CHUNK_BYTES = 1 << 18
WINDOW_CHUNKS = 8


class Fault(msgspec.Struct):
    kind: str
    message: str
    details: dict[str, str] = {}
    file: int | None = None
    attempt: str | None = None


class Reply(msgspec.Struct):
    result: Json = {}
    failure: Fault | None = None
    log: str = ""
    counters: dict[str, int] = {}
    payload: bytes = b""


class LinkDown(Exception):
    """The worker may be dead, frozen or cut off."""


class CallFailed(Exception):
    def __init__(self, host: str, fault: Fault, log: str = "") -> None:
        super().__init__(fault.message)
        self.host, self.fault, self.log = host, fault, log


async def in_thread(
    function: Callable[[], T], discard: Callable[[T], object] = lambda _: None
) -> T:
    """Like asyncio.to_thread, but a call that hangs cannot keep the program from exiting."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def settle(result: Any, error: Exception | None) -> None:
        if not future.done():
            future.set_exception(error) if error else future.set_result(result)
        elif not error:
            discard(result)

    def work() -> None:
        result: Any = None
        error = None
        try:
            result = function()
        except Exception as caught:
            error = caught
        try:
            loop.call_soon_threadsafe(settle, result, error)
        except RuntimeError:  # the loop has closed
            if not error:
                discard(result)

    threading.Thread(target=work, name="sshmr-call", daemon=True).start()
    return await future


class Link:
    def __init__(self, name: str, channel: Channel, silence: float) -> None:
        """The link goes down after `silence` seconds with no byte from the worker."""
        self.name = name
        self.channel = channel
        self.on_down: Callable[[], None] = lambda: None
        self.reason: str | None = None  # why it is down
        self._loop = asyncio.get_running_loop()
        self._ids = map(str, itertools.count())
        self._hello: asyncio.Future[Json] = self._loop.create_future()
        self._calls: dict[str, asyncio.Future[Json]] = {"hello": self._hello}
        self._listeners: dict[str, Callable[[Json], None]] = {}
        self._window = asyncio.Semaphore(WINDOW_CHUNKS)
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._heard = True
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._threads = [
            threading.Thread(target=work, name=f"sshmr-link-{name}", daemon=True)
            for work in (self._read_frames, self._write_frames)
        ]
        for thread in self._threads:
            thread.start()
        self._watchdog = asyncio.ensure_future(self._watch(silence))

    async def hello(self) -> Json:
        return (await self._await_reply("hello", self._hello)).result

    async def call(
        self,
        op: str,
        payload: bytes = b"",
        *,
        timeout: float = 0,
        on_progress: Callable[[Json], None] | None = None,
        **args: Any,
    ) -> Reply:
        """Raises CallFailed or LinkDown. Cancelling it kills the operation on the host."""
        if self.reason:
            raise LinkDown(self.reason)
        name = next(self._ids)
        future = self._calls[name] = self._loop.create_future()
        if on_progress:
            self._listeners[name] = on_progress
        request = {"id": name, "op": op, "args": args, "timeout": timeout}
        self._outgoing.put(protocol.encode(request, payload))
        return await self._await_reply(name, future)

    async def _await_reply(self, name: str, future: asyncio.Future[Json]) -> Reply:
        try:
            reply = msgspec.convert(await future, Reply)
        except asyncio.CancelledError:
            self._outgoing.put(protocol.encode({"id": name, "op": "cancel"}))
            raise
        except msgspec.ValidationError as error:
            self.go_down(f"the worker sent a malformed reply: {error}")
            raise LinkDown(self.reason) from None
        finally:
            del self._calls[name]
            self._listeners.pop(name, None)
        if reply.failure:
            raise CallFailed(self.name, reply.failure, reply.log)
        return reply

    async def download(self, path: str, size: int) -> AsyncGenerator[bytes, None]:
        """A file of the job's folder. A short or missing one just gives fewer bytes."""
        ahead: list[asyncio.Future[Reply]] = []
        offsets = iter(range(0, size, CHUNK_BYTES))
        try:
            while True:
                for offset in itertools.islice(offsets, WINDOW_CHUNKS - len(ahead)):
                    wanted = min(CHUNK_BYTES, size - offset)
                    read = self._bulk("read", b"", path=path, offset=offset, size=wanted)
                    ahead.append(asyncio.ensure_future(read))
                chunk = (await ahead.pop(0)).payload[:CHUNK_BYTES] if ahead else b""
                if chunk:
                    yield chunk
                if len(chunk) < CHUNK_BYTES:  # the end, whatever size the worker had claimed
                    return
        finally:
            await _abandon(ahead)

    async def upload(self, path: str, chunks: AsyncIterator[bytes]) -> None:
        behind: list[asyncio.Future[Reply]] = []
        offset = 0
        try:
            async for chunk in chunks:
                for start in range(0, len(chunk), CHUNK_BYTES):
                    piece = chunk[start : start + CHUNK_BYTES]
                    write = self._bulk("write", piece, path=path, offset=offset)
                    behind.append(asyncio.ensure_future(write))
                    offset += len(piece)
                    if len(behind) == WINDOW_CHUNKS:
                        await behind.pop(0)
            while behind:
                await behind.pop(0)
            if not offset:
                await self.call("write", path=path, offset=0)
        finally:
            await _abandon(behind)

    async def _bulk(self, op: str, payload: bytes, **args: Any) -> Reply:
        async with self._window:
            return await self.call(op, payload, **args)

    def go_down(self, reason: str) -> None:
        if self.reason:
            return
        self.reason = reason
        self._watchdog.cancel()
        self._outgoing.put(None)
        self.on_down()
        for future in self._calls.values():
            if not future.done():
                future.set_exception(LinkDown(reason))

    async def close(self) -> None:
        """Ends the worker, which first ends its tasks."""
        self.on_down = lambda: None
        try:
            if not self.reason:
                self._outgoing.put(protocol.encode({"id": "", "op": "exit"}))
                await asyncio.wait([self._ended], timeout=3)
        finally:
            self.go_down("the connection was closed")
            await in_thread(self._release)

    def _release(self) -> None:
        self.channel.close()
        for thread in self._threads:
            thread.join(5)

    async def _watch(self, silence: float) -> None:
        # Counting turns and not seconds, so that a stall of the coordinator blames no host.
        quiet = 0.0
        while quiet < silence:
            await asyncio.sleep(0.5)
            quiet, self._heard = 0 if self._heard else quiet + 0.5, False
        self.go_down(f"no answer for {silence:g} s")

    def _read_frames(self) -> None:
        decoder = protocol.Decoder()
        reason = "the connection closed"
        with suppress(RuntimeError):  # the loop has closed
            try:
                while data := self.channel.recv(1 << 20):
                    self._heard = True
                    if frames := [frame for frame in decoder.feed(data) if frame[0]]:
                        self._loop.call_soon_threadsafe(self._deliver, frames)
            except protocol.ProtocolError as error:
                reason = f"the worker's output was garbled: {error}"
            self._loop.call_soon_threadsafe(self._ended.set_result, None)
            self._loop.call_soon_threadsafe(self.go_down, reason)

    def _deliver(self, frames: list[tuple[Json, bytes]]) -> None:
        for message, payload in frames:
            name = str(message.get("id"))
            if "progress" in message:
                if (listener := self._listeners.get(name)) and type(message["progress"]) is dict:
                    listener(message["progress"])
            elif (future := self._calls.get(name)) and not future.done():
                future.set_result({**message, "payload": payload})

    def _write_frames(self) -> None:
        with suppress(OSError):  # the reader sees the end too
            while True:
                try:
                    frame = self._outgoing.get(timeout=HEARTBEAT_SECONDS)
                except queue.Empty:
                    frame = protocol.encode({})
                if frame is None:
                    return
                self.channel.send(frame)


async def _abandon(calls: list[asyncio.Future[Reply]]) -> None:
    for call in calls:
        call.cancel()
    await asyncio.gather(*calls, return_exceptions=True)
