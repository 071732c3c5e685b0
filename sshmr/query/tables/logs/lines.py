"""The base of the tables of logs, and those for any format: by line, by pattern or by time."""

import re
from collections.abc import Collection, Mapping, Sequence

from sshmr.errors import UsageError
from sshmr.query.binder import Binder, Column, Rejected
from sshmr.query.tables.base import Parse, by_name
from sshmr.query.tables.typed import TextTable, unescaped
from sshmr.worker.inputs import InputFile, InputFormat
from sshmr.worker.sql.inference import merged
from sshmr.worker.sql.quoting import literal, name
from sshmr.worker.sql.sample import Sample

OTHER_FORMAT = "read another format with read_regex or read_lines"

_HEX = "[[:xdigit:]]"
_FURTHER_BYTE = rf"\\x[89abAB]{_HEX}"
_UTF8_START = rf"\\x(?:[cdCD]{_HEX}|[eE]{_HEX}{_FURTHER_BYTE}|[fF]{_HEX}(?:{_FURTHER_BYTE}){{2}})"
_SURROGATES = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u{_HEX}{{4}}"
_CODE_POINT = rf"{_SURROGATES}|\\u{_HEX}{{4}}|\\U00(?:0{_HEX}|10){_HEX}{{4}}"
_ESCAPE = rf"""{_UTF8_START}{_FURTHER_BYTE}|\\x{_HEX}{{2}}|{_CODE_POINT}|\\[abfnrtv"'/\\]"""


class FieldsTable(TextTable):
    """A table whose format or pattern names its columns.

    Where the format also gives their types, it is sampled only for a query that orders or converts
    its text, which may stand for numbers.
    """

    has_fixed_types = True
    names: Sequence[str]
    types: Mapping[str, str] = {}  # of those that are not text

    def cells_query(self) -> str:
        parse, texts = Parse(), [c for c in self.names if c not in self.types]
        fields = self.fields(parse, texts)
        lists = ", ".join(f"list(DISTINCT coalesce({fields[column]}, ''))" for column in texts)
        return f"SELECT unnest({texts}) AS name, unnest([{lists}]) AS texts {parse.sql}"

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        found = by_name(entry for sample in samples for entry in sample["columns"].items())
        profiles = {c: merged(found.get(c, ())) for c in self.names if c not in self.types}
        if not self.has_fixed_types:
            return self.typed_columns(binder, profiles)
        self._conversions = {c: self.as_text((c,), profile) for c, profile in profiles.items()}
        return [Column(column, self.types.get(column, "VARCHAR")) for column in self.names]


def extract_groups(text: str, pattern: str, names: Sequence[str]) -> str:
    """Returns a struct of texts, which are all empty if the pattern does not match."""
    return f"regexp_extract({text}, {literal(pattern)}, [{', '.join(map(literal, names))}])"


def decode_escapes(text: str) -> str:
    r"""Returns the column `text` without the escapes of nginx, Apache, Go, Python or JSON.

    A byte that is not UTF-8 stays \xff. A text with an unknown escape, as in C:\data\new, was not
    written by any of them, so it loses only the backslashes before quotes and backslashes.
    """
    controls = " || ".join(f"chr({ord(control)})" for control in "\a\b\f\n\r\t\v")
    decoded = rf"""CASE WHEN NOT starts_with(part, '\') THEN part
        WHEN part[2] = 'x' THEN coalesce(nullif(decode(part::BLOB, 'ignore'), ''), lower(part))
        WHEN part[2] = 'u' THEN coalesce(TRY(('"' || part || '"') ->> '$'), part)
        WHEN part[2] = 'U' THEN coalesce(TRY(chr(('0x' || part[3:])::INTEGER)), part)
        ELSE translate(part[2], 'abfnrtv', {controls}) END"""
    part = rf"[^\\]+|{_ESCAPE}"
    parts = f"list_transform(regexp_extract_all({text}, {literal(part)}), lambda part: {decoded})"
    as_json = f"""('"' || {text} || '"')"""  # the usual kind, and by far the quickest to decode
    return rf"""CASE WHEN NOT contains({text}, '\') THEN {text}
        WHEN json_valid({as_json}) THEN {as_json} ->> '$'
        WHEN regexp_full_match({text}, {literal(f"(?:{part})*")}) THEN array_to_string({parts}, '')
        ELSE regexp_replace({text}, '\\(["''\\])', '\1', 'g') END"""


class LinesTable(FieldsTable):
    names: Sequence[str] = ("line",)

    def fields(self, parse: Parse, used: Collection[str]) -> dict[str, str]:
        return {"line": "line" if self.options.record_start is None else unescaped("line")}


class RegexTable(LinesTable):
    kind, has_fixed_types = "regex", False
    # Escapes and classes are passed over, since a bracket inside them opens no group.
    _TOKEN = re.compile(
        r"\\Q.*?(?:\\E|$)|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]|(\((?!\?))|(\(\?P?<(\w+)>)",
        re.DOTALL,
    )

    def set_pattern(self, binder: Binder, pattern: str) -> None:
        """Checks the pattern, and finds its groups."""
        # DuckDB's RE2 knows only Python's way to name a group.
        pattern = self._TOKEN.sub(lambda m: f"(?P<{m[3]}>" if m[2] else m[0], pattern)
        try:
            binder.value(f"regexp_matches('', {literal(pattern)})")
        except Rejected as error:
            raise UsageError(f"the pattern of read_regex is wrong: {error.summary}") from None
        groups = [token[3] for token in self._TOKEN.finditer(pattern) if token[1] or token[2]]
        self._labels = [group or f"#{index}" for index, group in enumerate(groups)]
        names = [group.lower() for group in groups if group]
        if not names or len(set(names)) < len(names):
            message = "the pattern of read_regex needs named groups, each with a name of its own"
            raise UsageError(message, next=r"write each column as a group such as (?P<status>\d+)")
        self._pattern, self.names = pattern, list(filter(None, groups))

    def fields(self, parse: Parse, used: Collection[str]) -> dict[str, str]:
        parse.add(record=super().fields(parse, used)["line"])
        parse.add(matches=f"regexp_matches(record, {literal(self._pattern)})")
        groups = extract_groups("record", self._pattern, self._labels)
        parse.add(g=f"CASE WHEN matches THEN {groups} END")
        parse.reject_line("NOT matches", "a line does not match the pattern", "change the pattern")
        return {column: self._group(column) for column in used}

    def _group(self, column: str) -> str:
        """Returns its text, or NULL if it took no part, which only a second search can tell."""
        text, number = f"g.{name(column)}", self._labels.index(column) + 1
        again = f"regexp_extract_all(record, {literal(self._pattern)}, {number})[1]"
        return f"if({text} = '', {again}, {text})" if (column, "VARCHAR") in self.columns else text


class LogTable(FieldsTable):
    """The maps find each record's time, and put it in front."""

    kind, types = "log", {"time": "TIMESTAMPTZ"}
    names: Sequence[str] = ("time", "message")

    def input_format(self) -> InputFormat:
        return {**super().input_format(), "by_time": True}

    def fields(self, parse: Parse, used: Collection[str]) -> dict[str, str]:
        parse.add(record="line[strpos(line, ' ') + 1 :]")
        time = "make_timestamptz(TRY_CAST(split_part(line, ' ', 1) AS BIGINT))"
        return {"time": time, "message": unescaped("record")}


class ContainerLogTable(LogTable):
    kind, names = "container", ("time", "stream", "message")

    def can_cut(self, file: InputFile) -> bool:
        return False  # the parts of one message may lie far apart

    def fields(self, parse: Parse, used: Collection[str]) -> dict[str, str]:
        fields = super().fields(parse, used)
        parse.add(part="record[strpos(record, ' ') + 1 :]")
        return {**fields, "stream": "split_part(record, ' ', 1)", "message": unescaped("part")}
