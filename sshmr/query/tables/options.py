"""The options of the table functions, under DuckDB's names."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct

from sshmr.errors import UsageError
from sshmr.worker.sql.inference import Spelling

_SYNONYMS = {
    "sep": "delim",
    "delimiter": "delim",
    "separator": "delim",
    "column_names": "names",
    "dtypes": "types",
    "column_types": "types",
    "date_format": "dateformat",
    "timestamp_format": "timestampformat",
    "null": "nullstr",
}
# sshmr always matches columns by name, recognises archives and line ends, and sizes its buffers.
_NEEDLESS = """auto_detect union_by_name compression new_line strict_mode parallel buffer_size
    max_line_size maximum_line_size maximum_object_size maximum_sample_files files_to_sniff
    format"""
_FILES = "filename hive_partitioning"
_TEXT = f"{_FILES} encoding ignore_errors"
_TYPES = "types all_varchar sample_size dateformat timestampformat nullstr"
_TAKES = {
    "read_csv": f"""{_TEXT} {_TYPES} columns names header skip delim quote escape comment
        null_padding normalize_names decimal_separator thousands""",
    "read_json": f"{_TEXT} columns sample_size dateformat timestampformat",
    "read_parquet": _FILES,
    "read_lines": f"{_TEXT} record_start",
    "read_access_log": _TEXT,
    "read_syslog": _TEXT,
    "read_logfmt": f"{_TEXT} {_TYPES}",
    "read_regex": f"{_TEXT} {_TYPES} record_start",
}


class Options(Struct, frozen=True):
    filename: bool | str = False
    hive_partitioning: bool | None = None
    encoding: str | None = None
    ignore_errors: bool = False
    record_start: str | None = None

    columns: dict[str, str] | None = None
    types: dict[str, str] | list[str] = {}
    all_varchar: bool = False
    sample_size: int | None = None
    dateformat: str | None = None
    timestampformat: str | None = None
    nullstr: str | list[str] = []
    decimal_separator: str = "."
    thousands: str = ""

    names: list[str] | None = None
    normalize_names: bool = False
    header: bool | None = None
    skip: int | None = None
    delim: str | None = None
    quote: str = '"'
    escape: str = ""
    comment: str = ""
    null_padding: bool = False

    @property
    def given_names(self) -> list[str]:
        return list(self.columns or self.names or ())

    @property
    def spelling(self) -> Spelling:
        nulls = [self.nullstr] if isinstance(self.nullstr, str) else self.nullstr
        return Spelling(
            nulls=["", *nulls],
            decimal_separator=self.decimal_separator,
            thousands=self.thousands,
            date_format=self.dateformat,
            timestamp_format=self.timestampformat,
        )


def parse_options(function: str, given: dict[str, Any]) -> Options:
    known = _TAKES[function].split()
    values = {}
    for written, value in given.items():
        name = _SYNONYMS.get(written.lower(), written.lower())
        if name in known:
            values[name] = "\t" if (name, value) == ("delim", "\\t") else value
        elif name not in _NEEDLESS.split():
            raise UsageError(
                f"{function} has no option {written}", options=", ".join(sorted(known))
            )
    try:
        options = msgspec.convert(values, Options, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"bad option of {function}: {error}".replace("`$.", "`")) from None
    for name in ("delim", "quote", "escape", "comment", "decimal_separator", "thousands"):
        value = getattr(options, name)
        if value is not None and (len(value) > 1 or (not value and name.startswith("de"))):
            raise UsageError(f"the option {name} of {function} must be one character")
    return options
