"""`sshmr clean`: removes what jobs left on their hosts."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from sshmr.coordinator.explain import folded
from sshmr.coordinator.lifecycle import open_job
from sshmr.coordinator.nodes import Node, on_each
from sshmr.coordinator.output.manifest import final_state
from sshmr.coordinator.output.parts import PartStore
from sshmr.errors import HostError, SshmrError
from sshmr.inventory import Cluster, Host
from sshmr.job.options import Job
from sshmr.store import caches
from sshmr.store.record import JobRecord
from sshmr.worker.packages import cache as package_cache
from sshmr.worker.runtime.calls import Request
from sshmr.worker.task import cache


class Cleaned(NamedTuple):
    what: str
    hosts: Sequence[str] = ()


def clean_jobs(
    records: Sequence[JobRecord], named: bool, reach: Callable[[Cluster], Cluster | None]
) -> Iterator[Cleaned]:
    """Raises at the end if some host could not be cleaned.

    A `named` job must not be running, and only its hosts' caches are emptied. `reach` may give
    new ways to reach those.
    """
    failed: dict[Host, SshmrError] = {}
    for record in records:
        status, hosts = record.status(), record.request.cluster.hosts
        if status.state == "running" and not named:
            continue
        if status.cached:
            caches.note(hosts)
        if not (status.has_leftovers or status.state == "running"):
            record.forget_secrets()
            continue
        errors = _remove_folders(record)
        failed |= {host: errors[host.name] for host in hosts if host.name in errors}
        if folders := [name for name in status.unclean if name not in errors]:
            yield Cleaned(f"{record.id}: removed its work folder", folders)
        elif status.resumable and not errors:
            yield Cleaned(f"{record.id}: removed what it kept for a resume")
    # Last, since a job's folder keeps its packages in the cache.
    names = {host.name for host in records[0].request.cluster.hosts} if named else None
    noted = [host for host in caches.hosts() if names is None or host.name in names]
    while some := {host.name: host for host in noted if host not in failed}:
        noted = [host for host in noted if host is not some.get(host.name)]
        cluster = Cluster(tuple(some.values()))
        emptied, errors = _empty_caches(reach(cluster) or cluster)
        failed |= {some[name]: error for name, error in errors.items()}
        caches.forget(some[name] for name in emptied)
        if emptied:
            yield Cleaned("emptied the cache", emptied)
    if failed:
        raise folded({host.name: error for host, error in failed.items()})


def _remove_folders(record: JobRecord) -> dict[str, SshmrError]:
    """Returns the errors of the hosts that still have theirs."""
    with open_job(record.request.cluster, None, record) as fleet:
        status = record.last_status()
        if status.resumable and (manifest := PartStore(record).recover()):
            # It was killed while publishing, and the output may name parts kept on the hosts.
            status = replace(status, state=final_state(manifest))
        fleet.keeps_parts = status.state in ("done", "partial")
        # First, so that a job that is half removed is never resumed.
        ended = status.ended or time.time()
        fleet.save_status(replace(status, resumable=False, cached=False, ended=ended))
        record.forget_secrets()
        nodes = [fleet.nodes[name] for name in fleet.unclean]
        _, errors = fleet.run(lambda: on_each(nodes, fleet.attach))
    return {
        name: errors.get(name, HostError("the folder is still there")) for name in fleet.unclean
    }


def _empty_caches(cluster: Cluster) -> tuple[list[str], dict[str, SshmrError]]:
    """Returns the hosts whose caches are gone, as no job was using them, and the errors."""

    async def empty(node: Node) -> bool:
        await fleet.attach(node)
        await node.session.call(Request(cache.clear), timeout=0)
        return await node.session.call(Request(package_cache.clear), timeout=0)

    with open_job(cluster, Job()) as fleet:
        are_gone, errors = fleet.run(lambda: on_each(fleet.nodes.values(), empty))
    return [name for name, is_gone in are_gone.items() if is_gone], errors
