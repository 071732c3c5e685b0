"""Runs a stage's statements, each as a COPY that writes pieces or a part into the task's folder."""

from __future__ import annotations

import os
import re
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

from sshmr.worker.sql import engine
from sshmr.worker.sql.model import FORMULAS, PARTITION, Import, Query, SqlStage, Statement
from sshmr.worker.sql.quoting import literal

_PIECES = "FORMAT parquet, WRITE_BLOOM_FILTER false, RETURN_STATS"
# These would read a table twice, or take it for small, since they cannot tell its size.
_NOT_FOR_PIPES = (
    "window_self_join, late_materialization, distinct_aggregate_rewrite, build_side_probe_side"
)
# DuckDB reserves blocks for each column of each operator, mostly unused, and cannot spill those.
_USUAL_COLUMNS, _COLUMN_BYTES = 100, 512 << 10
# The rows in a piece's row group, and those held before a flush, which DuckDB cannot spill either.
# Quickest first. Wide rows need small row groups, and a small --memory early flushes too.
BUFFERS = ((32_768, 524_288), (2048, 524_288), (2048, 32_768))
SLICES = (1, 4, 16, 64)  # of each partition, tried in turn


class Written(NamedTuple):
    shuffle: str | None  # None: the task's part of the result
    partition: int
    path: str
    records: int


class Runner:
    def __init__(
        self, query: Query, folder: str, memory: int, on_progress: Callable[[], None]
    ) -> None:
        """The small tables' files are expected in `folder`."""
        self.query, self.folder, self.on_progress = query, folder, on_progress
        self.row_group, self.held_rows = BUFFERS[0]
        self.reads_a_pipe = False
        self.formulas = 0  # in what the scripts that succeeded wrote
        self._threads = query.get("threads", 1)
        read = (table["items"].count(" AS ") for table in query["tables"].values())
        written = (len(one["columns"]) for stage in query["stages"] for one in stage["statements"])
        unusual_columns = max([_USUAL_COLUMNS, *read, *written]) - _USUAL_COLUMNS
        self._memory = self._threads * memory + _COLUMN_BYTES * unusual_columns
        self._shuffles: list[tuple[str | None, int]] = []  # of each COPY so far, with its copies

    def copies(self, statements: Sequence[Statement], sources: Mapping[str, str]) -> str:
        """`sources` has the SQL of the tables or the shuffled rows that the statements read."""
        small = self.query["broadcast"]
        sources = {**sources, **{n: imported(how, how["files"]) for n, how in small.items()}}
        script = ""
        for statement in statements:
            steps = [*sources.items(), *statement["steps"]]
            named = ",\n".join(f"{name} AS NOT MATERIALIZED ({sql})" for name, sql in steps)
            query = f"WITH {named}\n{statement['query']}" if steps else statement["query"]
            disabled = "join_order, " * statement.get("is_ordered", False)
            script += f"SET disabled_optimizers = '{disabled}{_NOT_FOR_PIPES * self.reads_a_pipe}';"
            shuffle, copies = statement["shuffle"], statement.get("copies", 1)
            script += self.copy(query, shuffle, bool(statement["keys"]), copies)
        return script

    def copy(
        self, query: str, shuffle: str | None, is_partitioned: bool = False, copies: int = 1
    ) -> str:
        pieces = f"{_PIECES}, ROW_GROUP_SIZE {self.row_group}"
        options = pieces if shuffle else f"{self.query['copy_options']}, RETURN_FILES"
        if is_partitioned:
            options += f", PARTITION_BY {PARTITION}"
        self._shuffles.append((shuffle, copies))
        return f"COPY ({query}) TO 'out{len(self._shuffles) - 1}' ({options});\n"

    def run(
        self, script: str, records: Iterable[bytes] | None = None, more_memory: int = 0
    ) -> tuple[list[Written], list[engine.Row]]:
        """Returns the files that the script wrote, and all the rows that it printed."""
        flush = f"SET partitioned_write_flush_threshold = {self.held_rows};"
        if FORMULAS in script:
            count = f"SELECT nextval('{FORMULAS}') - 1 AS formulas;"
            script = f"CREATE SEQUENCE {FORMULAS};\n{script}{count}"
        script, memory = f"{self.query['prelude']}{flush}\n{script}", self._memory + more_memory
        rows = engine.run(script, self.folder, memory, records, self.on_progress, self._threads)
        written = []
        for row in rows:
            self.formulas += row.get("formulas", 0)
            if "Files" in row:
                path = os.path.join(self.folder, row["Files"][0])
                written.append(Written(None, 0, path, int(row["Count"])))
            elif "filename" in row and int(row["count"]):
                found = re.match(r"out(\d+)(?:/\w+=(\d+))?", row["filename"])
                assert found
                (shuffle, copies), first = self._shuffles[int(found[1])], int(found[2] or 0)
                path, held = os.path.join(self.folder, row["filename"]), int(row["count"])
                written += (Written(shuffle, first + n, path, held) for n in range(copies))
        return written, rows


def imported(how: Import, files: Sequence[str]) -> str:
    return f"SELECT {how['items']} FROM {parquet_files(files)}" if files else how["empty"]


def parquet_files(files: Sequence[str]) -> str:
    return f"read_parquet([{', '.join(map(literal, files))}])"


def reduce(
    runner: Runner, stage: SqlStage, partitions: list[int], pieces: Sequence[Written]
) -> list[Written]:
    """Runs the stage on its partitions all at once or, where that exceeds the memory, in slices.

    DuckDB spills groups, joins and sorts to disk, but not the states of lists and exact quantiles.
    """

    def run(statements: list[Statement], batches: list[Sequence[Written]], n: int) -> list[Written]:
        each = (part for batch in batches for part in _slices(stage, batch, n, runner.folder))
        script = "".join(runner.copies(statements, sources) for sources in each)
        return runner.run(script)[0] if script else []

    single = [one for one in stage["statements"] if one["single"] and 0 in partitions]
    spread = [one for one in stage["statements"] if not one["single"]]
    apart = [[piece for piece in pieces if piece.partition == p] for p in partitions]
    left, slices = list(SLICES[len(apart) == 1 :] if spread else ()), 0
    while True:
        try:
            if not slices:
                return run(single + spread, [pieces], 1)
            return run(single, [pieces], 1) + _as_one_part(runner, run(spread, [*apart], slices))
        except engine.EngineError as error:
            if not (error.is_out_of_memory and left):
                raise error.as_failure() from None
            slices = left.pop(0)


def _slices(
    stage: SqlStage, pieces: Sequence[Written], count: int, folder: str
) -> Iterator[dict[str, str]]:
    """Yields the SQL of the shuffled rows, by their names, for each of so many slices."""
    firsts = {piece.shuffle: piece.partition for piece in pieces}
    for index in range(count):
        sources = {}
        for name, how in stage["imports"].items():
            own = [piece for piece in pieces if piece.shuffle == name]
            own = [p for p in own if p.partition == firsts[name]] if how.get("is_copied") else own
            sources[name] = rows = imported(how, [os.path.relpath(p.path, folder) for p in own])
            if count > 1 and how["keys"]:
                sources[name] = f"FROM ({rows}) WHERE hash({how['keys']}, 1) % {count} = {index}"
            elif index and not how.get("is_copied"):
                sources[name] = how["empty"]
        yield sources


def _as_one_part(runner: Runner, written: list[Written]) -> list[Written]:
    """Joins Parquet parts into one, since unlike text they cannot simply follow each other."""
    if not written or written[0].shuffle or "parquet" not in runner.query["copy_options"]:
        return written
    files = parquet_files([os.path.basename(part.path) for part in written])
    return runner.run(runner.copy(f"FROM {files}", None))[0]
