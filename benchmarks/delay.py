"""A TCP relay on loopback that delays both directions, as a distant or slow link would."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial


class Bandwidth:
    """One direction of a link, which many relays may share."""

    def __init__(self, megabits: float = math.inf) -> None:
        self._rate, self._free, self._lock = megabits * 1e6 / 8, 0.0, threading.Lock()
        self.carried = 0

    def seconds_for(self, size: int) -> float:
        with self._lock:
            self._free = max(self._free, now := time.monotonic()) + size / self._rate
            self.carried += size
            return self._free - now


Link = tuple[Bandwidth, Bandwidth]  # out and back


async def _pass_on(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, way: Bandwidth, delay: float
) -> None:
    loop = asyncio.get_running_loop()
    with suppress(ConnectionError):
        while data := await reader.read(1 << 20):
            await asyncio.sleep(way.seconds_for(len(data)))
            loop.call_later(delay, writer.write, data)
    loop.call_later(delay, writer.close)


async def _relay(
    port: int,
    round_trip: float,
    link: Link,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    await asyncio.sleep(round_trip)  # TCP's own handshake
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
    ways = (reader, far_writer, link[0]), (far_reader, writer, link[1])
    with suppress(asyncio.CancelledError):
        await asyncio.gather(*(_pass_on(*way, round_trip / 2) for way in ways))


@contextmanager
def delayed(port: int, round_trip: float, link: Link | None = None) -> Iterator[int]:
    """Yields the port that leads to `port`."""
    started: Future[tuple[int, Callable[[], object]]] = Future()

    async def serve() -> None:
        loop, stopped = asyncio.get_running_loop(), asyncio.Event()
        relay = partial(_relay, port, round_trip, link or (Bandwidth(), Bandwidth()))
        server = await asyncio.start_server(relay, "127.0.0.1", 0)
        own_port = server.sockets[0].getsockname()[1]
        started.set_result((own_port, partial(loop.call_soon_threadsafe, stopped.set)))
        await stopped.wait()
        server.close()

    thread = threading.Thread(target=asyncio.run, args=(serve(),))
    thread.start()
    own_port, stop = started.result()
    try:
        yield own_port
    finally:
        stop()
        thread.join()
