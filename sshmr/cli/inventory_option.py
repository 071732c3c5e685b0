"""`-c` for the commands that return to a past job's hosts, which it keeps a copy of."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from sshmr.cli.conventions import paths
from sshmr.errors import HostError, UsageError

if TYPE_CHECKING:
    from sshmr.inventory import Cluster
    from sshmr.store.record import JobRecord

inventory_option = click.option(
    "-c", "--cluster", metavar="FILE", shell_complete=paths, help="New ways to reach its hosts."
)


def update_hosts(
    records: list[JobRecord], inventory: str | None, must_match: bool = True
) -> Callable[[Cluster], Cluster | None]:
    """Gives the records the inventory's ways to reach their hosts, and returns how for others."""
    from sshmr.inventory import fold_hosts, read_inventory

    if inventory is None:
        return lambda cluster: None
    listed = read_inventory(inventory)

    def reach(cluster: Cluster) -> Cluster | None:
        newer = listed.only({host.name for host in cluster.hosts})
        return cluster.reached_as_in(replace(newer, named_by=shlex.join(["-c", inventory])))

    for record in records:
        if cluster := reach(record.request.cluster):
            with record.locked():
                record.change_cluster(cluster)
        elif must_match:
            names = fold_hosts([host.name for host in record.request.cluster.hosts])
            raise UsageError(f"{inventory} names none of the job's hosts", hosts=names)
    return reach


@contextmanager
def advising_on_inventory() -> Iterator[None]:
    """Mending a host often means editing the inventory, which alone would change nothing."""
    try:
        yield
    except HostError as error:
        error.advise(
            "a job keeps a copy of its inventory: give the corrected one with -c "
            "(folders cannot change)"
        )
        raise
