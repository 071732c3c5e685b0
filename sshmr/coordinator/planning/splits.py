"""The planned input as tasks get it: sent where it is an upload, and checked before a resume."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sshmr.coordinator.explain import listed
from sshmr.coordinator.fleet import Fleet, Node, chunks_in_thread, on_each, understood
from sshmr.errors import UsageError
from sshmr.job.plan import COORDINATOR, PlannedFile, Range
from sshmr.transport.link import CallFailed, Fault
from sshmr.worker import inputs
from sshmr.worker.errors import Failure

UPLOADS_AT_ONCE = 8


async def stage_input(
    fleet: Fleet, node: Node, name: str, files: Sequence[PlannedFile], ranges: Sequence[Range]
) -> list[dict[str, Any]]:
    """A task's readings for one host. Uploads are sent first."""
    readings: list[dict[str, Any]] = []
    for index, (number, start, end) in enumerate(ranges):
        views = files[number].views
        copy = f"uploads/{name}-{index}" if COORDINATOR in views else None
        split = {"file": views[COORDINATOR if copy else node.name], "start": start, "end": end}
        readings.append({"file": number, "split": split, "copy": copy})
    unsent = (reading for reading in readings if reading["copy"])

    async def send() -> None:
        for reading in unsent:
            chunks = inputs.export(reading["split"], fleet.job.input_format)
            try:
                await node.link.upload(reading["copy"], chunks_in_thread(chunks))
            except Failure as error:
                fault = Fault(error.kind, error.message, error.details, reading["file"])
                raise CallFailed(node.name, fault) from None

    senders = [asyncio.ensure_future(send()) for _ in range(min(UPLOADS_AT_ONCE, len(readings)))]
    try:
        await asyncio.gather(*senders)
    finally:
        for sender in senders:
            sender.cancel()
        await asyncio.gather(*senders, return_exceptions=True)  # so that no write comes later
    return readings


async def check_unchanged(
    fleet: Fleet, nodes: Sequence[Node], files: Sequence[PlannedFile]
) -> None:
    """Before a resume: work on the old input must not be joined to work on new input."""
    by_host: dict[str, list[Any]] = defaultdict(list)
    for file in files:
        for host, view in file.views.items():
            by_host[host].append(view)

    async def check(node: Node) -> list[tuple[str, str]]:
        reply = await node.link.call(
            "task.prepare.check_input", files=by_host[node.name], timeout=fleet.job.task_timeout
        )
        return understood(reply.result.get("changed"), list[tuple[str, str]])

    changed, _ = await on_each((node for node in nodes if node.name in by_host), check)
    changed["here"] = await asyncio.to_thread(inputs.changed_files, by_host[COORDINATOR])
    if lines := [f"{host}: {p}: {why}" for host, found in changed.items() for p, why in found]:
        raise UsageError(
            "the input has changed since the job began",
            input=listed(lines),
            next=f"run the job anew, and sshmr clean {fleet.job_id}\n"
            "or resume with --allow-partial, which goes without the files that it still needs",
        )
