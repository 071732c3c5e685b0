"""`read_syslog`: the files that rsyslog, syslog-ng and BusyBox write."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from sshmr.query.binder import Binder, Column
from sshmr.query.tables.base import InputTable, Parse
from sshmr.query.tables.logs.fields import OTHER_FORMAT, TIME, extract_groups
from sshmr.query.tables.zones import in_host_zone
from sshmr.worker.sql.quoting import literal
from sshmr.worker.sql.sample import Sample


class SyslogTable(InputTable):
    needs_sample = False
    _CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
    _HEAD = (
        rf"^(?:<\d+>)?(?:(\d{{4}}-\d\d-\d\d[T ]{_CLOCK})(Z|[-+]\d\d:?\d\d)?"
        rf"|([A-Z][a-z][a-z] +\d\d? {_CLOCK})) +([^ ]+)"
    )
    _LINE = _HEAD + r"(?: +(?:([^ \[]+?)(?:\[(\d{1,18})\])?:(?: |$))?(.*))?$"
    _FIELDS = ("iso", "zone", "day", "hostname", "program", "pid", "message")

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        types = {"time": TIME, "pid": "BIGINT"}
        names = ("time", "hostname", "program", "pid", "message")
        return [Column(column, types.get(column, "VARCHAR")) for column in names]

    def variables(self, used: Collection[str]) -> dict[str, str]:
        # A week's grace covers clocks that are wrong, and times of change that were rounded.
        return {"latest": "make_timestamp(modified) + INTERVAL 7 DAY"} if "time" in used else {}

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        parse.skip_blank_lines()
        parse.add(g=extract_groups("line", self._LINE, self._FIELDS))
        matches = f"regexp_matches(line, {literal(self._HEAD)})"
        parse.reject_line(f"NOT {matches}", "a line is not in a syslog's format", OTHER_FORMAT)
        parse.values.update(
            hostname="g.hostname",
            program="nullif(g.program, '')",
            pid="nullif(g.pid, '')",
            message="g.message",
        )
        if "time" not in used:
            return
        # A traditional stamp has no year: it is the last such time before the file's last change.
        formats = "['%Y %b %d %H:%M:%S', '%Y %b %d %H:%M:%S.%f']"
        in_year = (
            f"try_strptime((year(latest) - {{}}) || ' ' || replace(g.day, ',', '.'), {formats})"
        )
        parse.add(latest="getvariable('latest')[file]")
        parse.add(this_year=f"CASE WHEN g.day <> '' THEN {in_year.format(0)} END")
        earlier = ", ".join(map(in_year.format, range(1, 5)))  # 29 February may be four years back
        iso = "replace(g.iso, ',', '.')"
        local = (
            f"CASE WHEN g.day = '' THEN TRY_CAST({iso} AS TIMESTAMP) "
            f"WHEN this_year <= latest THEN this_year ELSE coalesce({earlier}) END"
        )
        parse.add(local=local)
        parse.add(
            instant=f"CASE WHEN g.zone <> '' THEN TRY_CAST({iso} || g.zone AS TIMESTAMPTZ) "
            f"ELSE {in_host_zone('local')} END"
        )
        parse.values["time"] = "instant"
        parse.reject_line("instant IS NULL", "a line's time does not exist", "repair the line")
