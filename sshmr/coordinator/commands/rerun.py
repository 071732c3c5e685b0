"""Runs one task of a past job again, where it last ran. The job's own state stays as it was."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from sshmr.coordinator import explain
from sshmr.coordinator.lifecycle import open_job
from sshmr.coordinator.nodes import Node, on_each
from sshmr.coordinator.planned import PlannedJob
from sshmr.errors import UsageError
from sshmr.scheduler.ledger import Ledger, Task
from sshmr.scheduler.messages import Order, RunMap, RunReduce
from sshmr.store.history import AttemptEvent
from sshmr.store.record import JobRecord
from sshmr.transport.link import LinkDown
from sshmr.transport.session import CallFailed, Reply
from sshmr.worker.runtime.calls import Request
from sshmr.worker.runtime.cleanup import discard_attempt
from sshmr.worker.task.report import Report

Announcer = Callable[[str, bool], None]


def rerun(
    record: JobRecord, name: str, env: dict[str, str], announce: Announcer
) -> Reply[Report] | CallFailed:
    """`name` is a task or an attempt. `announce` hears the host, and whether the code is new."""
    if not record.request.cluster.hosts:
        raise UsageError(
            f"the job {record.id} ran on Spark, whose tasks cannot be run again",
            next="rehearse it without --spark, with --sample",
        )
    request = record.request
    # Without its cache, which would answer in the task's place.
    job = replace(request.job, incremental=False, env=request.job.env | env)
    record.request = replace(request, job=job)
    with open_job(request.cluster, None, record) as fleet:
        status, plan = record.last_status(), record.plan()
        attempts = [
            event
            for event in record.history()
            if isinstance(event, AttemptEvent) and name in (event.task, event.id)
        ]
        if not (attempts and plan):
            raise UsageError(
                f"the job {record.id} ran no task {name}",
                next=f"sshmr logs {record.id} names the tasks that failed",
            )
        latest = max(attempts, key=lambda event: (event.outcome == "failed", event.end))
        ledger = Ledger(plan.work(), record.facts())
        task = ledger.tasks[latest.task]
        stays = status.resumable and (task.spec or status.unclean)
        if not (stays or (task.spec and explain.can_rerun(plan, record.id))):
            raise UsageError(
                f"the input of {task.id} was removed when the job ended",
                next="run the job again, or rehearse it with --sample",
            )
        order = _order(task, latest.host, f"{task.id}-rerun{os.urandom(4).hex()}")
        if lacking := [f"--env {key}=VALUE" for key in record.request.forgotten if key not in env]:
            raise UsageError(
                f"the values of --env have been removed from the record of {record.id}",
                next=f"add {' '.join(lacking)}",
            )
        announce(order.host, fleet.payload.digest != request.code)
        node = fleet.nodes[order.host]
        fleet.keeps_folders, node.may_have_folder = node.may_have_folder, True
        fleet.save_status(status)  # so that `sshmr clean` knows of the folder after a SIGKILL too
        node.may_have_folder = fleet.keeps_folders
        program = PlannedJob(fleet)
        program.plan = plan
        outcomes, errors = fleet.run(lambda: on_each([node], partial(_attempt, program, order)))
        if errors:
            raise explain.folded(errors)
        return outcomes[order.host]


def _order(task: Task, host: str, attempt: str) -> Order:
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
        attempt, task.id, shard.host, task.stage, shard.id, task.partitions, pieces, task.ranges
    )


async def _attempt(program: PlannedJob, order: Order, node: Node) -> Reply[Report] | CallFailed:
    await program.fleet.set_up(node)
    try:
        return await program.compute(order)
    except CallFailed as failure:
        return failure
    finally:
        with suppress(LinkDown, CallFailed):
            await node.session.call(Request(discard_attempt, order.attempt))
