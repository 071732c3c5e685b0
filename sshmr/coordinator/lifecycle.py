"""The two ways to run a job: start a new one, or resume one from its record."""

from __future__ import annotations

import select
import sys
import time
from collections.abc import Iterator

from msgspec.structs import replace

from sshmr.coordinator.client import Client
from sshmr.coordinator.job_run import Consumer, JobRun, PlannerFactory
from sshmr.coordinator.output.parts import check_output_is_free
from sshmr.coordinator.planning.discovery import Discovery
from sshmr.coordinator.watcher import Watcher
from sshmr.errors import UsageError
from sshmr.inventory import Cluster
from sshmr.job.options import Job
from sshmr.job.payload import Payload
from sshmr.store.record import FORMAT, JobRecord, JobRequest
from sshmr.worker.runtime.protocol import Json


def submit(record: JobRecord, job: Job, cluster: Cluster) -> Payload:
    """Checks what can be checked here, and writes the request into a new record."""
    record.durable = job.resumable or bool(job.output)
    try:
        if job.program == "steps" and not (job.names_input or any(h.inputs for h in cluster.hosts)):
            raise UsageError(
                "the job has no input",
                next="name the hosts' files with -i, or send some with --upload (- for stdin)",
            )
        check_output_is_free(job.output)
        payload = Payload(job)
        if "-" in job.upload:
            # A retry has to read it again.
            with record.writing(), open(record.folder / "stdin", "xb") as spool:
                spool.writelines(_read_stdin())
        record.request = JobRequest(FORMAT, time.time(), job, cluster, payload.digest)
        record.save("job", record.request)
    except BaseException:
        record.remove()
        raise
    JobRecord.remove_old()
    return payload


def _read_stdin() -> Iterator[bytes]:
    stdin = sys.stdin.buffer
    try:
        # A non-blocking pipe gives None while its writer pauses, which is not the end.
        while (chunk := stdin.read(1 << 20)) != b"":
            if chunk is None:
                select.select([stdin], [], [])
            else:
                yield chunk
    except OSError as error:
        raise UsageError(f"cannot read stdin: {error.strerror}") from None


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
        if not status.resumable:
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
