"""The hosts of a job: from an inventory file, from a list of names, or this machine alone."""

from __future__ import annotations

import os
import shlex
import sys
from dataclasses import replace

from sshmr.errors import UsageError
from sshmr.inventory.names import Roster, fold_hosts, parse_hosts, split_address
from sshmr.inventory.records import LOCAL, Cluster, Host

__all__ = [
    "LOCAL",
    "Cluster",
    "Host",
    "choose_cluster",
    "cluster_from_hosts",
    "fold_hosts",
    "load_inventory",
    "local_cluster",
    "split_address",
]


def load_inventory(path: str | os.PathLike[str]) -> Cluster:
    from sshmr.inventory.loader import read_cluster  # a local run should not pay for PyYAML

    path = os.path.expanduser(path)
    return replace(read_cluster(path), named_by=shlex.join(["-c", path]))


def cluster_from_hosts(text: str) -> Cluster:
    """Reads a list such as `web[01-20],user@db:2222`."""
    roster = Roster()
    for host in parse_hosts(text):
        roster.add(host)
    return Cluster(roster.hosts(), named_by=shlex.join(["-H", text]))


def local_cluster() -> Cluster:
    work_dir = os.path.abspath(os.environ.get("TMPDIR") or "/var/tmp")
    return Cluster((Host(LOCAL, transport=LOCAL, python=sys.executable, work_dir=work_dir),))


def choose_cluster(
    inventory: str | os.PathLike[str] | None, hosts: str | None, spark: str | None = None
) -> Cluster:
    if spark is not None and (inventory is not None or hosts is not None):
        raise UsageError("--spark uses Spark's own machines", next="leave out -c and -H")
    if inventory is not None and hosts is not None:
        raise UsageError("-c and -H both name the hosts", next="keep one of them")
    if inventory is not None:
        return load_inventory(inventory)
    return local_cluster() if hosts is None else cluster_from_hosts(hosts)
