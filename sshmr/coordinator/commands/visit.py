"""A visit to the hosts that is not a job. Its record lasts only while `sshmr clean` needs one."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from sshmr.coordinator.client import Client
from sshmr.coordinator.explain import folded
from sshmr.coordinator.fleet import Fleet, on_each
from sshmr.job.options import Job
from sshmr.store.record import FORMAT, JobRecord, JobRequest, Status

T = TypeVar("T")


def visit(record: JobRecord, work: Callable[[Fleet], Awaitable[T]], accept_new: bool = False) -> T:
    """The caller holds the record's lock. The record stays if a folder could not be removed."""
    with Client(record.request.cluster, accept_new=accept_new) as client:
        fleet = Fleet(client, record.id, record.request)
        try:
            record.save("status", Status("interrupted", unclean=tuple(fleet.nodes)))  # for SIGKILL
            return fleet.run(partial(work, fleet))
        finally:
            if fleet.unclean:
                error = "it could not remove its work folder"
                record.save("status", Status("failed", time.time(), error, unclean=fleet.unclean))
                (record.folder / "stdin").unlink(missing_ok=True)
            else:
                record.remove()


def log_in(client: Client, job: Job) -> None:
    """Starts the workers ahead of the first job. A host that fails is tried again by each job."""
    fleet = Fleet(client, "", JobRequest(FORMAT, time.time(), job, client.cluster, code=""))
    reached, errors = client.run_on_loop(lambda: on_each(fleet.nodes.values(), fleet.link))
    if not reached:
        raise folded(errors)
