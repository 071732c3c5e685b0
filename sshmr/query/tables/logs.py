"""The tables of lines: plain, access logs, syslog, logfmt, and a pattern of the user's own."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from sshmr.errors import UsageError
from sshmr.query.binder import Binder, Column, Rejected
from sshmr.query.tables.base import InputTable, Parse, merged_profile
from sshmr.query.tables.typed import TextTable, unescaped
from sshmr.worker.sql.inference import new_profile
from sshmr.worker.sql.model import RAW
from sshmr.worker.sql.quoting import literal, name
from sshmr.worker.sql.records import column_names
from sshmr.worker.sql.sample import LOGFMT_LINE, LOGFMT_PAIR, LOGFMT_VALUE, Sample

_TIME = "TIMESTAMP WITH TIME ZONE"
_OTHER_FORMAT = "read another format with read_regex or read_lines"


def _groups(text: str, pattern: str, names: Sequence[str]) -> str:
    """A struct of texts, which are all empty if the pattern does not match."""
    return f"regexp_extract({text}, {literal(pattern)}, [{', '.join(map(literal, names))}])"


def _without_backslashes(text: str) -> str:
    return rf"""regexp_replace({text}, '\\(["\\])', '\1', 'g')"""


class LinesTable(InputTable):
    needs_sample = False

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        return [Column("line", "VARCHAR")]

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        parse.values["line"] = "line" if self.options.record_start is None else unescaped("line")


class AccessLogTable(InputTable):
    """A line of the usual shape is split at its spaces. Only the others need a pattern's groups."""

    needs_sample = False
    _STAMP = r"\d\d/[A-Z][a-z][a-z]/\d{4}:\d\d:\d\d:\d\d [-+]\d{4}"
    # Tests on the words cost a third of what a pattern does.
    _USUAL = """strlen(word[4]) = 21 AND starts_with(word[4], '[')
        AND strlen(word[5]) = 6 AND suffix(word[5], ']')
        AND (word[6] = '"GET' OR word[6] IN ('"POST', '"HEAD', '"PUT', '"DELETE', '"OPTIONS'))
        AND (word[8] = 'HTTP/1.1"' OR word[8] IN ('HTTP/2.0"', 'HTTP/1.0"', 'HTTP/3.0"'))
        AND strlen(word[9]) = 3 AND code >= 100
        AND (size >= 0 AND NOT contains(word[10], '.') OR word[10] = '-')
        AND NOT contains(word[7], '\\')"""
    _QUOTED = r"((?:\\.|.)*?)"
    # A user's name may have spaces, but a line with further fields in front must not pass.
    _ANY = (
        rf'^([^ ]+) ([^ ]+ [^ ]+|- [^- ].*?) \[({_STAMP})\] "{_QUOTED}" (\d{{3}}|-) '
        r"(\d{1,18}|-)( .*)?$"
    )
    _REQUEST = r"^([A-Z][-A-Z_]*) (.+?)(?: (HTTP/[^ ]+))?$"
    _CLOSED = r'(?:"(?: |$)|$)'  # a line that was cut short lacks its last quote
    _TAIL = rf'^(?: "{_QUOTED}{_CLOSED}(?:"{_QUOTED}{_CLOSED})?| )?(.*)$'

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        types = {"time": _TIME, "status": "INTEGER", "bytes": "BIGINT"}
        names = "client user time method url protocol status bytes referrer agent rest"
        return [Column(column, types.get(column, "VARCHAR")) for column in names.split()]

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        parse.skip_blank_lines()
        parse.add(word="string_split(line, ' ')")
        parse.add(code="TRY_CAST(word[9] AS INTEGER)", size="TRY_CAST(word[10] AS BIGINT)")
        parse.add(usual=f"CASE WHEN {' '.join(self._USUAL.split())} THEN true ELSE false END")
        fields = ("client", "who", "stamp", "request", "status", "bytes", "tail")
        any_line = _groups("line", self._ANY, fields)
        parse.add(g=f"CASE WHEN NOT usual THEN {any_line} END")
        parse.reject_line(
            "g.client = ''", "a line is not in the common or combined log format", _OTHER_FORMAT
        )
        request = _groups("g.request", self._REQUEST, ("method", "url", "protocol"))
        texts = {
            "client": ("word[1]", "g.client"),
            "user": ("word[3]", "g.who[strpos(g.who, ' ') + 1 :]"),
            "time": ("word[4] || ' ' || word[5]", "'[' || g.stamp || ']'"),
            "method": ("word[6][2:]", f"nullif({request}.method, '')"),
            "url": ("word[7]", f"nullif({_without_backslashes(f'{request}.url')}, '')"),
            "protocol": ("word[8][:8]", f"nullif({request}.protocol, '')"),
            "status": ("code", "TRY_CAST(g.status AS INTEGER)"),
            "bytes": ("size", "TRY_CAST(g.bytes AS BIGINT)"),
        }
        values = {c: f"CASE WHEN usual THEN {a} ELSE {b} END" for c, (a, b) in texts.items()}
        if not {"referrer", "agent", "rest"}.isdisjoint(used):
            values.update(self._tail(parse))
        parse.add(**{f"{column}_text": values[column] for column in used})
        for column in used:
            is_number = column in ("status", "bytes")
            parse.values[column] = f"{column}_text" if is_number else f"nullif({column}_text, '-')"
        if "time" in used:
            parse.add(instant="try_strptime(time_text, '[%d/%b/%Y:%H:%M:%S %z]')")
            parse.values["time"] = "instant"
            parse.reject_line("instant IS NULL", "a line's time does not exist", "repair the line")

    def _tail(self, parse: Parse) -> dict[str, str]:
        parse.add(quoted="string_split(line, '\"')")
        parse.add(
            simple="usual AND len(quoted) = 7 AND quoted[5] = ' ' AND quoted[7] = '' "
            "AND quoted[3] = concat(' ', word[9], ' ', word[10], ' ') "
            "AND NOT contains(line, '\\')"
        )
        tail = "CASE WHEN usual THEN array_to_string([''] || word[11:], ' ') ELSE g.tail END"
        groups = _groups(tail, self._TAIL, ("referrer", "agent", "rest"))
        parse.add(t=f"CASE WHEN NOT simple THEN {groups} END")
        either = "nullif(CASE WHEN simple THEN {} ELSE {} END, '')".format
        return {
            "referrer": either("quoted[4]", _without_backslashes("t.referrer")),
            "agent": either("quoted[6]", _without_backslashes("t.agent")),
            "rest": "nullif(t.rest, '')",
        }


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
        types = {"time": _TIME, "pid": "BIGINT"}
        names = ("time", "hostname", "program", "pid", "message")
        return [Column(column, types.get(column, "VARCHAR")) for column in names]

    def variables(self, used: Collection[str]) -> dict[str, str]:
        # A week's grace covers clocks that are wrong, and times of change that were rounded.
        return {"latest": "make_timestamp(modified) + INTERVAL 7 DAY"} if "time" in used else {}

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        parse.skip_blank_lines()
        parse.add(g=_groups("line", self._LINE, self._FIELDS))
        matches = f"regexp_matches(line, {literal(self._HEAD)})"
        parse.reject_line(f"NOT {matches}", "a line is not in a syslog's format", _OTHER_FORMAT)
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
        parse.add(
            instant=f"CASE WHEN g.zone <> '' THEN TRY_CAST({iso} || g.zone AS TIMESTAMPTZ) "
            f"ELSE timezone(getvariable('host_zone'), {local}) END"
        )
        parse.values["time"] = "instant"
        parse.reject_line("instant IS NULL", "a line's time does not exist", "repair the line")


class LogfmtTable(TextTable):
    kind = "logfmt"

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        fields = merged_profile(samples)["fields"]
        if isinstance(self.options.types, dict):  # which may name keys that the sample lacks
            known = {key.lower() for key in fields}
            fields.update({k: new_profile() for k in self.options.types if k.lower() not in known})
        self._keys = dict(zip(column_names(list(fields)), fields, strict=True))
        return self.typed_columns(
            binder, {column: fields[key] for column, key in self._keys.items()}
        )

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        parse.skip_blank_lines()
        parse.reject_line(
            f"NOT regexp_full_match(line, {literal(LOGFMT_LINE)})",
            "a line is not made of key=value pairs",
            _OTHER_FORMAT,
        )
        if not self.is_certain and len(used) == len(self._keys):
            pair = rf"(?:{'|'.join(map(_quoted, self._keys.values()))})(?:=(?:{LOGFMT_VALUE}))?"
            known = literal(rf"\s*{pair}(?:\s+{pair})*\s*")
            message = "a line has a key that the first lines lack"
            fix = "give the table sample_size = -1, which finds the keys of every line"
            parse.reject(f"NOT regexp_full_match(line, {known})", "line", message, fix, "")
        found = {}
        for index, column in enumerate(used):
            key = _quoted(self._keys[column])
            pattern = rf"^\s*(?:{LOGFMT_PAIR}\s+)*?({key}(?:=(?:{LOGFMT_VALUE}))?)(?:\s|$)"
            found[f"pair{index}"] = f"regexp_extract(line, {literal(pattern)}, 1)"
        parse.add(**found)
        self.convert(
            parse, {column: self._text(pair) for column, pair in zip(used, found, strict=True)}
        )

    @staticmethod
    def _text(pair: str) -> str:
        value = f"{pair}[strpos({pair}, '=') + 1 :]"
        inside = _without_backslashes(f"{value}[2:-2]")
        unquoted = f"coalesce(TRY({value} ->> '$'), {inside})"  # Go writes JSON's escapes
        return (
            f"nullif(CASE WHEN {pair} = '' THEN '' WHEN NOT contains({pair}, '=') THEN 'true' "
            f"WHEN starts_with({value}, '\"') THEN {unquoted} ELSE {value} END, '')"
        )


def _quoted(text: str) -> str:
    """As a pattern of RE2's, which takes a backslash only before punctuation."""
    return re.sub(r"[!-/:-@\[-^`{-~]", r"\\\g<0>", text)


class RegexTable(TextTable):
    kind = "regex"
    # Escapes and classes are passed over, since a bracket inside them opens no group.
    _TOKEN = re.compile(
        r"\\Q.*?(?:\\E|$)|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]|(\((?!\?))|(\(\?P?<(\w+)>)",
        re.DOTALL,
    )

    def set_pattern(self, binder: Binder, pattern: str) -> None:
        # DuckDB's RE2 knows only Python's way to name a group.
        pattern = self._TOKEN.sub(
            lambda token: f"(?P<{token[3]}>" if token[2] else token[0], pattern
        )
        try:
            binder.value(f"regexp_matches('', {literal(pattern)})")
        except Rejected as error:
            raise UsageError(f"the pattern of read_regex is wrong: {error.summary}") from None
        groups = [token[3] for token in self._TOKEN.finditer(pattern) if token[1] or token[2]]
        self._labels = [f"g{index}" for index in range(len(groups))]
        self._groups = {group: f"g{index}" for index, group in enumerate(groups) if group}
        if not self._groups or len({g.lower() for g in self._groups}) < len(
            list(filter(None, groups))
        ):
            raise UsageError(
                "the pattern of read_regex needs named groups, each with a name of its own",
                next=r"write each column as a group such as (?P<status>\d+)",
            )
        self._pattern = pattern
        self._record = "line" if self.options.record_start is None else unescaped("line")

    def cells_query(self) -> str:
        lists = (f"list(DISTINCT g.{g}) AS {name(column)}" for column, g in self._groups.items())
        groups = _groups(self._record, self._pattern, self._labels)
        return f"SELECT {', '.join(lists)} FROM (SELECT {groups} AS g FROM {RAW})"

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        fields = merged_profile(samples)["fields"]
        return self.typed_columns(binder, {g: fields.get(g) or new_profile() for g in self._groups})

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        parse.add(record=self._record)
        parse.add(matches=f"regexp_matches(record, {literal(self._pattern)})")
        parse.add(g=f"CASE WHEN matches THEN {_groups('record', self._pattern, self._labels)} END")
        parse.reject_line("NOT matches", "a line does not match the pattern", "change the pattern")
        self.convert(parse, {column: f"nullif(g.{self._groups[column]}, '')" for column in used})
