"""Runs one task of a past job again, where it last ran. The job's own state stays as it was."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from sshmr.coordinator import explain
from sshmr.coordinator.driver import call_task
from sshmr.coordinator.fleet import Fleet, Node, on_each
from sshmr.coordinator.loop import run_loop, to_the_end
from sshmr.errors import UsageError
from sshmr.job.payload import Payload
from sshmr.job.plan import Plan
from sshmr.scheduler.ledger import Ledger, Task
from sshmr.scheduler.messages import RunMap, RunReduce
from sshmr.store.record import JobRecord
from sshmr.transport.link import CallFailed, LinkDown, Reply

Announcer = Callable[[str, bool], None]


def rerun(record: JobRecord, name: str, announce: Announcer) -> Reply | CallFailed:
    """`name` is a task or an attempt. `announce` hears the host, and whether the code is new."""
    if not record.request.cluster.hosts:
        raise UsageError(
            f"the job {record.id} ran on Spark, whose tasks cannot be run again",
            next="rehearse it without --spark, with --sample",
        )
    with record.locked():
        status, plan = record.last_status(), record.plan()
        attempts = [
            entry
            for entry in record.history()
            if entry["type"] == "attempt" and name in (entry["task"], entry["id"])
        ]
        if not (attempts and plan):
            raise UsageError(
                f"the job {record.id} ran no task {name}",
                next=f"sshmr logs {record.id} names the tasks that failed",
            )
        latest = max(attempts, key=lambda entry: (entry["outcome"] == "failed", entry["end"]))
        ledger = Ledger(plan.work(), record.facts())
        task = ledger.tasks[latest["task"]]
        if not (status.resumable or (task.spec and explain.can_rerun(plan, record.id))):
            raise UsageError(
                f"the input of {task.id} was removed when the job ended",
                next="run the job again, or rehearse it with --sample",
            )
        order = _order(task, latest["host"], f"{task.id}-rerun{os.urandom(4).hex()}")
        # Without its cache, which would answer in the task's place.
        request = replace(record.request, job=replace(record.request.job, incremental=False))
        payload, fleet = Payload(request.job), Fleet(record.id, request)
        announce(order.host, payload.digest != request.code)
        node = fleet.nodes[order.host]
        keep = status.resumable or node.name in status.unclean

        async def leave() -> None:
            await fleet.release(remove=not keep)

        async def visit() -> Reply | CallFailed:
            try:
                outcomes, errors = await on_each(
                    [node], lambda node: _attempt(fleet, node, payload, plan, order)
                )
            finally:
                await to_the_end(leave())
            if errors:
                raise explain.folded(errors)
            return outcomes[node.name]

        if node.name in status.unclean:
            return run_loop(visit)
        # Beforehand, so that `sshmr clean` knows of the folder after a SIGKILL too.
        record.save("status", replace(status, unclean=(*status.unclean, node.name)))
        try:
            return run_loop(visit)
        finally:
            if not node.visited:
                record.save("status", status)


def _order(task: Task, host: str, attempt: str) -> RunMap | RunReduce:
    if task.spec:
        return RunMap(attempt, task.id, host, task.order[0], task.spec.files)
    shard = task.shard
    if not (shard and shard.complete and shard.wanted):
        raise UsageError(
            f"the input of {task.id} is no longer on a host",
            next="resume the job, or rehearse it with --sample",
        )
    pieces = shard.exchange.pieces()
    return RunReduce(
        attempt, task.id, shard.host, task.stage, shard.id, task.partition, pieces, task.ranges
    )


async def _attempt(
    fleet: Fleet, node: Node, payload: Payload, plan: Plan, order: RunMap | RunReduce
) -> Reply | CallFailed:
    await fleet.enlist(node, payload)
    try:
        return await call_task(fleet, plan, order, lambda progress: None)
    except CallFailed as failure:
        return failure
    finally:
        with suppress(LinkDown, CallFailed):
            await node.link.call("runtime.cleanup.of_attempt", attempt=order.attempt)
