"""What can be done with a job: start it, resume it, and clean up after it."""

from __future__ import annotations

import shutil
import sys
import time

from msgspec.structs import replace

from sshmr.coordinator.fleet import Fleet, Node, on_each
from sshmr.coordinator.job_run import Consumer, JobRun, Watcher, final_state, remove_local_data
from sshmr.coordinator.loop import run_loop
from sshmr.coordinator.output.parts import PartStore, check_output_is_free
from sshmr.errors import HostError, SshmrError, UsageError
from sshmr.inventory import Cluster
from sshmr.job.options import Job
from sshmr.job.payload import Payload
from sshmr.store.record import FORMAT, JobRecord, Request
from sshmr.worker.runtime.protocol import Json

__all__ = ["Consumer", "Watcher", "clean", "resume", "start", "submit"]


def submit(record: JobRecord, job: Job, cluster: Cluster) -> Payload:
    """Checks what can be checked here, and writes the request into a new record."""
    try:
        if not (
            job.input or job.shared_input or job.upload or any(h.inputs for h in cluster.hosts)
        ):
            raise UsageError(
                "the job has no input",
                next="name the hosts' files with -i, or send some with --upload (- for stdin)",
            )
        check_output_is_free(job.output)
        payload = Payload(job)
        if "-" in job.upload:
            # A retry has to read it again.
            with record.writing(), open(record.folder / "stdin", "xb") as spool:
                shutil.copyfileobj(sys.stdin.buffer, spool)
        record.save("job", Request(FORMAT, time.time(), job, cluster, payload.digest))
    except BaseException:
        record.remove()
        raise
    JobRecord.remove_old()
    return payload


def start(
    record: JobRecord,
    job: Job,
    cluster: Cluster,
    consume: Consumer,
    watcher: Watcher | None = None,
    resumable: bool = True,
) -> Json:
    """Runs a new job and returns its manifest. Without -o, `consume` gets the result."""
    with record.locked():
        payload = submit(record, job, cluster)
        return JobRun(record, record.request, payload, watcher, resumable).finish(consume)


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
            request = replace(request, job=replace(request.job, allow_partial=True))
        return JobRun(record, request, payload, watcher, earlier=status).finish(consume)


def clean(record: JobRecord) -> dict[str, SshmrError]:
    """Removes what a job left on its hosts. Returns the errors of those it could not clean."""
    with record.locked():
        status = record.last_status()
        fleet = Fleet(record.id, record.request)
        nodes = [fleet.nodes[name] for name in (fleet.nodes if status.cached else status.unclean)]
        if status.resumable and (manifest := PartStore(record, fleet).recover()):
            # It was killed while publishing, and the output may name parts kept on the hosts.
            status = replace(status, state=final_state(manifest))
        finished = status.state in ("done", "partial")
        # First, so that a job that is half removed is never resumed.
        status = replace(status, resumable=False, ended=status.ended or time.time())
        record.save("status", status)
        remove_local_data(record)

        async def enter(node: Node) -> None:
            await fleet.attach(node)
            if status.cached:
                await node.link.call("task.cache.clear")

        async def visit() -> dict[str, SshmrError]:
            for node in nodes:
                node.visited = True
            try:
                _, errors = await on_each(nodes, enter)
            finally:
                left = await fleet.release(remove=True, remove_kept=not finished)
                record.save(
                    "status", replace(status, unclean=left, cached=status.cached and bool(left))
                )
            return {name: errors.get(name, HostError("the folder is still there")) for name in left}

        return run_loop(visit)
