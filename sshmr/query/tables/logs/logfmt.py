"""`read_logfmt`: lines of key=value pairs."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from sshmr.query.binder import Binder, Column
from sshmr.query.tables.base import Parse, merged_profile
from sshmr.query.tables.logs.fields import OTHER_FORMAT, without_backslashes
from sshmr.query.tables.typed import TextTable
from sshmr.worker.logs.logfmt import LOGFMT_LINE, LOGFMT_PAIR, LOGFMT_VALUE
from sshmr.worker.sql.inference import new_profile
from sshmr.worker.sql.quoting import literal
from sshmr.worker.sql.records import column_names
from sshmr.worker.sql.sample import Sample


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
            OTHER_FORMAT,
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
        inside = without_backslashes(f"{value}[2:-2]")
        unquoted = f"coalesce(TRY({value} ->> '$'), {inside})"  # Go writes JSON's escapes
        return (
            f"nullif(CASE WHEN {pair} = '' THEN '' WHEN NOT contains({pair}, '=') THEN 'true' "
            f"WHEN starts_with({value}, '\"') THEN {unquoted} ELSE {value} END, '')"
        )


def _quoted(text: str) -> str:
    """As a pattern of RE2's, which takes a backslash only before punctuation."""
    return re.sub(r"[!-/:-@\[-^`{-~]", r"\\\g<0>", text)
