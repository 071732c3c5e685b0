"""What all tables share: columns that come from the file's path, and the frame of their SQL."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from sshmr.errors import UsageError
from sshmr.query.binder import Binder, Column, Rejected
from sshmr.query.planner.relations import no_rows
from sshmr.query.tables.options import Options
from sshmr.query.tables.schema.text import Doubt, FieldPath
from sshmr.query.tables.schema.usage import Usage
from sshmr.worker.inputs import InputFile, InputFormat
from sshmr.worker.logs.zone import needs_zone
from sshmr.worker.sql.inference import T, by_key
from sshmr.worker.sql.model import RAW, Check, Reading, TableScan
from sshmr.worker.sql.quoting import literal, name
from sshmr.worker.sql.sample import Sample

HIDDEN = {"_host": "host", "_file": "path"}
# For a column without values. Most functions take a NULL, but those of times need a type.
ANY_TYPE = ("VARCHAR", '"NULL"', "TIMESTAMP WITH TIME ZONE")

_FOLDER = re.compile(r"(?:^|[/\\])([^/\\=?\n]+)=([^/\\=?\n]*)(?=[/\\])")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_DATE = r"\d{4}-\d\d?-\d\d?"
# DuckDB would also take 0x1f for a number, and drop the offset of a time. Those stay text.
_FOLDER_FORMS = {
    "BIGINT": r"0|-?[1-9]\d*",
    "DATE": _DATE,
    "TIMESTAMP": rf"{_DATE}[ T]\d\d:\d\d(:\d\d(\.\d{{1,6}})?)?Z?",
}
_MOST_GUESSES = 60

Guesses = dict["InputTable", dict[str, str]]  # types by column


class Sources(NamedTuple):
    """Where a table's files are, named as the options of `sshmr run` that mean the same."""

    input: tuple[str, ...] = ()
    shared_input: tuple[str, ...] = ()
    upload: tuple[str, ...] = ()
    source: tuple[str, ...] = ()

    @property
    def can_be_read_once(self) -> bool:
        """Whether a second job could not read the same input."""
        return bool(self.source) or "-" in self.upload

    def __str__(self) -> str:
        forms = ("{}", "shared({})", "upload({})", "source({})")
        written = [f.format(literal(p)) for f, some in zip(forms, self, strict=True) for p in some]
        return written[0] if len(written) == 1 else f"[{', '.join(written)}]"


@dataclass
class Parse:
    """The SQL that parses a table, built in layers. Each layer can use the names of those below."""

    sql: str = f"FROM {RAW}"
    values: dict[str, str] = field(default_factory=dict)  # by column
    checks: list[tuple[str, str, Check]] = field(default_factory=list)

    def add(self, **expressions: str) -> None:
        """Adds a layer that computes these names."""
        if expressions:
            items = ", ".join(f"{sql} AS {label}" for label, sql in expressions.items())
            self.sql = f"FROM (SELECT *, {items} {self.sql})"

    def skip_blank_lines(self) -> None:
        has_text = "line >= '!' OR trim(line, ' ' || chr(9) || chr(13)) <> ''"
        self.sql = f"FROM ({self.sql} WHERE {has_text})"

    def reject(
        self, condition: str, shown: str, message: str, fix: str, column: str | None = None
    ) -> None:
        """Adds a check. With a `column`, a failure only proves that the sample is too small."""
        self.checks.append((condition, shown, Check(message=message, fix=fix, column=column)))

    def reject_line(self, condition: str, message: str, fix: str) -> None:
        self.reject(condition, "line", message, f"{fix}; --skip-bad skips and counts such lines")


class InputTable:
    """A table of a query. It is settled from samples, perhaps several times, and then compiled."""

    kind: ClassVar[str] = "lines"
    has_fixed_types: ClassVar[bool] = False  # by its format
    usage: Usage
    wants_instants: bool  # a time without a zone is to be put in its host's zone

    def __init__(
        self, name: str, function: str, sources: Sources, options: Options, skip_bad: bool
    ) -> None:
        self.name, self.sources, self.options = name, sources, options
        self.label = f"{function}({sources})"
        self.skips_bad = skip_bad if options.ignore_errors is None else options.ignore_errors
        self.needs_sample = not self.has_fixed_types
        self.bases: Collection[str] = ()  # the folders at which its relative patterns start
        self.columns: list[Column] = []
        self.cells: list[str] = []  # as in `TableScan`
        self.used: Sequence[Column] = ()
        self._window: tuple[float | None, float | None] | None = None
        self._unsettle()

    def take_window(self, since: float | None, until: float | None) -> bool:
        """Limits a log to the window, and tells whether this table is one."""
        sources = self.sources
        if sources.upload and (sources.input or sources.shared_input or sources.source):
            raise UsageError(
                f"a window does not apply to uploads, which {self.label} mixes with other files",
                next="make two tables, and join them with UNION ALL",
            )
        if self.kind not in ("csv", "parquet") and not sources.upload:
            self._window = since, until
        return self._window is not None

    def _unsettle(self) -> None:
        self.ever_used: dict[str, str] = {}  # by the job or by the planner
        self.needs_zone = False  # for one of those
        self.hidden: list[str] = []  # those that * leaves out
        self.doubts: dict[FieldPath, Doubt] = {}
        self.watches_text = False  # so the maps stop at a value that would add to a doubt
        self.open_types: dict[str, Sequence[str]] = {}  # by column: others that it may be given
        self.is_certain = True  # no record can disagree with the sample
        self.is_undecided = False  # only the other records can tell what the query means
        self.is_empty = False  # so it has any column that the query wants
        self.per_file: dict[str, str] = {}  # by column: SQL over `path` and `host`

    @property
    def reading(self) -> Reading:
        names = self.options.given_names if self.kind == "csv" else list(dict(self.used))
        return Reading(kind=self.kind, format=self.input_format(), names=names)

    @property
    def reading_for_any_query(self) -> Reading:
        """Is for records that are read before it is known which columns are used."""
        return self.reading if self.kind == "csv" else {**self.reading, "names": ["time"]}

    @property
    def visible_names(self) -> list[str]:
        return [column for column, _ in self.columns if column not in self.hidden]

    def input_format(self) -> InputFormat:
        options = InputFormat(
            name="lines",
            encoding=self.options.encoding,
            record_start=self.options.record_start,
            skip_bad=self.skips_bad,
        )
        if self._window:
            options["since"], options["until"] = self._window
            if self.kind == "syslog":
                options["with_years"] = True
        return options

    def can_cut(self, file: InputFile) -> bool:
        return file["splittable"]

    def cells_query(self) -> str:
        """Returns `SampleSpec.cells`, for a table whose lines only DuckDB can take apart."""
        return ""

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        """Returns the columns that the records have, and notes any doubts about them."""
        raise NotImplementedError

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        """Gives `parse` a value for each of the `used` columns."""
        raise NotImplementedError

    def settle(
        self, binder: Binder, samples: Sequence[Sample], paths: list[str], guesses: dict[str, str]
    ) -> None:
        """Fixes the columns. `guesses` has types for those that the samples leave open."""
        self._unsettle()
        usage, self.is_certain = self.usage, all(sample["whole"] for sample in samples)
        own = self.own_columns(binder, samples)
        self.columns = [Column(column, guesses.get(column, type_)) for column, type_ in own]
        self._add_path_columns(binder, paths)
        for path in [path for path in self.doubts if path[0] in {*guesses, *self.per_file}]:
            del self.doubts[path]
        if not own:
            self.is_empty, self.is_undecided = True, True
            for column, type_name in (guesses or {"column0": "VARCHAR"}).items():
                self._set_per_file(column, type_name, "NULL")
                self.open_types[column] = ANY_TYPE
        hidden = {**HIDDEN, "filename": "path"} if usage.may_mean_path else HIDDEN  # as in DuckDB
        for column, value in hidden.items():
            if column in usage.names and column not in map(str.lower, self.visible_names):
                self._set_per_file(column, "VARCHAR", value)
                self.hidden.append(column)

    def _set_per_file(self, column: str, type_name: str, value: str) -> None:
        """Adds a column whose `value` is SQL over the file's path, in place of any of that name."""
        types = dict(self.columns)
        column = next((known for known in types if known.lower() == column.lower()), column)
        self.columns = list(map(Column._make, {**types, column: type_name}.items()))
        self.per_file[column] = value

    def _add_path_columns(self, binder: Binder, paths: Sequence[str]) -> None:
        """Adds `filename` and the hive folders. As in DuckDB, these replace the files' own."""
        options, folders, is_asked = self.options, {}, self.options.hive_partitioning
        is_data = self.kind in ("csv", "json", "parquet") and not self.sources.source
        is_absolute = any(p.startswith(("/", "~")) for some in self.sources for p in some)
        if is_asked or (is_asked is None and is_data):
            bases = () if is_absolute else self.bases
            folders = _folder_columns(binder, paths, bases, bool(is_asked))
        if filename := "filename" if options.filename is True else options.filename:
            if filename.lower() in (column.name.lower() for column in [*self.columns, *folders]):
                raise UsageError(
                    f"{self.label} already has a column {filename}",
                    next="name the new one, as in filename = 'path', or use _file",
                )
            self._set_per_file(filename, "VARCHAR", "path")
        for (key, type_name), value in folders.items():
            self._set_per_file(key, type_name, value)

    def compile(self, columns: Sequence[Column]) -> TableScan:
        """Returns how a map task reads the table, of which the query uses these columns."""
        parse, self.used = Parse(), columns
        self.ever_used.update(columns)
        self.write_parse(parse, [column for column, _ in columns if column not in self.per_file])
        per_file = {}
        for index, (column, _) in enumerate(columns):
            if column in self.per_file:
                per_file[f"{self.name}_{index}"] = self.per_file[column]
                parse.values[column] = f"getvariable('{self.name}_{index}')[file]"
        items = [f"{parse.values[c.name]} AS v{index}" for index, c in enumerate(columns)]
        if checks := list(enumerate(parse.checks)):
            problem = " ".join(f"WHEN {test} THEN {n}" for n, (test, _, _) in checks)
            shown = " ".join(f"WHEN {n} THEN left({text}, 200)" for n, (_, text, _) in checks)
            parse.add(_problem=f"CASE {problem} END")
            found = f"CASE WHEN _problem IS NOT NULL THEN CASE _problem {shown} END END"
            items += ["_problem", f"{found} AS _value"]
        self.needs_zone |= needs_zone(f"{items}{parse.sql}")
        self.needs_zone |= self.kind == "log" and "time" in self.ever_used
        named = (f"v{n}::{type_} AS {name(column)}" for n, (column, type_) in enumerate(columns))
        return TableScan(
            reading=self.reading,
            cells=self.cells,
            per_file=per_file,
            parse=f"SELECT {', '.join([*items, 'file AS _split', 'row AS _row'])} {parse.sql}",
            checks=[check for _, _, check in parse.checks],
            items=", ".join(named) or "true",
            empty=no_rows(columns),
        )


def by_name(pairs: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    """Returns the values of each name, whatever its case, under its first spelling."""
    spellings: dict[str, str] = {}
    return by_key((spellings.setdefault(key.lower(), key), value) for key, value in pairs)


def _folder_columns(
    binder: Binder, paths: Sequence[str], bases: Collection[str], is_asked: bool
) -> dict[Column, str]:
    """Returns the columns of folders such as year=2026/, each with its SQL over `path`.

    As in DuckDB, they count only if every path has the same keys, and of two folders with one key
    the first counts. Folders down to the `bases` do not count.
    """
    prefixes = sorted((f"{base}/" for base in bases if "=" in base), key=len, reverse=True)
    start = f"^(?:{'|'.join(map(re.escape, prefixes))})"
    found = {
        path: dict(reversed(_FOLDER.findall(re.sub(start, "", path))))
        for path in dict.fromkeys(path[: path.rfind("/") + 1] for path in paths)
    }
    first, keys = next(iter(found.items()), ("", dict[str, str]()))
    if odd := [path for path, folders in found.items() if folders.keys() != keys.keys()]:
        if not is_asked:
            return {}
        raise UsageError(
            f"the hive folders of {first} and of {odd[0]} have different keys",
            next="read those files as tables of their own, or give hive_partitioning = false",
        )
    columns: dict[Column, str] = {}
    for key in by_name(sorted(keys.items())):
        type_name = _folder_type(binder, {folders[key] for folders in found.values()})
        folder = literal(rf"(?:^|[/\\]){re.escape(key)}=([^/\\=?\n]*)[/\\]")
        text = f"regexp_extract(regexp_replace(path, {literal(start)}, ''), {folder}, 1)"
        is_null = f"{text} = '{_NO_VALUE}'"
        if type_name != "VARCHAR":
            is_null += f" OR upper({text}) IN ('NULL', '')"
        value = f"CASE WHEN NOT ({is_null}) THEN url_decode({text}) END"
        columns[Column(key, type_name)] = f"({value})::{type_name}"
    return columns


def _folder_type(binder: Binder, texts: Collection[str]) -> str:
    """Returns the first type that holds all the texts."""
    values = [text for text in texts if text != _NO_VALUE and text.upper() != "NULL"]
    listed = f"[{', '.join(map(literal, values))}]"
    for type_name, form in _FOLDER_FORMS.items():
        fits = values and all(re.fullmatch(form, value) for value in values)
        # The cast fails for too large a number, or 30 February.
        if fits and binder.value(f"TRY({listed}::{type_name}[]) IS NOT NULL"):
            return type_name
    return "VARCHAR"


def bind_by_guessing(
    tables: Sequence[InputTable], bind: Callable[[Guesses], None]
) -> Rejected | None:
    """Calls `bind` until it succeeds, or returns what it raised with the most guesses.

    An empty log has no keys, and a column without values has no type. Any choice then gives the
    same answer, so an alert need not fail when all is well. DuckDB reports one mistake at a time.
    The search tries each choice that changes the report, depth first.
    """
    errors: dict[tuple[str, object], tuple[int, Rejected]] = {}  # with their numbers of guesses
    pending: list[Guesses] = [{table: {} for table in tables}]
    while pending and len(errors) < _MOST_GUESSES:
        guesses = pending.pop()
        try:
            bind(guesses)
            return None
        except Rejected as error:
            report = error.summary.partition("\n")[0], error.fields.get("position")
            if report in errors:
                continue
            errors[report] = sum(map(len, guesses.values())), error
            for table in reversed(tables):  # with the columns, or new types, that might answer it
                names, types = table.usage.names, table.open_types
                missing = [n for n in re.findall(r'"([^"]+)"', report[0]) if n.lower() in names]
                new = [(n, ANY_TYPE[0]) for n in missing[-1:] if table.is_empty and n not in types]
                retyped = [(c, one) for c in types if c.lower() in names for one in types[c]]
                for column, type_name in reversed(new + retyped):
                    pending.append({**guesses, table: {**guesses[table], column: type_name}})
    return max(errors.values(), key=lambda found: found[0])[1]
