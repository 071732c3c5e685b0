"""The two ways to run a job: start a new one, or resume one from its record."""

from __future__ import annotations

from msgspec.structs import replace

from sshmr.coordinator.client import Client
from sshmr.coordinator.job_run import Consumer, JobRun, PlannerFactory
from sshmr.coordinator.planning.discovery import Discovery
from sshmr.coordinator.submission import submit
from sshmr.coordinator.watcher import Watcher
from sshmr.errors import UsageError
from sshmr.job.options import Job
from sshmr.job.payload import Payload
from sshmr.store.record import JobRecord
from sshmr.worker.runtime.protocol import Json


def start(
    client: Client,
    record: JobRecord,
    job: Job,
    consume: Consumer,
    watcher: Watcher | None = None,
    planner: PlannerFactory = Discovery,
) -> Json:
    """Runs a new job and returns its manifest. Without -o, `consume` gets the result."""
    if client.lasting:
        job = replace(job, resumable=False)
    with record.locked():
        payload = submit(record, job, client.cluster)
        return JobRun(client, record, payload, watcher, planner).finish(consume)


def resume(
    record: JobRecord,
    consume: Consumer,
    watcher: Watcher | None = None,
    allow_partial: bool = False,
) -> Json:
    with record.locked():
        status = record.last_status()
        # Only the front end that started it knows how to plan another kind of program.
        lacks_plan = record.request.job.program != "steps" and record.plan() is None
        if not status.resumable or lacks_plan:
            finished = status.state in ("done", "partial")
            raise UsageError(
                f"the job {record.id} "
                + ("has finished" if finished else "left nothing to resume"),
                next="start it anew with sshmr run",
            )
        request = record.request
        payload = Payload(request.job)
        if payload.digest != request.code:
            raise UsageError(
                "the job file or a shipped file has changed since the job began",
                next=f"restore it, or run the job anew and sshmr clean {record.id}",
            )
        if allow_partial:
            record.request = replace(request, job=replace(request.job, allow_partial=True))
        with Client(request.cluster) as client:
            return JobRun(client, record, payload, watcher, earlier=status).finish(consume)
