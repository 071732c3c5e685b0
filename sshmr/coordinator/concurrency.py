"""The event loop's thread, and small helpers for the coroutines that run on it."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from sshmr.errors import Interrupted
from sshmr.transport.link import cancel_all
from sshmr.transport.session import CallFailed, LinkDown

T = TypeVar("T")


class LoopThread:
    """Runs coroutines for callers that block. It is a thread, as a notebook has its own loop."""

    def __init__(self) -> None:
        self.running: set[asyncio.Future[Any]] = set()  # for the callers of `run`
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="sshmr-loop", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """The first Ctrl-C cancels the work and lets it tidy up. A second one does not wait."""
        outcome: Future[T] = Future()
        tasks: list[asyncio.Future[T]] = []

        def settle(task: asyncio.Future[T]) -> None:
            self.running.remove(task)
            if error := Interrupted() if task.cancelled() else task.exception():
                outcome.set_exception(error)
            else:
                outcome.set_result(task.result())

        def start() -> None:
            tasks.append(asyncio.ensure_future(work()))
            tasks[0].add_done_callback(settle)
            self.running.add(tasks[0])

        try:
            self._loop.call_soon_threadsafe(start)
            _wait(outcome)
        except KeyboardInterrupt:
            self._loop.call_soon_threadsafe(lambda: [task.cancel() for task in tasks])
            _wait(outcome)
        return outcome.result()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()


def _wait(outcome: Future[T]) -> None:
    # In steps: a signal that the kernel gives to another thread does not wake this one.
    while not wait([outcome], timeout=0.2).done:
        pass


async def to_the_end(work: Awaitable[None]) -> None:
    """A cancel takes effect once the work is done."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    finally:
        await task


async def all_of(works: Iterable[Awaitable[T]]) -> list[T]:
    """Runs them at once. After a failure or a cancel, it returns only when all have ended."""
    tasks = list(map(asyncio.ensure_future, works))
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def chunks_in_thread(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
        yield chunk


class Background:
    """Side work that must not outlive its owner, and whose failure on a host matters to nobody."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Future[Any]] = set()

    def start(self, work: Awaitable[object]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Future[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            with suppress(LinkDown, CallFailed):
                task.result()

    async def finish(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def stop(self) -> None:
        while self._tasks:
            await cancel_all(self._tasks)
            await asyncio.sleep(0)  # for `_forget`
