"""Times that a file gives without a zone are in the zone of the file's host.

A map defines a macro for its host's zone if its table's SQL calls that macro. For uploaded files,
the query's prelude has defined it already, as this machine's zone.
"""

from __future__ import annotations

from collections.abc import Iterable

from sshmr.query.tables.base import InputTable
from sshmr.worker.logs.zone import IN_HOST_ZONE, zone_macro


def in_host_zone(timestamp: str) -> str:
    """Returns the SQL of the TIMESTAMPTZ for a TIMESTAMP that was written on the file's host.

    It is for a table's `Parse`. The argument is computed several times, so it is best a column.
    """
    return f"{IN_HOST_ZONE}({timestamp})"


def zone_of_uploads(tables: Iterable[InputTable]) -> str:
    """Returns what the query's prelude needs, if any table has uploaded files."""
    return zone_macro() if any(table.sources.upload for table in tables) else ""
