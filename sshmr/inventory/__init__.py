"""The hosts of a job: from an inventory file, from a list of names, or this machine alone."""

import os
import shlex
import sys
from dataclasses import replace

from sshmr.errors import UsageError
from sshmr.inventory.names import Inventory, Roster, fold_hosts, parse_hosts, split_address
from sshmr.inventory.records import LOCAL, Cluster, Host

__all__ = ["LOCAL", "Cluster", "Host", "fold_hosts", "split_address"]  # the names passed on


def load_inventory(path: str | os.PathLike[str], hosts: str | None = None) -> Cluster:
    """Returns all of its hosts, or those in a list such as `@db,web[01-03]`."""
    inventory = read_inventory(path)
    cluster = inventory.choose() if hosts is None else inventory.choose(hosts)
    options = ["-c", os.path.expanduser(path), *([] if hosts is None else ["-H", hosts])]
    return replace(cluster, named_by=shlex.join(options))


def read_inventory(path: str | os.PathLike[str]) -> Inventory:
    from sshmr.inventory import loader  # a local run should not pay for PyYAML

    return loader.read_inventory(os.path.expanduser(path))


def cluster_from_hosts(text: str) -> Cluster:
    """Reads a list such as `web[01-20],user@db:2222`."""
    roster = Roster()
    roster.add(*parse_hosts(text))
    return Cluster(tuple(roster.values()), named_by=shlex.join(["-H", text]))


def local_cluster() -> Cluster:
    work_dir = os.path.abspath(os.environ.get("TMPDIR") or "/var/tmp")
    return Cluster((Host(LOCAL, transport=LOCAL, python=sys.executable, work_dir=work_dir),))


def choose_cluster(
    inventory: str | os.PathLike[str] | None, hosts: str | None, spark: str | None = None
) -> Cluster:
    if spark is not None and (inventory is not None or hosts is not None):
        raise UsageError("--spark uses Spark's own machines", next="leave out -c and -H")
    if inventory is None and hosts is not None:
        inventory = os.environ.get("SSHMR_CLUSTER") or None
    if inventory is not None:
        return load_inventory(inventory, hosts)
    return local_cluster() if hosts is None else cluster_from_hosts(hosts)
