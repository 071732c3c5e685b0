"""The frames to and from one worker, with heartbeats both ways. Jobs use it through sessions."""

import asyncio
import itertools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Annotated, TypeVar

from msgspec import Meta, Struct, ValidationError, convert

from sshmr.transport.channel import Channel
from sshmr.worker.runtime import protocol
from sshmr.worker.runtime.protocol import Frame

T = TypeVar("T")
HEARTBEAT = Frame("heartbeat")
HEARTBEATS_PER_SILENCE = 5


class Machine(Struct, frozen=True):
    python: tuple[int, int, int]
    cores: Annotated[int, Meta(ge=1, le=1 << 16)]
    memory: int


class LinkDown(Exception):
    """The worker may be dead, frozen or cut off, or it has lost the job's folder."""


def start_thread(function: Callable[[], T]) -> Future[T]:
    """Calls it in a thread that, should it hang, cannot keep the program from exiting."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="sshmr-call", daemon=True).start()
    return future


async def in_thread(
    function: Callable[[], T], discard: Callable[[T], object] = lambda _: None
) -> T:
    """Awaits `start_thread`. `discard` gets a result that comes after the wait was cancelled."""
    future = start_thread(function)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        future.add_done_callback(lambda late: late.exception() or discard(late.result()))
        raise


class Link:
    def __init__(self, name: str, channel: Channel, silence: float) -> None:
        self.name = name
        self.channel = channel
        self.silence = silence  # seconds without a byte from the worker, after which it is down
        self.reason: str | None = None  # why it is down
        self.machine: Machine | None = None  # known once the worker has started
        self.ids = itertools.count()  # for calls and sessions
        self.sessions: dict[int, Callable[[Frame], None]] = {}  # who gets each one's frames
        self._loop = asyncio.get_running_loop()
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._heard = True
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._threads = [
            threading.Thread(target=work, name=f"sshmr-link-{name}", daemon=True)
            for work in (self._read_frames, self._write_frames)
        ]
        for thread in self._threads:
            thread.start()
        self._watchdog = asyncio.ensure_future(self._watch())

    def send(self, frame: Frame) -> None:
        if not self.reason:
            self._outgoing.put(protocol.encode(frame))

    def go_down(self, reason: str) -> None:
        if self.reason:
            return
        self.reason = reason
        self._watchdog.cancel()
        self._outgoing.put(None)
        for deliver in list(self.sessions.values()):
            deliver(Frame("lost"))

    async def close(self) -> None:
        """Ends the worker. Where a session is still open, this waits for its tasks to end."""
        try:
            if self.sessions and not self.reason:
                self.send(Frame("exit"))
                await asyncio.wait([self._ended], timeout=3)
        finally:
            self.go_down("the connection was closed")
            await in_thread(self._release)

    def _release(self) -> None:
        self.channel.close()
        for thread in self._threads:
            thread.join(5)

    async def _watch(self) -> None:
        # This counts its own steps and not seconds, so a stall of the coordinator blames no host.
        quiet = 0.0
        while quiet < self.silence:
            await asyncio.sleep(1)
            quiet, self._heard = 0 if self._heard else quiet + 1, False
        self.go_down(f"no answer for {self.silence:g} s")

    def _read_frames(self) -> None:
        decoder = protocol.Decoder()
        reason = "the connection closed"
        with suppress(RuntimeError):  # the loop has closed
            try:
                while data := self.channel.recv(1 << 20):
                    self._heard = True
                    if frames := [frame for frame in decoder.feed(data) if frame != HEARTBEAT]:
                        self._loop.call_soon_threadsafe(self._deliver, frames)
            except protocol.ProtocolError as error:
                reason = f"the worker's output was garbled: {error}"
            self._loop.call_soon_threadsafe(self._ended.set_result, None)
            self._loop.call_soon_threadsafe(self.go_down, reason)

    def _deliver(self, frames: list[Frame]) -> None:
        for frame in frames:
            if frame.kind == "machine":
                try:
                    self.machine = convert(frame.body, Machine)
                except ValidationError as error:
                    self.go_down(f"the worker sent a malformed reply: {error}")
            elif deliver := self.sessions.get(frame.session):
                deliver(frame)

    def _write_frames(self) -> None:
        with suppress(OSError):  # the reader sees the end too
            while True:
                try:
                    frames = [self._outgoing.get(timeout=self.silence / HEARTBEATS_PER_SILENCE)]
                except queue.Empty:
                    frames = [protocol.encode(HEARTBEAT)]
                while len(frames) < 8 and not self._outgoing.empty():
                    frames.append(self._outgoing.get())
                if None in frames:
                    return
                self.channel.send(b"".join(filter(None, frames)))
