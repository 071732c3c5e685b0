"""What all tables share: columns that come from the file's path, and the frame of their SQL."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from sshmr.errors import UsageError
from sshmr.query.binder import Binder, Column
from sshmr.query.planner.carrier import no_rows
from sshmr.query.tables import hive
from sshmr.query.tables.options import Options
from sshmr.query.tables.schema.usage import Usage
from sshmr.worker.inputs import InputFile, InputFormat
from sshmr.worker.sql.inference import Profile, merge, new_profile
from sshmr.worker.sql.model import RAW, Check, Reading, TableScan
from sshmr.worker.sql.quoting import literal, name
from sshmr.worker.sql.sample import Sample

HIDDEN = {"_host": "host", "_file": "path"}
# For a column without values. Most functions take a NULL, but those of times need a type.
ANY_TYPE = ("VARCHAR", '"NULL"', "TIMESTAMP WITH TIME ZONE")


class Sources(NamedTuple):
    """Named as the options of `sshmr run` that mean the same."""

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
        if expressions:
            items = ", ".join(f"{sql} AS {label}" for label, sql in expressions.items())
            self.sql = f"FROM (SELECT *, {items} {self.sql})"

    def skip_blank_lines(self) -> None:
        self.sql = (
            f"FROM ({self.sql} WHERE line >= '!' OR trim(line, ' ' || chr(9) || chr(13)) <> '')"
        )

    def reject(
        self, condition: str, shown: str, message: str, fix: str, column: str | None = None
    ) -> None:
        self.checks.append((condition, shown, Check(message=message, fix=fix, column=column)))

    def reject_line(self, condition: str, message: str, fix: str) -> None:
        self.reject(condition, "line", message, f"{fix}; --skip-bad skips and counts such lines")


class InputTable:
    kind: ClassVar[str] = "lines"
    needs_sample: ClassVar[bool] = True
    usage: Usage

    def __init__(
        self, name: str, function: str, sources: Sources, options: Options, skip_bad: bool
    ) -> None:
        self.name, self.sources, self.options = name, sources, options
        self.label = f"{function}({sources})"
        self.skips_bad = skip_bad if options.ignore_errors is None else options.ignore_errors
        self.bases: Collection[str] = ()  # the folders at which its relative patterns start
        self.columns: list[Column] = []
        self.used: Sequence[Column] = ()
        self._unsettle()

    def _unsettle(self) -> None:
        self.hidden: list[str] = []  # those that * leaves out
        self.notes: dict[str, str] = {}  # by column: why it is text, where that may surprise
        self.columns_note = ""  # why the columns are not those that one would expect
        # Text that stands for numbers or times, with the reason and advice. A path is the column's
        # name and then the names of struct fields, with "" for the items of a list.
        self.unordered: dict[tuple[str, ...], str] = {}
        self.unproven: list[tuple[str, ...]] = []  # text that later values could make unordered
        self.orders_unproven = False  # so the maps must look out for such values
        self.open_types: dict[str, Sequence[str]] = {}  # by column: others that it may be given
        self.is_certain = True  # no record can disagree with the sample
        self.is_undecided = False  # only the other records can tell what the query means
        self.is_empty = False  # so it has any column that the query wants
        self._per_file: dict[str, str] = {}  # by column

    @property
    def reading(self) -> Reading:
        return Reading(kind=self.kind, format=self.input_format(), names=None)

    @property
    def visible_names(self) -> list[str]:
        return [column.name for column in self.columns if column.name not in self.hidden]

    def input_format(self) -> InputFormat:
        return InputFormat(
            name="lines",
            encoding=self.options.encoding,
            record_start=self.options.record_start,
            skip_bad=self.skips_bad,
        )

    def can_cut(self, file: InputFile) -> bool:
        return file["splittable"]

    def cells_query(self) -> str:
        """For tables whose sample only DuckDB can take apart."""
        return ""

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        raise NotImplementedError

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        """Gives `parse` a value for each of the `used` columns."""
        raise NotImplementedError

    def settle(
        self,
        binder: Binder,
        samples: Sequence[Sample],
        paths: Sequence[str],
        usage: Usage,
        guesses: Mapping[str, str],
    ) -> None:
        """Fixes the columns. `guesses` has types for those that the samples leave open."""
        self._unsettle()
        self.usage, self.is_certain = usage, all(sample["whole"] for sample in samples)
        own = self.own_columns(binder, samples)
        self.columns = [Column(column, guesses.get(column, type_)) for column, type_ in own]
        self.unordered = {p: why for p, why in self.unordered.items() if p[0] not in guesses}
        self.unproven = [path for path in self.unproven if path[0] not in guesses]
        self._add_path_columns(binder, paths)
        if not own:
            self.is_empty, self.is_undecided = True, True
            for column, type_name in (guesses or {"column0": "VARCHAR"}).items():
                self._add_per_file(column, type_name, "NULL")
                self.open_types[column] = ANY_TYPE
        hidden = {**HIDDEN, "filename": "path"} if usage.may_mean_path else HIDDEN  # as in DuckDB
        for column, value in hidden.items():
            if column in usage.names and self._add_per_file(column, "VARCHAR", value):
                self.hidden.append(column)

    def _add_per_file(self, column: str, type_name: str, value: str) -> bool:
        if any(known.name.lower() == column.lower() for known in self.columns):
            return False
        self.columns.append(Column(column, type_name))
        self._per_file[column] = value
        return True

    def _add_path_columns(self, binder: Binder, paths: Sequence[str]) -> None:
        """As in DuckDB, a hive folder takes the place of the files' own column of its name."""
        options, folders = self.options, {}
        is_data = self.kind in ("csv", "json", "parquet") and not self.sources.source
        if options.wants_hive or (options.hive_partitioning is None and is_data):
            is_absolute = any(p.startswith(("/", "~")) for some in self.sources for p in some)
            folders = hive.folder_columns(binder, options, paths, () if is_absolute else self.bases)
        if filename := "filename" if options.filename is True else options.filename:
            if filename.lower() in (column.name.lower() for column in [*self.columns, *folders]):
                raise UsageError(
                    f"{self.label} already has a column {filename}",
                    next="name the new one, as in filename = 'path', or use _file",
                )
            self._add_per_file(filename, "VARCHAR", "path")
        places = {column.name.lower(): n for n, column in enumerate(self.columns)}
        for (key, type_name), value in folders.items():
            if not self._add_per_file(key, type_name, value):
                own = self.columns[places[key.lower()]].name
                self.columns[places[key.lower()]] = Column(own, type_name)
                self._per_file[own] = value
                self.notes.pop(own, None)
                self.unordered = {p: why for p, why in self.unordered.items() if p[0] != own}

    def variables(self, used: Collection[str]) -> dict[str, str]:
        """Further lists with an item for each file, which the parsing needs."""
        return {}

    def compile(self, columns: Sequence[Column]) -> TableScan:
        """How a map task reads the table, of which the query uses these columns."""
        parse, self.used = Parse(), columns
        per_file: dict[str, str] = {}
        own = [column.name for column in columns if column.name not in self._per_file]
        self.write_parse(parse, own)
        for column in columns:
            if column.name in self._per_file:
                variable = f"of_file{len(per_file)}"
                per_file[variable] = self._per_file[column.name]
                parse.values[column.name] = f"getvariable('{variable}')[file]"
        items = [f"{parse.values[c.name]} AS v{index}" for index, c in enumerate(columns)]
        if parse.checks:
            problem = " ".join(
                f"WHEN {test} THEN {n}" for n, (test, _, _) in enumerate(parse.checks)
            )
            shown = " ".join(
                f"WHEN {n} THEN left({s}, 200)" for n, (_, s, _) in enumerate(parse.checks)
            )
            parse.add(_problem=f"CASE {problem} END")
            items += [
                "_problem",
                f"CASE WHEN _problem IS NOT NULL THEN CASE _problem {shown} END END AS _value",
            ]
        named = (f"v{n}::{type_} AS {name(column)}" for n, (column, type_) in enumerate(columns))
        return TableScan(
            reading=self.reading,
            cells=self.cells(),
            per_file={**per_file, **self.variables(own)},
            parse=f"SELECT {', '.join([*items, 'file AS _split', 'row AS _row'])} {parse.sql}",
            checks=[check for _, _, check in parse.checks],
            items=", ".join(named) or "true",
            empty=no_rows(columns),
        )

    def cells(self) -> list[str]:
        return []


def merged_profile(samples: Sequence[Sample]) -> Profile:
    profile = new_profile()
    for sample in samples:
        merge(profile, sample["profile"])
    return profile
