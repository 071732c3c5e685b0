"""Runs a stage's statements, each as a COPY that writes pieces or a part into the task's folder."""

from __future__ import annotations

import os
import re
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence

from sshmr.worker.sql import engine
from sshmr.worker.sql.model import FORMULAS, PARTITION, Import, Query, Statement
from sshmr.worker.sql.quoting import literal

_PIECES = "FORMAT parquet, WRITE_BLOOM_FILTER false, RETURN_STATS"
# These would read a table twice, or take it for small, since they cannot tell its size.
_NOT_FOR_PIPES = (
    "window_self_join, late_materialization, distinct_aggregate_rewrite, build_side_probe_side"
)
# DuckDB reserves blocks for each column of each operator, mostly unused, and cannot spill those.
_USUAL_COLUMNS, _COLUMN_BYTES = 100, 512 << 10


class Buffers(NamedTuple):
    """How many rows DuckDB holds while it writes pieces. It cannot spill these."""

    row_group: int
    before_flush: int


# Quickest first. Wide rows need small row groups, and a small --memory early flushes too.
BUFFERS = (Buffers(32_768, 524_288), Buffers(2048, 524_288), Buffers(2048, 32_768))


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
        self.buffers = BUFFERS[0]
        self.reads_a_pipe = False
        self.formulas = 0  # in what the scripts that succeeded wrote
        self._threads = query.get("threads", 1)
        self._memory = self._threads * memory + _COLUMN_BYTES * max(
            0, _widest(query) - _USUAL_COLUMNS
        )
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
            script += self.copy(
                query, statement["shuffle"], bool(statement["keys"]), statement.get("copies", 1)
            )
        return script

    def copy(
        self, query: str, shuffle: str | None, is_partitioned: bool = False, copies: int = 1
    ) -> str:
        pieces = f"{_PIECES}, ROW_GROUP_SIZE {self.buffers.row_group}"
        options = pieces if shuffle else f"{self.query['copy_options']}, RETURN_FILES"
        if is_partitioned:
            options += f", PARTITION_BY {PARTITION}"
        self._shuffles.append((shuffle, copies))
        return f"COPY ({query}) TO 'out{len(self._shuffles) - 1}' ({options});\n"

    def run(
        self, script: str, records: Iterable[bytes] | None = None, more_memory: int = 0
    ) -> tuple[list[Written], list[engine.Row]]:
        """The files that the script wrote, and all the rows that it printed."""
        flush = f"SET partitioned_write_flush_threshold = {self.buffers.before_flush};"
        if FORMULAS in script:
            count = f"SELECT nextval('{FORMULAS}') - 1 AS formulas;"
            script = f"CREATE SEQUENCE {FORMULAS};\n{script}{count}"
        script = f"{self.query['prelude']}{flush}\n{script}"
        rows = engine.run(
            script,
            self.folder,
            self._memory + more_memory,
            records,
            self.on_progress,
            self._threads,
        )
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
                path = os.path.join(self.folder, row["filename"])
                written += (
                    Written(shuffle, first + n, path, int(row["count"])) for n in range(copies)
                )
        return written, rows


def _widest(query: Query) -> int:
    """The most columns that the query reads from one table, or writes in one statement."""
    read = (table["items"].count(" AS ") for table in query["tables"].values())
    written = (len(one["columns"]) for stage in query["stages"] for one in stage["statements"])
    return max([*read, *written], default=0)


def imported(how: Import, files: Sequence[str]) -> str:
    return f"SELECT {how['items']} FROM {parquet_files(files)}" if files else how["empty"]


def parquet_files(files: Sequence[str]) -> str:
    return f"read_parquet([{', '.join(map(literal, files))}])"
