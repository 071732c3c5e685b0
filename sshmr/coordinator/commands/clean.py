"""`sshmr clean`: removes what jobs left on their hosts."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from sshmr.coordinator.client import Client
from sshmr.coordinator.explain import folded
from sshmr.coordinator.fleet import Fleet, Node, on_each
from sshmr.coordinator.output.manifest import final_state
from sshmr.coordinator.output.parts import PartStore, remove_local_data
from sshmr.errors import HostError, SshmrError
from sshmr.inventory import Host
from sshmr.store.record import JobRecord
from sshmr.worker.packages import cache as package_cache
from sshmr.worker.runtime.calls import Request
from sshmr.worker.task import cache


class Cleaned(NamedTuple):
    job_id: str
    folders: list[str]  # the hosts from which its folder is gone
    caches: list[str]  # the hosts whose cache is empty
    given_up: bool  # it could have been resumed


def clean_jobs(records: Iterable[JobRecord], named: bool) -> Iterator[Cleaned]:
    """Raises at the end if some host could not be cleaned. A `named` job must not be running."""
    emptied: set[Host] = set()  # a host has one cache, whichever jobs filled it
    failed: dict[Host, SshmrError] = {}
    for record in records:
        status, hosts = record.status(), record.request.cluster.hosts
        if not (status.resumable or status.state == "running"):
            record.forget_secrets()
        # A job's folder keeps its packages in the cache, so that cache is emptied once more.
        only_cached = status.cached and not (status.resumable or status.unclean)
        if only_cached and emptied.issuperset(hosts):
            record.save("status", status := replace(status, cached=False))
        if not (status.has_leftovers or (named and status.state == "running")):
            continue
        if only_cached and emptied.union(failed).issuperset(hosts):
            continue  # another try would only wait for the same hosts again
        errors, in_use = _clean(record)
        failed |= {host: errors[host.name] for host in hosts if host.name in errors}
        caches = [host for host in hosts if status.cached and host.name not in {*errors, *in_use}]
        emptied.update(caches)
        folders = [name for name in status.unclean if name not in errors]
        given_up = status.resumable and not errors
        yield Cleaned(record.id, folders, [host.name for host in caches], given_up)
    if failed:
        raise folded({host.name: error for host, error in failed.items()})


def _clean(record: JobRecord) -> tuple[dict[str, SshmrError], set[str]]:
    """Returns the errors of the hosts that it could not clean, and those whose cache is in use."""
    in_use: set[str] = set()
    with record.locked(), Client(record.request.cluster) as client:
        status = record.last_status()
        fleet = Fleet(client, record.id, record.request)
        nodes = [fleet.nodes[name] for name in (fleet.nodes if status.cached else status.unclean)]
        if status.resumable and (manifest := PartStore(record).recover()):
            # It was killed while publishing, and the output may name parts kept on the hosts.
            status = replace(status, state=final_state(manifest))
        fleet.keeps_parts = status.state in ("done", "partial")
        # First, so that a job that is half removed is never resumed.
        status = replace(status, resumable=False, ended=status.ended or time.time())
        record.save("status", status)
        record.forget_secrets()
        remove_local_data(record)

        async def enter(node: Node) -> None:
            await fleet.attach(node)
            if status.cached:
                await node.session.call(Request(cache.clear), timeout=0)
                if not await node.session.call(Request(package_cache.clear), timeout=0):
                    in_use.add(node.name)

        for node in nodes:
            node.visited = True
        try:
            _, errors = fleet.run(lambda: on_each(nodes, enter))
        finally:
            left = fleet.unclean
            record.save(
                "status",
                replace(status, unclean=left, cached=status.cached and bool(left or in_use)),
            )
        return {
            name: errors.get(name, HostError("the folder is still there")) for name in left
        }, in_use
