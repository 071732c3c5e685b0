"""A compiled query, as the coordinator sends it to the tasks. It holds only JSON values.

Plans that the second release stored lack the optional fields.
"""

from __future__ import annotations

from typing import Any, TypedDict

from sshmr.worker.inputs import InputFormat

PARTITION = "_partition"  # the last column of a statement that shuffles by hash
RAW = "_raw"  # a map's input as DuckDB gets it: `file`, `row`, and `line` or the cells
PARSED = "_parsed"  # the table's columns, with `_split`, `_row` and `_problem`
FORMULAS = "_formulas"  # a sequence that counts the cells which a CSV result quotes as formulas
ONE_TASK = "threads"  # the detail of a failure that several tasks might not have met
UNSAMPLED = "column"  # the detail of a failure that a larger sample would have prevented


class _EarlierReading(TypedDict, total=False):
    dialect: Any  # in plans of the second release


class Reading(_EarlierReading):
    """How a table's files become records."""

    kind: str  # as in `InputTable`, such as "csv", "syslog" or plain "lines"
    format: InputFormat
    names: list[str] | None  # that the query gives a CSV's first columns, or uses of a log's


class Check(TypedDict):
    """One thing that can be wrong with a record."""

    message: str
    fix: str
    column: str | None  # whose type or presence was inferred from a sample that proves too small


class TableScan(TypedDict):
    reading: Reading
    cells: list[str]  # a CSV's columns as DuckDB gets them; for Parquet, a typed NULL for each
    per_file: dict[str, str]  # variables: lists of an expression over `path` and `host`
    parse: str  # PARSED, from RAW
    checks: list[Check]  # by the value of `_problem`
    items: str  # the select list that gives the table from PARSED
    empty: str  # the table without rows


class _LaterImport(TypedDict, total=False):
    is_copied: bool  # every partition has all the rows
    note: str


class Import(_LaterImport):
    """Rows that arrive as Parquet files."""

    items: str  # the select list that restores their names and types
    keys: str  # by which they were shuffled, if they were
    empty: str


class SmallTable(Import):
    files: list[str]  # among the job's


class _LaterStatement(TypedDict, total=False):
    copies: int  # of its rows, one for each partition
    notes: dict[str, str]  # for --explain, by step or shuffle
    is_ordered: bool  # the planner has put its joins in order


class Statement(_LaterStatement):
    steps: list[tuple[str, str]]  # common table expressions
    query: str
    scans: dict[str, int]  # how often it reads each table
    shuffle: str | None  # what its rows are called after the shuffle; None: they are the result
    keys: list[str]  # with none, all rows go to partition 0
    columns: list[str]
    single: bool  # only the task that has partition 0 runs it


class SqlStage(TypedDict):
    partitions: int  # of the shuffle before it
    imports: dict[str, Import]
    statements: list[Statement]
    carried: list[str]  # shuffled rows that a later stage needs


class _LaterQuery(TypedDict, total=False):
    threads: int  # with these, one map reads all the tables


class Query(_LaterQuery):
    prelude: str  # sets the job's time and time zone
    tables: dict[str, TableScan]
    table_starts: list[tuple[int, str]]  # each table's first file in the plan
    hostless: list[tuple[int, int]]  # stretches of the plan's files that are shared or uploaded
    broadcast: dict[str, SmallTable]
    stages: list[SqlStage]
    copy_options: str  # how parts are written
    header: str  # starts each part
