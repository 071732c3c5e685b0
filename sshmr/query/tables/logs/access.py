"""`read_access_log`: a web server's log, in the common or combined format."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from sshmr.query.binder import Binder, Column
from sshmr.query.tables.base import InputTable, Parse
from sshmr.query.tables.logs.fields import OTHER_FORMAT, TIME, extract_groups, without_backslashes
from sshmr.worker.sql.sample import Sample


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
        types = {"time": TIME, "status": "INTEGER", "bytes": "BIGINT"}
        names = "client user time method url protocol status bytes referrer agent rest"
        return [Column(column, types.get(column, "VARCHAR")) for column in names.split()]

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        parse.skip_blank_lines()
        parse.add(word="string_split(line, ' ')")
        parse.add(code="TRY_CAST(word[9] AS INTEGER)", size="TRY_CAST(word[10] AS BIGINT)")
        parse.add(usual=f"CASE WHEN {' '.join(self._USUAL.split())} THEN true ELSE false END")
        fields = ("client", "who", "stamp", "request", "status", "bytes", "tail")
        any_line = extract_groups("line", self._ANY, fields)
        parse.add(g=f"CASE WHEN NOT usual THEN {any_line} END")
        parse.reject_line(
            "g.client = ''", "a line is not in the common or combined log format", OTHER_FORMAT
        )
        request = extract_groups("g.request", self._REQUEST, ("method", "url", "protocol"))
        texts = {
            "client": ("word[1]", "g.client"),
            "user": ("word[3]", "g.who[strpos(g.who, ' ') + 1 :]"),
            "time": ("word[4] || ' ' || word[5]", "'[' || g.stamp || ']'"),
            "method": ("word[6][2:]", f"nullif({request}.method, '')"),
            "url": ("word[7]", f"nullif({without_backslashes(f'{request}.url')}, '')"),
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
        groups = extract_groups(tail, self._TAIL, ("referrer", "agent", "rest"))
        parse.add(t=f"CASE WHEN NOT simple THEN {groups} END")
        either = "nullif(CASE WHEN simple THEN {} ELSE {} END, '')".format
        return {
            "referrer": either("quoted[4]", without_backslashes("t.referrer")),
            "agent": either("quoted[6]", without_backslashes("t.agent")),
            "rest": "nullif(t.rest, '')",
        }
