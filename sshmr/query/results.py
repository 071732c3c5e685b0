"""How tasks write a query's result, in each output format."""

import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

from sshmr.query import values
from sshmr.query.binder import Column
from sshmr.worker.codec.escaping import escape
from sshmr.worker.sql.model import FORMULAS
from sshmr.worker.sql.quoting import literal, name

COPY_OPTIONS = {
    "tsv": "FORMAT csv, HEADER false, DELIMITER '\t', QUOTE '', ESCAPE ''",
    "table": "FORMAT csv, HEADER false, DELIMITER '\t', QUOTE '', ESCAPE '', NULLSTR 'NULL'",
    "csv": "FORMAT csv, HEADER false",
    "jsonl": "FORMAT json",
    "parquet": "FORMAT parquet",
    "rows": "FORMAT csv, HEADER false, DELIMITER '\t', QUOTE '', ESCAPE ''",  # for `values`
}
_NEVER_ESCAPED = re.compile(
    r"(U?\w*INT(EGER)?|DOUBLE|FLOAT|BOOLEAN|DATE|TIME[\w ]*|DECIMAL\(\d+,\d+\))"
)
# A spreadsheet runs a cell that starts so, unless it is only a number or a dash. Some take the
# wide forms of the signs too. Python and RE2 read both patterns alike.
_FORMULA = "[\\t\\r]|[ \\t\\r\\n]*[-+=@\uff0d\uff0b\uff1d\uff20]"
_HARMLESS = r" *(-|[-+]([0-9][0-9,.]*|\.[0-9]+)([eE][-+]?[0-9]+)?) *"
_WHOLE_NUMBERS = re.compile(r"""("[^"]*"|'[^']*')|\bU?HUGEINT(?=[,)\[]|$)""")


class ResultFormat(NamedTuple):
    format: str
    is_folder: bool  # each part is a file of its own, rather than a stretch of one stream
    stays_remote: bool = False

    def header(self, names: Sequence[str]) -> str:
        if self.format == "csv":
            cells = ("'" * is_formula(text) + text for text in names)
            csv.writer(line := io.StringIO()).writerow(cells)  # its own line end quotes a CR too
            return line.getvalue().removesuffix("\r\n") + "\n"
        return "\t".join(map(escape, names)) + "\n" if self.format in ("tsv", "table") else ""

    def select_list(self, columns: Sequence[Column]) -> str:
        if self.format == "rows":
            return values.as_json_row(columns)
        return ", ".join(f"{self._value(column)} AS {name(column.name)}" for column in columns)

    def _value(self, column: Column) -> str:
        value = name(column.name)
        if self.format in ("tsv", "table") and not _NEVER_ESCAPED.fullmatch(column.type):
            return _escaped(f"{value}::VARCHAR")
        is_text = not _NEVER_ESCAPED.fullmatch(column.type) and column.type != "INTERVAL"
        if self.format == "csv" and is_text:  # a formula gets an apostrophe, and is counted
            text = f"{value}::VARCHAR"
            starts_so = f"regexp_matches({text}, {literal(f'^(?:{_FORMULA})')})"
            is_unsafe = f"{starts_so} AND NOT regexp_full_match({text}, {literal(_HARMLESS)})"
            quoted = f"CASE WHEN nextval('{FORMULAS}') > 0 THEN '''' || {text} END"
            return f"CASE WHEN {is_unsafe} THEN {quoted} ELSE {text} END"
        if self.format == "parquet":  # which would store the HUGEINT of a sum as a double
            exact = _WHOLE_NUMBERS.sub(lambda match: match[1] or "DECIMAL(38,0)", column.type)
            return value if exact == column.type else f"{value}::{exact}"
        return value


def is_formula(text: str) -> bool:
    return bool(re.match(_FORMULA, text)) and not re.fullmatch(_HARMLESS, text)


def _escaped(text: str) -> str:
    """What `codec.escaping.escape` does."""
    doubled = rf"regexp_replace({text}, '(\\+)([tnr\t\n\r])|(\\*)(\\)', '\1\1\2\3\3\4', 'g')"
    escaped = rf"replace(replace(replace({doubled}, chr(9), '\t'), chr(10), '\n'), chr(13), '\r')"
    return rf"CASE WHEN regexp_matches({text}, '[\\\t\n\r]') THEN {escaped} ELSE {text} END"
