"""Checks a new job and records it, before any host is reached."""

from __future__ import annotations

import select
import sys
import time
from collections.abc import Iterator

from sshmr.coordinator.output.parts import check_output_is_free
from sshmr.errors import UsageError
from sshmr.inventory import Cluster
from sshmr.job.options import Job
from sshmr.job.payload import Payload
from sshmr.store.record import FORMAT, JobRecord, JobRequest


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
