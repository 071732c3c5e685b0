"""`read_lines` and `read_regex`: each line as it is, or as a pattern takes it apart."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from sshmr.errors import UsageError
from sshmr.query.binder import Binder, Column, Rejected
from sshmr.query.tables.base import InputTable, Parse
from sshmr.query.tables.logs.fields import columns, extract_groups
from sshmr.query.tables.typed import TextTable, unescaped
from sshmr.worker.sql.inference import merged_fields, new_profile
from sshmr.worker.sql.model import RAW
from sshmr.worker.sql.quoting import literal
from sshmr.worker.sql.sample import Sample


class LinesTable(InputTable):
    fixed_columns = columns("line")

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        parse.values["line"] = "line" if self.options.record_start is None else unescaped("line")


class RegexTable(TextTable):
    kind = "regex"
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
        self._labels = [f"g{index}" for index in range(len(groups))]
        self._groups = {group: f"g{index}" for index, group in enumerate(groups) if group}
        names = [group.lower() for group in groups if group]
        if not names or len(set(names)) < len(names):
            raise UsageError(
                "the pattern of read_regex needs named groups, each with a name of its own",
                next=r"write each column as a group such as (?P<status>\d+)",
            )
        self._pattern = pattern
        self._record = "line" if self.options.record_start is None else unescaped("line")

    def cells_query(self) -> str:
        lists = ", ".join(f"list(DISTINCT g.{label})" for label in self._groups.values())
        items = f"unnest({list(self._groups)}) AS name, unnest([{lists}]) AS texts"
        groups = extract_groups(self._record, self._pattern, self._labels)
        return f"SELECT {items} FROM (SELECT {groups} AS g FROM {RAW})"

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        fields = merged_fields(sample["columns"] for sample in samples)
        return self.typed_columns(binder, {g: fields.get(g) or new_profile() for g in self._groups})

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        parse.add(record=self._record)
        parse.add(matches=f"regexp_matches(record, {literal(self._pattern)})")
        groups = extract_groups("record", self._pattern, self._labels)
        parse.add(g=f"CASE WHEN matches THEN {groups} END")
        parse.reject_line("NOT matches", "a line does not match the pattern", "change the pattern")
        self.convert(parse, {column: f"nullif(g.{self._groups[column]}, '')" for column in used})
