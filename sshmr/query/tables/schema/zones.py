"""Decides in which zone a query reads the times that have none.

A time without a zone is a TIMESTAMP, as in DuckDB, which takes it for this machine's wherever it
meets an instant such as now(). If its host is in another zone, one rule holds. A query may use the
time as written, as hour(ts) does, or as an instant, and then its maps convert the column. A query
that does both is refused, and so is one whose time is not a column that the maps could convert.
"""

import re
import time
from collections.abc import Collection, Mapping, Sequence
from enum import Flag, auto

from sshmr.errors import UsageError
from sshmr.query import syntax
from sshmr.query.binder import Binder
from sshmr.query.syntax import Tree
from sshmr.query.tables.base import InputTable
from sshmr.query.tables.schema.times import INSTANTS
from sshmr.worker.logs import stamps
from sshmr.worker.logs.zone import local_periods, local_zone
from sshmr.worker.sql.quoting import literal
from sshmr.worker.sql.sample import Sample

ZONELESS = re.compile(r"\bTIMESTAMP(_N?M?S|_SEC)?\b(?! WITH)")
_SAME_IN_ANY_ZONE = re.compile(r"epoch|date_?(diff|sub)")  # a function, or its first argument
_PASS_TIMES_ON = ("BOUND_AGGREGATE", "BOUND_WINDOW")
_KEEP_TIMES = ("TIMESTAMP", "BOOLEAN", "INTERVAL", "LIST", "STRUCT")
_BARE_TIME = r'[\s"]*\d+[-/]\d+[-/]\d+[ T]+\d+:[\d:.]*[\s"]*'
_YEAR = 365 * 24 * 3600

Samples = Mapping[str, Sequence[Sample]]  # by table


def set_own_zone(binder: Binder) -> str:
    """Puts the binder in this machine's zone, and returns DuckDB's name for that.

    DuckDB takes a zone that has no name, such as TZ=JST-9 or a copied /etc/localtime, for UTC.
    Then the name is that of the zone which has had the same offsets for the longest time.
    """
    time.tzset()
    now, name = int(time.time()), str(binder.value("current_setting('TimeZone')"))
    if not name.endswith("UTC") or not (time.timezone or time.altzone):
        return name
    changes = [start - offset - second for start, offset in local_periods() for second in (0, 1)]
    instants = [t for t in (*range(0, now + _YEAR, _YEAR // 4), *changes) if 0 <= t < now + _YEAR]
    offsets = [time.localtime(instant).tm_gmtoff for instant in instants]
    for row in binder.rows(
        f"""SELECT name, max(if(epoch(timezone(name, to_timestamp(t))) - t = here, 0, t)) AS since
        FROM pg_timezone_names(), (SELECT unnest({instants}) AS t, unnest({offsets}) AS here)
        WHERE epoch(utc_offset) = {time.localtime(now).tm_gmtoff} AND name LIKE '%/%'
        GROUP BY name HAVING since < {now - _YEAR} ORDER BY since, name"""
    ):
        binder.rows(f"SET TimeZone = {literal(row['name'])}")
        return str(row["name"])
    message = "DuckDB knows no time zone with this machine's offsets from UTC"
    raise UsageError(message, next="set TZ to a zone's name, as in TZ=Asia/Tokyo")


class _Origin(Flag):
    """What an expression is computed from."""

    NONE = 0
    DATA = auto()  # a column, unless it is a date, which has no zone
    WRITTEN = auto()  # a time without a zone from the data
    INSTANT = auto()  # a time with a zone, or the clock
    WALL = auto()  # a date or a constant without a zone, which a cast puts in this machine's


class TimeUses:
    """What a query does with times that have no zone."""

    def __init__(self, binder: Binder, query: Tree, clock: str) -> None:
        """`clock` has macros that keep the binder from folding now() into a constant."""
        binder.rows(f"BEGIN; {clock} SELECT 1")
        plan = binder.plan(query, {})
        binder.rows("ROLLBACK")
        self.meets_instant: bool = plan["error"]
        self.is_read_as_written = False
        self.is_computed = False  # by the query, as from text
        self.casts_text = False  # to an instant, whether or not it has a zone
        self.names: set[str] = set()  # of the columns that meet an instant
        self._trace(plan)

    def _trace(self, node: Tree) -> _Origin:
        function, kind = syntax.bound_call(node)
        parts = [(child, self._trace(child)) for child in syntax.children(node)]
        text = syntax.constant_text(node["children"][0]) if function and node["children"] else ""
        is_zoneless, has_zone = ZONELESS.match(kind), re.search(stamps.ZONED, text)
        origin = _Origin.NONE
        for _, its_origin in parts if function != "timezone" else ():
            origin |= its_origin
        if (expression := node.get("expression_class")) in ("BOUND_REF", "BOUND_COLUMN_REF"):
            origin = _Origin.WRITTEN if is_zoneless else _Origin.DATA
        elif is_zoneless and origin == _Origin.DATA:
            self.is_computed, origin = True, _Origin.WRITTEN
        if kind == "DATE":
            origin &= ~_Origin.DATA
        if kind.startswith("TIMESTAMP") and not is_zoneless:
            if origin == _Origin.DATA and function == "__cast":
                (cast,) = node["children"]
                is_guarded = _BARE_TIME in map(syntax.constant_text, syntax.walk(cast))
                self.casts_text |= syntax.bound_call(cast)[1] == "VARCHAR" and not is_guarded
            is_wall = function == "__cast" and not origin and re.match(r"\d|$", text)
            origin |= _Origin.INSTANT | (_Origin.WALL if is_wall and not has_zone else origin)
        origins = {its for child, its in parts if ZONELESS.match(syntax.bound_call(child)[1])}
        if str(node.get("type")).startswith("LOGICAL"):
            # A subquery of constants may pass on this machine's wall clock.
            is_constant = any(child.get("type") == "LOGICAL_DUMMY_SCAN" for child, _ in parts)
            self.meets_instant |= is_constant and _Origin.INSTANT in origins
            return _Origin.NONE
        if function == "__cast" and is_zoneless and has_zone:  # it loses its zone
            self.meets_instant, origin = True, _Origin.INSTANT
        if any(_Origin.WRITTEN in its for its in origins) and expression not in _PASS_TIMES_ON:
            keeps_time = kind.startswith(_KEEP_TIMES) or _SAME_IN_ANY_ZONE.search(function + text)
            # A time from neither is a constant, such as '2026-07-01 12:00'.
            if function == "timezone" or (kind and not keeps_time) or _Origin.NONE in origins:
                self.is_read_as_written = True
        if _Origin.WRITTEN | _Origin.INSTANT in origin:
            self.meets_instant = True
            self.is_read_as_written |= _Origin.WALL in origin  # as in BETWEEN '12:00' AND now()
            self.names.update(n["alias"] for n in syntax.walk(node) if n.get("type") == "BOUND_REF")
        return _Origin.NONE if kind in ("BOOLEAN", "INTERVAL") else origin

    def host_zones(self, tables: Sequence[InputTable], samples: Samples) -> set[str]:
        """Returns the zones of the tables whose times may meet an instant, once they are known."""
        names: set[str] = set()
        for table in tables if self.meets_instant or self.casts_text else ():
            has_times = any(ZONELESS.search(type_) for _, type_ in table.columns)
            if self.is_computed or self.casts_text or has_times:
                table.is_undecided |= not table.needs_sample
                table.needs_sample = True  # if only for its hosts' zones
                names.update(sample["zone"]["name"] for sample in samples[table.name])
                is_utc = stamps.IN_UTC.search(table.options.timestampformat or "")
                names.update(["UTC"] if is_utc else [])
        return names

    def guarded(self, binder: Binder, query: Tree, hosts: Collection[str]) -> Tree:
        """Has each cast to TIMESTAMPTZ fail at a text without a zone. Only its value can tell."""
        if not self.casts_text or any(n.get("type") == "OPERATOR_TRY" for n in syntax.walk(query)):
            return query
        is_bare = f"typeof(x) ~ '^(VARCHAR|JSON)' AND regexp_full_match(x::VARCHAR, '{_BARE_TIME}')"
        why = literal(f" is a time without a zone, from {' or '.join(sorted(hosts))}")
        fails = f"if({is_bare}, (x::VARCHAR || {why})::BOOLEAN, false)"  # error() is volatile
        (guard,) = binder.parse(f"SELECT if({fails}, NULL, x)")[0]["select_list"]

        def replace(node: Tree) -> Tree | None:
            target = node.get("type_expr", {}).get("type_name", "").upper()
            if target not in INSTANTS or not syntax.mentioned_names(node):
                return None
            text = syntax.rewrite(node["child"], replace)
            checked = syntax.rewrite(guard, lambda x: text if syntax.bare_column(x) else None)
            return {**node, "child": checked}

        named = syntax.with_aliases(query, binder.render_expression, lambda n: bool(replace(n)))
        return dict(syntax.rewrite(named, replace))

    def refusal(self, hosts: Collection[str], own: str) -> UsageError:
        zone = min(hosts) if len(hosts) == 1 and re.search("/|^UTC$", min(hosts)) else "Area/City"
        return UsageError(
            f"a time without a zone, from {', '.join(sorted(self.names - {''})) or 'a table'}, "
            f"meets an instant; it was written in {' and '.join(sorted(hosts))}, not in {own}",
            next=f"where they meet, put AT TIME ZONE {literal(zone)} after it; or give its column "
            "the type TIMESTAMPTZ, which makes it an instant throughout, by each host's own zone",
        )


def may_be_abroad(table: InputTable, samples: Samples) -> bool:
    """Whether its times may be of another zone than this machine's. Those in Parquet have none."""
    checksums = {sample["zone"]["checksum"] for sample in samples[table.name]}
    checksums.update([0] if stamps.IN_UTC.search(table.options.timestampformat or "") else [])
    return table.kind != "parquet" and checksums != {local_zone()["checksum"]}
