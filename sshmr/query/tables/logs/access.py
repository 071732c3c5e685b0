"""`read_access_log`: a web server's log, in the common or combined format.

A line of the usual shape is split at its spaces. Only the others need a pattern's groups.
A client chooses the user, the request and the headers, but the server escapes each quote in them.
"""

from collections.abc import Collection

from sshmr.query.tables.base import Parse
from sshmr.query.tables.logs.lines import FieldsTable, decode_escapes, extract_groups
from sshmr.worker.logs.access_layout import TAIL_COLUMNS

# Tests on the words cost a third of what a pattern does.
_USUAL = """strlen(word[4]) = 21 AND starts_with(word[4], '[')
    AND strlen(word[5]) = 6 AND suffix(word[5], ']')
    AND (word[6] = '"GET' OR word[6] IN ('"POST', '"HEAD', '"PUT', '"DELETE', '"OPTIONS'))
    AND (word[8] = 'HTTP/1.1"' OR word[8] IN ('HTTP/2.0"', 'HTTP/1.0"', 'HTTP/3.0"'))
    AND strlen(word[9]) = 3 AND code >= 100
    AND (size >= 0 AND NOT contains(word[10], '.') OR word[10] = '-')"""
_STAMP = r"\d\d/[A-Z][a-z][a-z]/\d{4}:\d\d:\d\d:\d\d [-+]\d{4}"
_QUOTED = r"((?:\\.|.)*?)"
_CLIENT = r"((?:[^ ]*, +)*[^ ]+)"  # or the list of X-Forwarded-For
# After the usual dash a user's name may be anything. A line with more fields in front has none.
_WHO = r"([^ ]+ [^ ]+|- .*?)"
_VHOST = r"(?:[\w.-]+:\d+ )?"  # in front, in Apache's vhost_combined
_ANY = rf'^{_VHOST}{_CLIENT} {_WHO} \[({_STAMP})\] "{_QUOTED}" (\d{{3}}|-) (\d{{1,18}}|-)( .*)?$'
_IS_REQUEST = r"^[A-Z][-A-Z_]* |^[-\w]+ .* HTTP/"
_REQUEST = r"^([^ ]+) +(.*?) *(?: (HTTP/[^ ]+) *)?$"
_OTHERS = r'((?: (?:(?:\\.|[^ "\\])+(?:"(?:\\.|[^"\\])*")?)?)*?)'  # as 0.3 or rt="0.3"
_FIELD = rf'{_OTHERS}\s"{_QUOTED}(?:"|$)'  # a line that was cut short lacks its last quote
_TAIL = rf'^(?:{_FIELD}(?:{_FIELD})?)?(\s.*|[^"]*)$'
ACCESS_TYPES = {"time": "TIMESTAMPTZ", "status": "INTEGER", "bytes": "BIGINT"}
_OTHER_LAYOUT = "give the server's own format, as in read_access_log(…, log_format := '…')"
_NAMES = "client user time method url protocol status bytes referrer agent rest"


class AccessLogTable(FieldsTable):
    kind = "access"
    names, types = _NAMES.split(), ACCESS_TYPES

    def fields(self, parse: Parse, used: Collection[str]) -> dict[str, str]:
        parse.skip_blank_lines()
        parse.add(word="string_split(line, ' ')")
        parse.add(code="TRY_CAST(word[9] AS INTEGER)", size="TRY_CAST(word[10] AS BIGINT)")
        parse.add(usual=f"CASE WHEN {' '.join(_USUAL.split())} THEN true ELSE false END")
        fields = ("client", "who", "stamp", "request", "status", "bytes", "tail")
        parse.add(g=f"CASE WHEN NOT usual THEN {extract_groups('line', _ANY, fields)} END")
        fault = "a line is not in the common or combined log format"
        parse.reject_line("g.client = ''", fault, _OTHER_LAYOUT)
        parse.add(r=request_parts("g.request"))
        texts = {
            "client": ("word[1]", "g.client"),
            "user": ("word[3]", "g.who[strpos(g.who, ' ') + 1 :]"),
            "time": ("word[4] || ' ' || word[5]", "'[' || g.stamp || ']'"),
            "method": ("word[6][2:]", "r.method"),
            "url": ("word[7]", "r.url"),
            "protocol": ("word[8][:8]", "r.protocol"),
            "status": ("code", "TRY_CAST(g.status AS INTEGER)"),
            "bytes": ("size", "TRY_CAST(g.bytes AS BIGINT)"),
        }
        values = {c: f"CASE WHEN usual THEN {a} ELSE {b} END" for c, (a, b) in texts.items()}
        if not set(used).isdisjoint(TAIL_COLUMNS):
            values.update(_tail(parse))
        parse.add(**{f"{column}_text": values[column] for column in used})
        if "time" in used:
            parse.add(instant="try_strptime(time_text, '[%d/%b/%Y:%H:%M:%S %z]')")
            parse.reject_line("instant IS NULL", "a line's time does not exist", "repair the line")
        return {c: "instant" if c == "time" else access_value(c, f"{c}_text") for c in used}


def request_parts(text: str) -> str:
    """Returns a struct of the method, URL and protocol, or NULL for junk."""
    parts = extract_groups(text, _REQUEST, ("method", "url", "protocol"))
    return f"CASE WHEN regexp_matches({text}, '{_IS_REQUEST}') THEN {parts} END"


def access_value(column: str, text: str) -> str:
    if column in ACCESS_TYPES:
        return text
    # The fields in `rest` keep their quotes, so they keep their escapes too.
    value = text if column in ("method", "rest") else decode_escapes(text)
    blanks = ("-", "", '""') if column == "user" else ("-", "")  # "" is Apache's empty name
    is_empty = " OR ".join(f"{text} = '{blank}'" for blank in blanks)
    return f"CASE WHEN {is_empty} THEN NULL ELSE {value} END"


def _tail(parse: Parse) -> dict[str, str]:
    """Returns the first two quoted fields as the referrer and agent, and the others as `rest`."""
    parse.add(quoted="string_split(line, '\"')")
    is_combined = "len(quoted) = 7 AND quoted[5] = ' ' AND quoted[7] = ''"
    follows_size = "quoted[3] = concat(' ', word[9], ' ', word[10], ' ')"
    parse.add(simple=f"usual AND {is_combined} AND {follows_size} AND NOT contains(line, '\\')")
    tail = "CASE WHEN usual THEN array_to_string([''] || word[11:], ' ') ELSE g.tail END"
    groups = extract_groups(tail, _TAIL, ("before", "referrer", "inside", "agent", "after"))
    parse.add(t=f"CASE WHEN NOT simple THEN {groups} END")
    return {
        "referrer": "CASE WHEN simple THEN quoted[4] ELSE t.referrer END",
        "agent": "CASE WHEN simple THEN quoted[6] ELSE t.agent END",
        "rest": "trim(t.before || t.inside || t.after, ' ' || chr(9))",
    }
