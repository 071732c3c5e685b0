"""`read_access_log` with `log_format`: the server's own format string becomes a pattern."""

import re
from collections.abc import Collection, Iterator
from itertools import pairwise, zip_longest

from sshmr.errors import UsageError
from sshmr.query.tables.base import Parse
from sshmr.query.tables.logs.access import ACCESS_TYPES, access_value, request_parts
from sshmr.query.tables.logs.lines import FieldsTable, extract_groups
from sshmr.worker.inputs import InputFormat
from sshmr.worker.sql.quoting import literal

_VARIABLE = {
    "nginx": re.compile(r"\$\{(\w+)\}|\$(\w+)"),
    "apache": re.compile(r"%[<>]?!?[\d,]*(?:\{([^}]*)\})?[<>]?([A-Za-z%])"),
}
_USUAL = """remote_addr=client remote_user=user time_local=time time_iso8601=time msec=time
    request_method=method request_uri=url server_protocol=protocol body_bytes_sent=bytes
    bytes_sent=bytes http_referer=referrer http_user_agent=agent"""
_DIRECTIVES = """h=remote_addr a=remote_addr l=ident u=remote_user t=time_local r=request s=status
    b=body_bytes_sent B=body_bytes_sent O=bytes_sent I=request_length S=bytes_transferred
    D=request_time T=request_time v=server_name V=host p=server_port P=pid m=request_method U=uri
    q=query_string H=server_protocol A=server_addr f=request_filename k=keepalive_requests
    L=log_id R=handler X=connection_status {uri}U=request_uri {remote}p=remote_port
    {sec}t=msec {msec}t=msec {usec}t=msec"""
_COLUMNS, _APACHE = (dict(pair.split("=") for pair in s.split()) for s in (_USUAL, _DIRECTIVES))
_PREFIXES = {"i": "http_", "o": "sent_http_", "C": "cookie_", "e": "", "n": "", "x": ""}
_PER_SECOND = {"D": 10**6, "us": 10**6, "ms": 1000, "usec": 10**6, "msec": 1000}
_STAMPS = {
    "time_local": (
        r"\d\d/\w{3}/\d{4}:\d\d:\d\d:\d\d [-+]\d{4}",
        "try_strptime({}, '%d/%b/%Y:%H:%M:%S %z')",
    ),
    "time_iso8601": (r"[-\dT:]{19}(?:Z|[-+]\d\d:\d\d)", "TRY_CAST({} AS TIMESTAMPTZ)"),
    "msec": (r"\d+(?:\.\d+)?", "make_timestamptz(({}::DECIMAL(25,6) * 1000000 / {unit})::BIGINT)"),
}
_WHOLE = r"(?:body_)?bytes_\w+|request_length|connection(?:_requests)?|pid|\w+_port|keepalive_\w+"
_UPSTREAM_SUM = r"upstream_(?:\w+_time|response_length|bytes_\w+)"
_WORDS = r"\w+_addr|host|server_name|ident|scheme|args|query_string|request_method|ssl_\w+"
_FIRST_CHARACTERS = {"request_uri": "/", "uri": "/", "is_args": "?", "query_string": "?"}
_NEXT_UPSTREAM = "(?:, | : )"
_NUMBER = r"(?:-|\d+(?:\.\d+)?)?"
_TEXT = r'(?:\\.|[^"\\])*?'  # the servers escape each quote in a value


class FormattedLogTable(FieldsTable):
    kind = "formatted"

    def set_format(self, written: str) -> None:
        """Takes the string, or the whole directive as the server's configuration has it."""
        self._variables: list[tuple[str, int]] = []  # each with its units to a second
        self._pattern, self.types = "^", {}
        self._time_pattern, parts = "", [*_parts(_unquoted(written)), ("", 1, "")]
        for (variable, unit, after), (following, _, _) in pairwise(parts):
            if variable:
                self._pattern += f"({_pattern_of(variable, after, '' if after else following)})"
                self._variables.append((variable, unit))
            self._pattern += re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", after)
            if variable in _STAMPS:
                self._time_pattern = self._time_pattern or self._pattern
        self._pattern += "$"
        self._groups: dict[str, int] = {}  # by column
        for index, (variable, unit) in enumerate(self._variables):
            column = _COLUMNS.get(variable, variable)
            if column in self._groups and unit > self._variables[self._groups[column]][1]:
                self._groups[column] = index  # the finer of %T and %D
            is_taken = variable == "bytes_sent" and "body_bytes_sent" in dict(self._variables)
            if is_taken or column in self._groups:
                column = variable
            for one in ("method", "url", "protocol") if variable == "request" else (column,):
                if self._groups.setdefault(one, index) == index and (kind := _type(one, variable)):
                    self.types[one] = kind
        if not self._groups:
            raise UsageError("log_format has no $variable or %directive", next="give the string")
        self.names = list(self._groups)

    def input_format(self) -> InputFormat:
        return {**super().input_format(), "time_pattern": self._time_pattern}

    def fields(self, parse: Parse, used: Collection[str]) -> dict[str, str]:
        parse.skip_blank_lines()
        labels = [f"f{index}" for index in range(len(self._variables))]
        parse.add(g=extract_groups("line", self._pattern, labels))
        is_other = f"NOT regexp_matches(line, {literal(self._pattern)})"
        fix = "copy the format from the server's configuration"
        parse.reject_line(is_other, "a line does not have the log_format", fix)
        if len(re.findall(rf'{re.escape(_TEXT)}\)[^"]', self._pattern)) > 1:
            longest = extract_groups("line", self._pattern.replace(_TEXT, _TEXT[:-1]), labels)
            why = "a value holds the separator, so the line's fields are unclear"
            parse.reject_line(f"g <> {longest}", why, "have the server put quotes around them")
        values: dict[str, str] = {}
        for column in used:
            variable, unit = self._variables[index := self._groups[column]]
            text = f"g.f{index}"
            if variable == "request":
                text = f"({request_parts(text)}).{column}"
            parse.add(**{(label := f"x{len(values)}"): text})
            values[column] = self._value(column, variable, unit, label)
            if variable in _STAMPS:
                parse.reject_line(f"{values[column]} IS NULL", "a time does not exist", "repair it")
        return values

    def _value(self, column: str, variable: str, unit: int, text: str) -> str:
        if variable in _STAMPS:
            return f"TRY({_STAMPS[variable][1].format(text, unit=unit)})"
        if not (kind := self.types.get(column)):
            return access_value(column, text)
        tried = f"regexp_split_to_array({text}, '{_NEXT_UPSTREAM}')"
        if variable == "upstream_status":  # that of the last server
            return f"TRY_CAST({tried}[-1] AS INTEGER)"
        if re.fullmatch(_UPSTREAM_SUM, variable):
            each = f"list_transform({tried}, lambda one: TRY_CAST(one AS DECIMAL(18,3)))"
            return f"list_sum({each})::{kind}"
        return f"TRY_CAST({text} AS {kind})" + (f" / {unit}" if unit > 1 else "")


def _unquoted(written: str) -> str:
    nginx = r"""\s*log_format\s+\S+\s+(?:escape=\w+\s+)?(['"].*)"""
    if directive := re.match(nginx, written, re.S):
        pieces = re.findall(r"""(['"])((?:\\.|(?!\1).)*)\1""", directive[1], re.S)
        written = "".join(piece for _, piece in pieces)
    elif directive := re.match(r'\s*LogFormat\s+"(.*)"\s*\S*\s*$', written, re.S):
        written = directive[1]
    return written.replace('\\"', '"').replace("\\t", "\t")


def _parts(text: str) -> Iterator[tuple[str, int, str]]:
    """Yields each variable under nginx's name, its units to a second, and the text after it."""
    is_nginx = bool(_VARIABLE["nginx"].search(text))
    if not is_nginx:
        text = re.sub("%%|%t|%U%q", lambda m: {"%t": "[%t]", "%%": "%%"}.get(m[0], "%{uri}U"), text)
    found = list(_VARIABLE["nginx" if is_nginx else "apache"].finditer(text))
    yield "", 1, text[: found[0].start()] if found else text
    for one, following in zip_longest(found, found[1:]):
        after = text[one.end() : following.start() if following else None]
        if is_nginx:
            yield (one[1] or one[2]).lower(), 1, after
        elif one[2] == "%":
            yield "", 1, "%" + after
        else:
            yield _apache_variable(one), _PER_SECOND.get(one[1] or one[2], 1), after


def _apache_variable(directive: re.Match[str]) -> str:
    argument, letter = directive.groups()
    if argument and letter in _PREFIXES:
        return _PREFIXES[letter] + re.sub(r"\W", "_", argument.lower())
    if variable := _APACHE.get(f"{{{argument}}}{letter}"):
        return variable
    if letter not in _APACHE or (letter == "t" and argument):
        raise UsageError(f"sshmr cannot read {directive[0]} in a log_format", next="use read_regex")
    return _APACHE[letter]


def _type(column: str, variable: str) -> str | None:
    if variable in _STAMPS:
        return "TIMESTAMPTZ"
    if variable.endswith("_time") and re.fullmatch(f"request_time|{_UPSTREAM_SUM}", variable):
        return "DOUBLE"
    if re.fullmatch(f"{_WHOLE}|{_UPSTREAM_SUM}", variable):
        return "BIGINT"
    return "INTEGER" if variable == "upstream_status" else ACCESS_TYPES.get(column)


def _pattern_of(variable: str, after: str, adjacent: str) -> str:
    """`adjacent` is the variable that follows with nothing between, if any."""
    if variable == "is_args":
        return r"\??"
    if adjacent:
        if not (mark := _FIRST_CHARACTERS.get(adjacent)):
            raise UsageError(f"log_format has nothing between {variable} and {adjacent}")
        return f'[^{mark}"]*'
    if variable in _STAMPS:
        return _STAMPS[variable][0]
    is_number = _type(_COLUMNS.get(variable, variable), variable)
    is_word = re.fullmatch(_WORDS, variable)
    one = _NUMBER if is_number else r"[^ \t]*?"
    if variable.startswith("upstream_") and (is_number or is_word):
        return f"{one}(?:{_NEXT_UPSTREAM}{one})*"
    if variable.endswith("x_forwarded_for") and not after.startswith('"'):
        return f"{one}(?:, +{one})*"
    return one if is_number or is_word else _TEXT
