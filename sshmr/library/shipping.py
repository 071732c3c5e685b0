"""Puts pickled functions, and the caller's files that they need, among what a job ships.

A client's hosts keep those files for its later jobs, as they keep scattered data.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import cloudpickle
from msgspec.structs import replace

from sshmr.coordinator.client import Client
from sshmr.coordinator.planning.scatter import ScatteredFiles
from sshmr.inventory import Cluster
from sshmr.job.options import Job
from sshmr.job.pickling import Code
from sshmr.job.pickling.project import Project
from sshmr.store.record import JobRecord
from sshmr.worker.spec import PICKLED_STEPS, PROJECT_ARCHIVE

KEPT_PROJECTS = 4  # each edit of a file makes another
_lock = threading.Lock()


class _KeptProject(ScatteredFiles):
    jobs = 0  # that use it now

    async def __call__(self, host: str) -> str:
        await self.check(host)
        return (await self.fetch(host, [0]))[0]


@contextmanager
def shipped(code: Code, where: Client | Cluster, record: JobRecord) -> Iterator[Job]:
    """Gives the job that runs the code."""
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
    if is_local or not code.project.files:
        yield job
    elif isinstance(where, Client) and where.lasting:
        with _kept(code.project, where):
            yield replace(job, project=code.project.digest)
    else:
        code.project.write(archive := record.folder / PROJECT_ARCHIVE)
        yield replace(job, file=(*job.file, str(archive)))


@contextmanager
def _kept(project: Project, client: Client) -> Iterator[None]:
    def store(folder: Path) -> None:
        project.write(folder / PROJECT_ARCHIVE[1:])  # a hidden file is no input

    kept = cast("dict[str, _KeptProject]", client.projects)
    with _lock:
        files = kept.pop(project.digest) if project.digest in kept else _KeptProject(client, store)
        kept[project.digest] = files  # as the latest
        files.jobs += 1
        for digest in [digest for digest in list(kept)[:-KEPT_PROJECTS] if not kept[digest].jobs]:
            client.on_close.remove(release := kept.pop(digest)._release)
            client.run_on_loop(release)
    try:
        yield
    finally:
        with _lock:
            files.jobs -= 1
