"""Tables of lines in any format: as they are, as a pattern takes them apart, or with their time."""

import re
from collections.abc import Collection, Sequence

from sshmr.errors import UsageError
from sshmr.query.binder import Binder, Rejected
from sshmr.query.tables.base import Parse
from sshmr.query.tables.logs.fields import FieldsTable, extract_groups
from sshmr.query.tables.typed import unescaped
from sshmr.worker.inputs import InputFile, InputFormat
from sshmr.worker.sql.quoting import literal, name

_TIMED = {"time": "TIMESTAMPTZ"}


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

    kind, types = "log", _TIMED
    names: Sequence[str] = ("time", "message")

    def input_format(self) -> InputFormat:
        return {**super().input_format(), "by_time": True}

    def fields(self, parse: Parse, used: Collection[str]) -> dict[str, str]:
        parse.add(record=_after_space("line"))
        time = "make_timestamptz(TRY_CAST(split_part(line, ' ', 1) AS BIGINT))"
        return {"time": time, "message": unescaped("record")}


class ContainerLogTable(LogTable):
    kind, names = "container", ("time", "stream", "message")

    def can_cut(self, file: InputFile) -> bool:
        return False  # the parts of one message may lie far apart

    def fields(self, parse: Parse, used: Collection[str]) -> dict[str, str]:
        fields = super().fields(parse, used)
        parse.add(part=_after_space("record"))
        return {**fields, "stream": "split_part(record, ' ', 1)", "message": unescaped("part")}


def _after_space(text: str) -> str:
    return f"{text}[strpos({text}, ' ') + 1 :]"
