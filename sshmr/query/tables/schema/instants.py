"""Decides whether times without a zone must be put in their hosts' zones.

They are TIMESTAMPs, as in DuckDB, which takes them for times of this machine wherever they meet an
instant such as now(). That is right unless a host is in another zone.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from sshmr.errors import UsageError
from sshmr.query import syntax
from sshmr.query.binder import Binder
from sshmr.query.syntax import Tree
from sshmr.query.tables.base import InputTable
from sshmr.worker.sql.quoting import literal
from sshmr.worker.sql.sample import ZONE_PROBES, Sample


def needs_host_zones(
    binder: Binder,
    query: Tree,
    tables: Sequence[InputTable],
    samples: Mapping[str, Sequence[Sample]],
    reads_clock: bool,
) -> bool:
    zones = {
        sample["zone"]
        for table in tables
        if any(re.search(r"\bTIMESTAMP(_NS)?\b(?! WITH)", type_) for _, type_ in table.columns)
        for sample in samples.get(table.name, ())
        if sample["profile"]["fields"]
    }
    if not zones:
        return False
    plan = binder.value(f"json_serialize_plan({literal(binder.render(query))}, optimize := false)")
    is_mixed = any(map(_makes_instant, syntax.walk(plan)))
    names_zone = any(syntax.function_name(node) == "timezone" for node in syntax.walk(query))
    if not (is_mixed or (reads_clock and not names_zone)) or zones == {_own_zone(binder)}:
        return False
    if names_zone:
        raise UsageError(
            "a time without a zone meets an instant, and its host is not in this machine's zone",
            next="the query has AT TIME ZONE, so write that wherever it uses such a time",
        )
    return True


def _makes_instant(node: Tree) -> bool:
    """Whether this node of a bound plan casts a column's TIMESTAMP to a TIMESTAMPTZ."""
    if node.get("type") != "OPERATOR_CAST":
        return False
    types = (node["arguments"][0]["id"], node["return_type"]["id"])
    has_zone = [bool(re.search("TZ|ZONE", name)) for name in types if name.startswith("TIMESTAMP")]
    is_read = any(
        part.get("type") in ("BOUND_REF", "BOUND_COLUMN_REF") for part in syntax.walk(node)
    )
    return has_zone == [False, True] and is_read


def _own_zone(binder: Binder) -> int:
    """Returns the checksum that a sample has, for the zone in which DuckDB runs the query."""
    probes = f"range({ZONE_PROBES.start}, {ZONE_PROBES.stop}, {ZONE_PROBES.step})"
    total = f"(SELECT sum(timezone(to_timestamp(range)) * range) FROM {probes})"
    return int(binder.value(f"{total}::VARCHAR"))
