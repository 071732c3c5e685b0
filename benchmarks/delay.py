"""A TCP relay on loopback that delays both directions, as a distant link would."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial


async def _pass_on(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float
) -> None:
    loop = asyncio.get_running_loop()
    with suppress(ConnectionError):
        while data := await reader.read(1 << 20):
            loop.call_later(delay, writer.write, data)
    loop.call_later(delay, writer.close)


async def _relay(
    port: int, round_trip: float, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    await asyncio.sleep(round_trip)  # TCP's own handshake
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
    ways = (reader, far_writer), (far_reader, writer)
    with suppress(asyncio.CancelledError):
        await asyncio.gather(*(_pass_on(*way, round_trip / 2) for way in ways))


@contextmanager
def delayed(port: int, round_trip: float) -> Iterator[int]:
    """Yields the port that leads to `port`."""
    started: Future[tuple[int, Callable[[], object]]] = Future()

    async def serve() -> None:
        loop, stopped = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(partial(_relay, port, round_trip), "127.0.0.1", 0)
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
