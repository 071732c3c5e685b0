"""Runs one attempt on its host."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from sshmr.coordinator.concurrency import chunks_in_thread
from sshmr.coordinator.fleet import Fleet, Node
from sshmr.coordinator.output.files import FileStore
from sshmr.coordinator.planning.splits import stage_input
from sshmr.errors import JobFailed
from sshmr.job.plan import Plan
from sshmr.scheduler import messages as m
from sshmr.transport.session import CallFailed, Reply, Session
from sshmr.worker.runtime.calls import Request
from sshmr.worker.runtime.cleanup import discard
from sshmr.worker.runtime.protocol import Json
from sshmr.worker.task.output_files import PACK_SUFFIX, OutputFile
from sshmr.worker.task.program import Report
from sshmr.worker.task.tasks import AttemptSpec, run_map, run_reduce


async def call_task(
    fleet: Fleet,
    plan: Plan,
    order: m.RunMap | m.RunReduce,
    on_progress: Callable[[Json], None] | None = None,
    on_message: Callable[[Any], Awaitable[None]] | None = None,
    return_small: bool = False,
    keep_files: bool = True,
) -> Reply[Report]:
    node = fleet.nodes[order.host]
    session = node.session
    attempt: AttemptSpec = {
        "id": order.attempt,
        "task": order.task,
        "index": order.index if isinstance(order, m.RunMap) else order.partitions[0],
        "partitioning": plan.partitioning(order.stage if isinstance(order, m.RunReduce) else 0),
        "settings": plan.settings,
        "return_small": return_small,
    }
    await _send_job_files(node, plan)
    files = set(order.files if isinstance(order, m.RunMap) else ())
    if isinstance(order, m.RunMap):
        ranges = [part for part in plan.maps[order.index] if part.file in files]
        splits = await stage_input(fleet, node, order.attempt, plan.files, ranges)
        request = Request(run_map, attempt, splits)
    else:
        partitions, pieces = list(order.partitions), list(order.pieces)
        request = Request(
            run_reduce, attempt, order.stage, order.shard, partitions, pieces, order.ranges
        )
    try:
        reply = await session.run(
            request, slot=True, on_progress=on_progress, on_message=on_message
        )
    except CallFailed as failure:
        if failure.problem.file not in files:  # or a host could have another's file left out
            failure.problem = replace(failure.problem, file=None)
        raise
    report = reply.result
    report["counters"] = {**report.get("counters", {}), **reply.counters}
    if key := report.pop("cache_key", None):
        from sshmr.worker.task import cache

        # Not by the task itself, which never sees what its commands write to stderr.
        stored = report.copy()
        stored.pop("content", None)
        await session.call(Request(cache.store, key, order.attempt, stored, reply.log))
    if "files" in report and keep_files:
        await _fetch_files(fleet, session, order, report["files"])
    return reply


async def _fetch_files(
    fleet: Fleet, session: Session, order: m.RunMap | m.RunReduce, files: list[OutputFile]
) -> None:
    if not fleet.job.output:
        message = "a task left files in SSHMR_OUTPUT_DIR, and the job has no folder for them"
        details = {"file": files[0]["name"], "next": "name one with -o, or output= in Python"}
        raise CallFailed(m.Problem(order.host, "refused", message, details))
    store = FileStore(fleet.job.output, fleet.job_id)
    try:
        await store.fetch(session, order.task, order.attempt, files)
    except OSError as error:
        message = f"cannot write the output files to {store.folder.parent}: {error.strerror}"
        raise JobFailed(message) from None
    await session.call(Request(discard, [f"out/{order.attempt}{PACK_SUFFIX}"]), inline=True)


async def _send_job_files(node: Node, plan: Plan) -> None:
    async with node.sending:
        if plan.job_files and node.job_files_disk != node.disk:
            disk = node.disk
            for name, content in plan.job_files.items():
                await node.session.upload(f"uploads/{name}", chunks_in_thread(iter([content])))
            node.job_files_disk = disk


def finished(attempt: str, report: Report) -> m.TaskFinished:
    produced, consumed = m.Tally(*report["produced"]), m.Tally(*report.get("consumed", ()))
    rest = {name: value for name, value in report.items() if name not in ("produced", "consumed")}
    return m.TaskFinished(attempt, produced, consumed, rest)
