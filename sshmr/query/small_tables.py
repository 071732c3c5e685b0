"""Small tables are read while the job is planned, and sent to every host for its joins.

Their maps still run, and write nothing: they check the files and account for them in the receipt.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping, Sequence

from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.planning.splits import stage_input
from sshmr.job.plan import PlannedFile, Range
from sshmr.transport.link import LinkDown
from sshmr.transport.session import CallFailed
from sshmr.worker.runtime.calls import Request
from sshmr.worker.sql.model import Query, SqlStage, Statement
from sshmr.worker.sql.program import export_table

SMALL_BYTES = 16 << 20
SMALL_SHARE = 0.5  # of the largest table, for all the hosts' copies together
TINY_BYTES = 1 << 20  # whose copies cost nothing


def choose(weights: Mapping[str, int], hosts: int) -> list[str]:
    """The tables that are cheaper to copy to every host than the largest is to shuffle."""
    largest = max(weights, key=weights.__getitem__, default="")
    worth = max(TINY_BYTES, min(SMALL_BYTES, SMALL_SHARE * weights.get(largest, 0) / hosts))
    return [name for name, weight in weights.items() if name != largest and weight <= worth]


def query_to_export(query: Query, table: str) -> Query:
    """A query whose map writes the rows of one small table, as `query` imports them."""
    statement = Statement(
        steps=[],
        query=f"SELECT {query['broadcast'][table]['packing']} FROM {table}",
        scans={table: 1},
        shuffle=None,
        keys=[],
        columns=[],
        single=False,
    )
    stage = SqlStage(partitions=1, imports={}, statements=[statement], carried=[])
    return {**query, "broadcast": {}, "stages": [stage], "copy_options": "FORMAT parquet"}


async def read(
    fleet: Fleet,
    query: Query,
    table: str,
    files: Sequence[PlannedFile],
    maps: Sequence[Sequence[Range]],
    any_host: str,
) -> list[bytes] | None:
    """The table as Parquet files. None if that failed: its maps will say why, with retries."""

    async def export(ranges: Sequence[Range]) -> bytes | None:
        node = fleet.nodes[next(iter(files[ranges[0].file].hosts), any_host)]
        name = f"small-{os.urandom(6).hex()}"
        try:
            splits = await stage_input(fleet, node, name, files, ranges)
            request = Request(
                export_table, name, query_to_export(query, table), splits, SMALL_BYTES
            )
            return (await node.session.run(request, slot=True)).result
        except (CallFailed, LinkDown):
            return None

    pieces = await asyncio.gather(*map(export, maps))
    return None if None in pieces else list(filter(None, pieces))
