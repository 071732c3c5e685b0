"""The frames to and from one worker, with heartbeats both ways. Jobs use it through sessions."""

import asyncio
import itertools
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Annotated, TypeVar

from msgspec import Meta, Struct, ValidationError, convert

from sshmr.transport.channel import Channel
from sshmr.worker.runtime import protocol
from sshmr.worker.runtime.protocol import Frame

T = TypeVar("T")
HEARTBEAT = Frame("heartbeat")


class Machine(Struct, frozen=True):
    python: tuple[int, int, int]
    cores: Annotated[int, Meta(ge=1, le=1 << 16)]
    memory: int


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


async def cancel_all(tasks: Collection[asyncio.Future[T]]) -> None:
    """Returns when they have ended, however they did."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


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
    def __init__(self, name: str, channel: Channel, silence: float, code: bytes) -> None:
        """Sends the worker's `code`, which the channel's command waits for."""
        self.name, self.channel = name, channel
        self.silence = silence  # seconds without a byte from the worker, after which it is down
        self.reason: str | None = None  # why it is down
        self.on_loaded: Callable[[], None] = lambda: None  # the code has reached the host
        self.machine: Machine | None = None  # known once the worker has started
        self.ids = itertools.count()  # for calls and sessions
        self.sessions: dict[int, Callable[[Frame], None]] = {}  # who gets each one's frames
        self._decoder = protocol.Decoder()
        self._heard = True
        self._watchdog = asyncio.ensure_future(self._watch())
        channel.attach(self._receive)
        channel.send(code)

    def send(self, frame: Frame) -> None:
        """Any thread may call it."""
        if not self.reason:
            self.channel.send(protocol.encode(frame))

    def go_down(self, reason: str) -> None:
        if self.reason:
            return
        self.reason = reason
        self._watchdog.cancel()
        for deliver in list(self.sessions.values()):
            deliver(Frame("lost"))

    async def hang_up(self) -> None:
        """Ends the worker's open sessions, and leaves the channel ready to be closed."""
        try:
            if self.sessions and not self.reason:
                self.send(Frame("exit"))
                await asyncio.wait([self._watchdog], timeout=3)  # which ends with the link
        finally:
            self.go_down("the connection was closed")
            self.channel.detach()

    async def _watch(self) -> None:
        # This counts its own steps and not seconds, so a stall of the coordinator blames no host.
        quiet = 0.0
        while quiet < self.silence:
            await asyncio.sleep(1)
            quiet, self._heard = 0 if self._heard else quiet + 1, False
        self.go_down(f"no answer for {self.silence:g} s")

    def _receive(self, data: bytes) -> None:
        self._heard = True
        try:
            for frame in () if self.reason else self._decoder.feed(data):
                if frame.kind == "loaded":
                    self.on_loaded()
                elif frame.kind == "machine":
                    self.machine = convert(frame.body, Machine)
                elif frame != HEARTBEAT and (deliver := self.sessions.get(frame.session)):
                    deliver(frame)
        except (protocol.ProtocolError, ValidationError) as error:
            self.go_down(f"the worker's output was garbled: {error}")
        if not data:
            self.go_down("the connection closed")
