"""The options of the table functions, under DuckDB's names. Each is obeyed or refused."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from sshmr.errors import UsageError
from sshmr.query.binder import Binder, Rejected
from sshmr.worker.sql.inference import Spelling

_SYNONYMS = {
    **dict.fromkeys(("sep", "delimiter", "separator"), "delim"),
    **dict.fromkeys(("dtypes", "column_types"), "types"),
    "column_names": "names",
    "date_format": "dateformat",
    "timestamp_format": "timestampformat",
    "null": "nullstr",
    "maximum_line_size": "max_line_size",
}
_TRUE, _NOT_SMALL = "true|t|1", r"[2-9]\d{6}|[1-9]\d{7,}"
# These ask for what sshmr does anyway: the values for which that is so, and what it does.
_ALWAYS = {
    "union_by_name": (_TRUE, "columns are always matched by name"),
    "compression": ("auto(_detect)?|infer|none|uncompressed|gzip|zstd", "a file's content decides"),
    "new_line": (r"\\r|\\n|\\r\\n", r"a row ends at \n, \r\n or \r"),
    "strict_mode": (_TRUE, "a malformed row is an error, unless ignore_errors skips it"),
    "format": ("auto|array|newline_delimited|nd|unstructured", "a file has lines, or is one array"),
    "parallel": (f"{_TRUE}|false|f|0", "--slots decides how many tasks read at once"),
    "buffer_size": (r"\d+", "buffers grow as they must"),
    "max_line_size": (_NOT_SMALL, "no line is refused for so small a size"),
    "maximum_object_size": (_NOT_SMALL, "no object is refused for so small a size"),
    **dict.fromkeys(("files_to_sniff", "maximum_sample_files"), ("-1", "every file is sampled")),
}


class Options(Struct, frozen=True):
    filename: bool | str = False
    hive_partitioning: bool | None = None
    encoding: str | None = None
    ignore_errors: bool | None = None  # None: as --skip-bad says
    record_start: str | None = None
    log_format: str | None = None

    columns: dict[str, str] | None = None
    types: dict[str, str] | list[str] = {}
    auto_detect: bool = True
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
    skip: Annotated[int, Meta(ge=0)] | None = None
    delim: str | None = None
    quote: str | None = None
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


def parse_options(function: str, known: list[str], given: Iterable[tuple[str, object]]) -> Options:
    """Checks the named arguments of a table function, which takes the `known` ones."""
    values = {}
    for written, value in given:
        name = _SYNONYMS.get(written.lower(), written.lower())
        if name not in known:
            listed = ", ".join(sorted(set(known).difference(_ALWAYS)))
            raise UsageError(f"{function} has no option {written}", options=listed)
        if name in values or value is None:
            raise UsageError(f"{function} needs one value for {name}, which is not NULL")
        if name in _ALWAYS and not re.fullmatch(_ALWAYS[name][0], str(value).lower()):
            cause = f"{function} cannot obey {written} = {json.dumps(value)}: {_ALWAYS[name][1]}"
            raise UsageError(cause, next=f"leave out {written}")
        values[name] = "\t" if (name, value) == ("delim", "\\t") else value
    if function == "read_csv" and str(values.get("auto_detect")).lower() in ("false", "0"):
        values = {"header": False, "delim": ",", "quote": '"', **values}  # DuckDB's defaults
    try:
        options = msgspec.convert(values, Options, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"bad option of {function}: {error}".replace("`$.", "`")) from None
    for objection in _objections(options):
        raise UsageError(f"bad option of {function}: {objection}")
    return options


def _objections(options: Options) -> Iterator[str]:
    """Yields what is wrong with values that mean nothing, or that another would override."""
    names = ("delim", "quote", "escape", "comment", "thousands", "decimal_separator")
    marks = {name: getattr(options, name) for name in names}
    marks["quote"] = '"' if options.quote is None else options.quote
    for name, value in marks.items():
        if value is not None and (len(value) > 1 or (not value and name.startswith("de"))):
            yield f"{name} must be one character"
    for one, other in (*combinations(names[:4], 2), names[4:]):
        if marks[one] and marks[one] == marks[other] and (one, other) != ("quote", "escape"):
            yield f"{one} and {other} are both {marks[one]!r}; give each its own"
    if options.escape and options.quote == "":
        yield "escape works only inside quotes, so it needs a quote"
    if options.sample_size is not None and options.sample_size < 1 and options.sample_size != -1:
        yield "sample_size must be -1 or above 0"
    if options.columns and (options.names or options.types):
        yield "columns gives all the names and types; leave out names and types"
    if not (options.auto_detect or options.columns):
        yield "auto_detect = false needs columns"
    if len({name.lower() for name in options.names or ()}) < len(options.names or ()):
        yield "names has one name twice"


def canonical_type(binder: Binder, written: str) -> str:
    """Returns DuckDB's own name for a type that an option gives."""
    try:
        # Only a name goes into the SQL that the hosts run, whatever the option holds.
        (statement,) = binder.parse(f"SELECT CAST(NULL AS {written})")
        (column,) = binder.describe(binder.render(statement))
    except (Rejected, ValueError):
        raise UsageError(f"{written!r} is not a type of DuckDB's") from None
    return column.type
