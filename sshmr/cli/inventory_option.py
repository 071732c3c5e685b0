"""`-c` for the commands that return to a past job's hosts, which it keeps a copy of."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from sshmr.cli.conventions import paths
from sshmr.errors import SshmrError, UsageError

if TYPE_CHECKING:
    from sshmr.store.record import JobRecord

inventory_option = click.option(
    "-c", "--cluster", metavar="FILE", shell_complete=paths, help="New ways to reach its hosts."
)


def update_hosts(record: JobRecord, inventory: str | None, must_match: bool = True) -> None:
    from sshmr.inventory import fold_hosts, load_inventory

    if inventory is None:
        return
    if cluster := record.request.cluster.reached_as_in(load_inventory(inventory)):
        with record.locked():
            record.change_cluster(cluster)
    elif must_match:
        names = fold_hosts([host.name for host in record.request.cluster.hosts])
        raise UsageError(f"{inventory} names none of the job's hosts", hosts=names)


@contextmanager
def advising_on_inventory() -> Iterator[None]:
    """Advice to edit the inventory would otherwise lead nowhere."""
    try:
        yield
    except SshmrError as error:
        if "in the inventory" in str(error):
            hint = (
                "a job keeps a copy of its inventory: give the corrected one with -c "
                "(folders cannot change)"
            )
            error.details["next"] = f"{error.details.pop('next', '')}\n{hint}".strip()
        raise
