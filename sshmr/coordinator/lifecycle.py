"""The one life of a job's record, from its lock to its last status.

Everything that makes a folder on a host goes through `open_job`, so that `sshmr clean` finds that
folder whatever happens. A check or a sweep keeps its record only as long as that needs it.
"""

import select
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from msgspec.structs import replace

from sshmr.coordinator.client import Client
from sshmr.coordinator.driver import Driver, Watcher
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.program import Program
from sshmr.errors import JobFailed, SshmrError, UsageError, os_errors_as
from sshmr.inventory import Cluster, fold_hosts
from sshmr.job.inherited import check_exports, inherited_digests
from sshmr.job.options import Job
from sshmr.job.payload import Payload
from sshmr.store.record import FORMAT, JobRecord, JobRequest, Status

R = TypeVar("R")
Factory = Callable[[Fleet], Program[R]]


@contextmanager
def open_job(
    where: Client | Cluster, job: Job | None = None, record: JobRecord | None = None
) -> Iterator[Fleet]:
    """Gives the fleet of a new `job`, or without one, that of the earlier job in `record`.

    For a cluster it makes a client of its own. At the end the record gets `fleet.status`.
    """
    record = record or JobRecord.create(listed=False)
    with record.locked(), ExitStack() as stack:
        client = where if isinstance(where, Client) else stack.enter_context(Client(where))
        if job:
            payload = _submit(client, record, job)
            fleet = Fleet(client, record)
            fleet.payload = payload
        else:
            fleet = Fleet(client, record, record.last_status())
        try:
            yield fleet
        finally:
            with suppress(JobFailed):  # a record that cannot be written reads as interrupted
                if fleet.status or fleet.unclean:
                    left = Status("failed", time.time(), "it could not remove its work folder")
                    fleet.save_status(fleet.status or left)
                else:
                    record.remove()


def run_job(
    where: Client | Cluster,
    job: Job | None,
    make_program: Factory[R],
    record: JobRecord | None = None,
    watcher: Watcher | None = None,
) -> R:
    """Runs a new job, or without one resumes that in `record`. Returns the program's result."""
    watcher = watcher or Watcher()

    async def work() -> None:
        try:
            await Driver(program, watcher).run()
            await program.end(None)
        except BaseException as error:
            await program.end(error)
            raise
        finally:
            watcher.phase("cleaning")

    with open_job(where, job, record) as fleet:
        program = make_program(fleet)
        try:
            fleet.run(work)
            watcher.released()
            return program.result()
        except BaseException as error:
            explained = program.explain(error)
            is_left = fleet.unclean and not fleet.keeps_folders and fleet.record.folder.exists()
            if is_left and isinstance(explained, SshmrError):
                hosts = fold_hosts(fleet.unclean)
                explained.advise(f"sshmr clean {fleet.job_id} removes the work folder on {hosts}")
            raise explained from None


def _submit(client: Client, record: JobRecord, job: Job) -> Payload:
    """Checks what can be checked here, and writes the request into the new record."""
    if client.lasting or not record.is_listed:
        job = replace(job, resumable=False)
    record.durable = job.resumable or bool(job.output)
    try:
        if job.program == "steps" and record.is_listed and client.cluster.hosts:
            job.check_input(client.cluster)
        if not (job.hadoop or all(host.is_local for host in client.cluster.hosts)):
            check_exports(job)
        job.check_output_is_free()
        payload = Payload(job)
        if "-" in job.upload:  # a retry has to read it again
            with record.writing(), open(record.folder / "stdin", "xb") as spool:
                spool.writelines(_read_stdin())
        is_local = job.resumable and any(host.is_local for host in client.cluster.hosts)
        found = inherited_digests(job, record.id) if is_local else None
        record.request = JobRequest(FORMAT, time.time(), job, client.cluster, payload.digest, found)
        record.save("job", record.request)
    except BaseException:
        record.remove()
        raise
    JobRecord.remove_old()
    return payload


def _read_stdin() -> Iterator[bytes]:
    stdin = sys.stdin.buffer
    with os_errors_as(UsageError, "cannot read stdin"):
        # A non-blocking pipe gives None while its writer pauses, which is not the end.
        while (chunk := stdin.read(1 << 20)) != b"":
            if chunk is None:
                select.select([stdin], [], [])
            else:
                yield chunk
