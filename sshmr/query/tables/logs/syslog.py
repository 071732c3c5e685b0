"""`read_syslog`: the files that rsyslog, syslog-ng and BusyBox write, and journalctl's text."""

from collections.abc import Collection

from sshmr.query.tables.base import Parse
from sshmr.query.tables.logs.lines import OTHER_FORMAT, FieldsTable, extract_groups
from sshmr.worker.inputs import InputFile
from sshmr.worker.logs.zone import in_host_zone
from sshmr.worker.sql.quoting import literal

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
# The map puts the year before a traditional stamp.
_STAMP = (
    rf"^(?:(\d{{4}}) )?(?:<\d+>)?(?:(\d{{4}}-\d\d-\d\d[T ]{_CLOCK})(Z|[-+]\d\d:?\d\d)?"
    rf"|([A-Z][a-z][a-z] +\d\d? {_CLOCK}))"
)
_HOSTNAME = r"(?: +([^ \[]*[^ \[:]))?"  # BusyBox's syslogd -S writes none
_FACILITY = "auth|authpriv|cron|daemon|ftp|kern|lpr|mail|mark|news|syslog|user|uucp|local[0-7]"
_LEVEL = "emerg|alert|crit|err|warn|notice|info|debug"
_PRIORITY = rf"(?: (?:(?:{_FACILITY})\.(?:{_LEVEL})|<\d+>))?"  # BusyBox's
_TAG = r"(?:([^ \[]+?)(?:\[(\d{1,18})\](?:: ?| |$)|(?:\[[^ \]]*\])?:(?: |$)))?"
_LINE = rf"{_STAMP}{_HOSTNAME}{_PRIORITY}(?: +{_TAG}(.*))?$"
_ELEMENTS = r'(?:\[(?:[^\]"]|"(?:\\.|[^"\\])*")*\])+'  # RFC 5424's structured data
_RFC_5424 = rf"^<\d+>1 (\S+) (\S+) (\S+) (\S+) \S+ (?:-|{_ELEMENTS})(?: \x{{FEFF}}? ?(.*))?$"
_JOURNAL_NOTE = r"^-- (?:Boot|Reboot|Logs begin|Journal begins|No entries|Suppressed)\b"
_TYPES = {"time": "TIMESTAMPTZ", "pid": "BIGINT"}
_FIELDS = ("year", "iso", "zone", "day", "hostname", "program", "pid", "message")
_FROM_RFC_5424 = r"""{year: '', iso: regexp_extract(n.time, '^.{19}[.\d]*'),
    zone: regexp_extract(n.time, '(?:Z|[-+]\d\d:\d\d)$'), day: '',
    hostname: nullif(n.hostname, '-'), program: nullif(n.program, '-'),
    pid: regexp_extract(n.pid, '^\d{1,18}$'), message: n.message}"""


class SyslogTable(FieldsTable):
    kind = "syslog"
    names, types = ("time", "hostname", "program", "pid", "message"), _TYPES

    def can_cut(self, file: InputFile) -> bool:
        """Whether a range can see the rest of its file, on which a line's year depends."""
        return file["splittable"] and not self.sources.upload

    def fields(self, parse: Parse, used: Collection[str]) -> dict[str, str]:
        parse.skip_blank_lines()
        parse.sql = f"FROM ({parse.sql} WHERE NOT regexp_matches(line, '{_JOURNAL_NOTE}'))"
        new = extract_groups("line", _RFC_5424, ("time", "hostname", "program", "pid", "message"))
        parse.add(n=f"CASE WHEN regexp_matches(line, {literal(_RFC_5424)}) THEN {new} END")
        old = extract_groups("line", _LINE, _FIELDS)
        parse.add(g=f"CASE WHEN n IS NULL THEN {old} ELSE {_FROM_RFC_5424} END")
        matches = f"(n IS NOT NULL OR regexp_matches(line, {literal(f'{_STAMP} +[^ ]')}))"
        parse.reject_line(f"NOT {matches}", "a line is not in a syslog's format", OTHER_FORMAT)
        fields = {column: f"nullif(g.{column}, '')" for column in ("hostname", "program", "pid")}
        fields.update(message="g.message", time="instant")
        if "time" not in used:
            return fields
        formats = "['%Y %b %d %H:%M:%S', '%Y %b %d %H:%M:%S.%f']"
        traditional = f"try_strptime(g.year || ' ' || replace(g.day, ',', '.'), {formats})"
        iso = "replace(g.iso, ',', '.')"
        zoneless = f"CASE WHEN g.zone = '' THEN TRY_CAST({iso} AS TIMESTAMP) END"
        zoned = f"TRY_CAST({iso} || g.zone AS TIMESTAMPTZ)"
        parse.add(local=f"CASE WHEN g.day <> '' THEN {traditional} ELSE {zoneless} END")
        parse.add(instant=f"CASE WHEN g.zone <> '' THEN {zoned} ELSE {in_host_zone('local')} END")
        parse.reject_line("instant IS NULL", "a line's time does not exist", "repair the line")
        return fields
