"""A visit to the hosts that is no job. Its record lasts only while `sshmr clean` needs one."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.loop import run_loop, to_the_end
from sshmr.store.record import JobRecord, Status

T = TypeVar("T")


def run_errand(record: JobRecord, fleet: Fleet, work: Callable[[], Awaitable[T]]) -> T:
    """The caller holds the record's lock."""

    async def leave() -> None:
        await fleet.release(remove=True)

    async def visit() -> T:
        try:
            return await work()
        finally:
            await to_the_end(leave())

    try:
        record.save("status", Status("interrupted", unclean=tuple(fleet.nodes)))  # for a SIGKILL
        return run_loop(visit)
    finally:
        if unclean := tuple(name for name, node in fleet.nodes.items() if node.visited):
            error = "it could not remove its work folder"
            record.save("status", Status("failed", time.time(), error, unclean=unclean))
            (record.folder / "stdin").unlink(missing_ok=True)
        else:
            record.remove()
