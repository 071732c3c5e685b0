"""Runs the coordinator's coroutines for a caller that blocks, and turns Ctrl-C into a cancel."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from sshmr.errors import Interrupted

T = TypeVar("T")


def run_loop(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """In a thread, since a notebook has a loop of its own. The first Ctrl-C lets it tidy up."""
    outcome: Future[T] = Future()
    cancel: Future[Callable[[], object]] = Future()

    async def main() -> T:
        task, loop = asyncio.ensure_future(work()), asyncio.get_running_loop()
        cancel.set_result(lambda: loop.call_soon_threadsafe(task.cancel))
        return await task

    def run() -> None:
        try:
            outcome.set_result(asyncio.run(main()))
        except asyncio.CancelledError:
            outcome.set_exception(Interrupted())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="sshmr-loop", daemon=True)
    thread.start()
    try:
        _wait(outcome)
    except KeyboardInterrupt:
        with suppress(RuntimeError):  # the loop has just closed
            cancel.result()()
        _wait(outcome)
    thread.join()
    return outcome.result()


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
