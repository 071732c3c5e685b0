"""Adds pickled code and the caller's files to a job. A client's hosts keep the large files."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import cast

import cloudpickle
from msgspec.structs import replace

from sshmr.coordinator.client import Client
from sshmr.coordinator.fleet import SMALL_PAYLOAD_BYTES
from sshmr.coordinator.planning.scatter import ScatteredFiles
from sshmr.inventory import Cluster
from sshmr.job.options import Job
from sshmr.job.payload import Payload
from sshmr.job.pickling import Code
from sshmr.store.record import JobRecord
from sshmr.worker.spec import PICKLED_STEPS, PROJECT_ARCHIVE

KEPT_FILES, KEPT_BYTES = 4, 2 << 30  # that no job uses now
_lock = threading.Lock()


class _KeptFile(ScatteredFiles):
    jobs = 0  # that use it now

    async def __call__(self, host: str) -> str:
        await self.check(host)
        return (await self.fetch(host, [0]))[0]


@contextmanager
def shipped(code: Code, where: Client | Cluster, record: JobRecord) -> Iterator[Job]:
    """Gives the job that ships the pickled code, and the caller's files that it needs.

    A client's hosts keep those files for its later jobs, as they keep scattered data.
    """
    with record.writing():
        (script := record.folder / PICKLED_STEPS).write_bytes(code.content)
    job = replace(
        code.job,
        script=str(script),
        file=(*code.job.file, os.path.dirname(cloudpickle.__file__)),
        python_path=tuple(map(os.path.abspath, sys.path)),
        has_extensions=code.project.has_extensions,
    )
    hosts = (where.cluster if isinstance(where, Client) else where).hosts
    is_local = hosts and all(host.is_local for host in hosts)
    job = job if is_local else replace(job, left_behind=code.project.left_behind())
    keeps_files = isinstance(where, Client) and where.lasting and not (is_local or job.detach)
    client = cast(Client, where) if keeps_files else None
    (record.folder / PROJECT_ARCHIVE).unlink(missing_ok=True)  # of a detached sweep's last call
    with ExitStack() as stack:
        if client and code.project.files:
            stack.enter_context(kept(client, code.project.digest, code.project.write))
            job = replace(job, project=code.project.digest)
        elif code.project.files and not is_local:
            code.project.write(archive := record.folder / PROJECT_ARCHIVE)
            job = replace(job, file=(*job.file, str(archive)))
        if client and code.job.file and (payload := Payload(job)).rest_size > SMALL_PAYLOAD_BYTES:
            stack.enter_context(kept(client, payload.rest_digest, payload.write_rest))
        yield job


@contextmanager
def kept(client: Client, digest: str, write: Callable[[Path], object]) -> Iterator[None]:
    """Has `client.kept` hold a file during the block, and for a while after it."""
    files = cast("dict[str, _KeptFile]", client.kept)

    def store(folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        write(folder / "kept")

    with _lock:
        file = files.pop(digest, None) or _KeptFile(client, store)
        files[digest] = file  # as the latest
        file.jobs += 1
        spare = {name: one.files[0]["size"] for name, one in files.items() if not one.jobs}
        while len(spare) >= KEPT_FILES or sum(spare.values()) > KEPT_BYTES:
            del spare[oldest := next(iter(spare))]
            client.on_close.remove(release := files.pop(oldest)._release)
            client.run_on_loop(release)
    try:
        yield
    finally:
        with _lock:
            file.jobs -= 1
