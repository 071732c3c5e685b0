"""Runs one task's share of a stage: a script of COPY statements, which write files."""

from __future__ import annotations

import json
import os
import re
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

from sshmr.worker.errors import BadInput, Refusal
from sshmr.worker.inputs import SplitReader, limits
from sshmr.worker.inputs.reader import LINES_LOCATED
from sshmr.worker.sql import engine, parquet
from sshmr.worker.sql.feed import USUAL_BLOCK_BYTES, Feed, LongRecord
from sshmr.worker.sql.model import (
    PARSED,
    PARTITION,
    RAW,
    UNSAMPLED,
    Import,
    Query,
    Statement,
    TableScan,
)
from sshmr.worker.sql.quoting import literal

_BAD_ROW = re.compile(r"sshmr-bad-row (\d+) (\d+) (\d+) (.*)", re.DOTALL)
_STOP = "error(concat_ws(' ', 'sshmr-bad-row', _split, _row, _problem, coalesce(_value, '')))"
# These would read a table twice, which a pipe does not allow.
_TWO_PASSES = "window_self_join, late_materialization, distinct_aggregate_rewrite"
_PIECES = "FORMAT parquet, WRITE_BLOOM_FILTER false, ROW_GROUP_SIZE 32768, RETURN_STATS"


class Written(NamedTuple):
    shuffle: str | None  # None: the task's part of the result
    partition: int
    path: str
    records: int


class Task:
    def __init__(
        self, query: Query, folder: str, memory: int, on_progress: Callable[[], None]
    ) -> None:
        """The small tables' files are expected in `folder`."""
        self._query, self._folder, self._memory = query, folder, memory
        self._on_progress = on_progress
        self.readers: list[SplitReader] = []
        self.stopped_early = False  # as for a LIMIT, the result does not depend on the rest
        self.reading: int | None = None  # which of them is at fault, if the input is

    def reduce(self, stage: int, pieces: Mapping[str, list[str]], is_first: bool) -> list[Written]:
        """`pieces` are files in the folder. `is_first`: the task has partition 0."""
        work = self._query["stages"][stage]
        statements = [one for one in work["statements"] if is_first or not one["single"]]
        sources = {
            name: _imported(how, pieces.get(name, [])) for name, how in work["imports"].items()
        }
        if not statements:
            return []
        try:
            rows = self._run(self._copies(statements, sources), self._memory)
        except engine.EngineError as error:
            raise error.as_failure() from None
        return self._written(statements, rows)

    def map(
        self, name: str, open_readers: Callable[[], list[SplitReader]], hosts: Sequence[str | None]
    ) -> list[Written]:
        try:
            return self._map(name, open_readers(), hosts, USUAL_BLOCK_BYTES)
        except LongRecord:
            return self._map(name, open_readers(), hosts, 2 * limits.LINE_BYTES)

    def _map(
        self, name: str, readers: list[SplitReader], hosts: Sequence[str | None], longest: int
    ) -> list[Written]:
        self.readers, table = readers, self._query["tables"][name]
        statements = [
            statement
            for statement in self._query["stages"][0]["statements"]
            if name in statement["scans"] and name not in self._query["broadcast"]
        ]
        skips = bool(table["reading"]["format"].get("skip_bad")) and bool(table["checks"])
        script = self._per_file_variables(table, hosts)
        source: Feed | parquet.Files
        blocks: Iterable[bytes]
        if table["reading"]["kind"] == "parquet":
            source = parquet.Files(readers, self._folder, table["cells"], self._note_reading)
            script += source.setup
            raw, blocks, reads = source.sql, (), 1
        else:
            numbered = skips or bool(table["per_file"])
            source = Feed(table, readers, numbered, longest, self._note_reading)
            script += f"SET disabled_optimizers = '{_TWO_PASSES}';"
            raw = source.sql if numbered else f"SELECT *, 0 AS file FROM ({source.sql})"
            blocks = source.blocks()
            reads = sum(statement["scans"][name] for statement in statements)
        parsed = f"WITH {RAW} AS NOT MATERIALIZED ({raw}) {table['parse']}"
        if skips or reads > 1:
            script += f"CREATE TABLE {PARSED} AS {parsed};\n"
            parsed = f"FROM {PARSED}"
        if skips:
            script += _listing_of_bad_rows(table)
        sources = {other: t["empty"] for other, t in self._query["tables"].items()}
        sources[name] = _checked(table, parsed, skips)
        script += self._copies(statements, sources)
        if not statements and not skips:  # the table is only read for the receipt
            script += f"SELECT count(*) FROM ({sources[name]});"
        extra = 0 if longest == USUAL_BLOCK_BYTES else 8 * longest
        try:
            rows = self._run(script, self._memory + extra, blocks)
        except engine.EngineError as error:
            raise self._explain(error, table, source) from None
        if isinstance(source, Feed):
            self.stopped_early = source.stop()
            self._count_bad_rows(table, source, rows)
        else:
            source.finish({row["split"]: row["records"] for row in rows if "split" in row})
        return self._written(statements, rows)

    def _run(self, script: str, memory: int, stdin: Iterable[bytes] = ()) -> list[dict[str, Any]]:
        script = f"{self._query['prelude']}\n{script}"
        return engine.run(script, self._folder, memory, stdin, self._on_progress)

    def _per_file_variables(self, table: TableScan, hosts: Sequence[str | None]) -> str:
        if not table["per_file"]:
            return ""
        with open(os.path.join(self._folder, "files.json"), "w", encoding="ascii") as listing:
            for reader, host in zip(self.readers, hosts):
                file = reader.split["file"]
                path = os.fsencode(file["path"]).decode("utf-8", "backslashreplace")
                entry = {"path": path, "host": host, "modified": file["mtime_ns"] // 1000}
                print(json.dumps(entry), file=listing)
        columns = "{path: 'VARCHAR', host: 'VARCHAR', modified: 'BIGINT'}"
        files = f"read_json('files.json', columns = {columns}, maximum_object_size = 100000)"
        return "".join(
            f"SET VARIABLE {variable} = (SELECT list({value}) FROM {files});\n"
            for variable, value in table["per_file"].items()
        )

    def _copies(self, statements: Sequence[Statement], sources: Mapping[str, str]) -> str:
        small = self._query["broadcast"]
        sources = {**sources, **{n: _imported(how, how["files"]) for n, how in small.items()}}
        script = ""
        for index, statement in enumerate(statements):
            steps = [*sources.items(), *statement["steps"]]
            named = ",\n".join(f"{name} AS NOT MATERIALIZED ({sql})" for name, sql in steps)
            options = f"{self._query['copy_options']}, RETURN_FILES"
            if statement["shuffle"]:
                options = _PIECES
                if statement["keys"]:
                    options += f", PARTITION_BY {PARTITION}, OVERWRITE"
            query = f"WITH {named}\n{statement['query']}" if steps else statement["query"]
            script += f"COPY ({query}) TO 'out{index}' ({options});\n"
        return script

    def _written(
        self, statements: Sequence[Statement], rows: list[dict[str, Any]]
    ) -> list[Written]:
        written = []
        for row in rows:
            if "Files" in row:
                path = os.path.join(self._folder, row["Files"][0])
                written.append(Written(None, 0, path, int(row["Count"])))
            elif "filename" in row and int(row["count"]):
                found = re.match(r"out(\d+)(?:/\w+=(\d+))?", row["filename"])
                assert found
                shuffle = statements[int(found[1])]["shuffle"]
                path = os.path.join(self._folder, row["filename"])
                written.append(Written(shuffle, int(found[2] or 0), path, int(row["count"])))
        return written

    def _count_bad_rows(self, table: TableScan, feed: Feed, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            if "bad" in row:
                reader = self.readers[row["_split"] - 1]
                reader.skipped["bad_records"] += row["bad"]
                reader.records -= row["bad"]
                reader.bad_records += [
                    (feed.locate(number)[1], table["checks"][problem]["message"])
                    for number, problem in row["first"]
                ]
                reader.bad_records[:] = sorted(reader.bad_records)[:LINES_LOCATED]

    def _explain(
        self, error: engine.EngineError, table: TableScan, source: Feed | parquet.Files
    ) -> Exception:
        found = _BAD_ROW.fullmatch(error.message)
        if not found:
            return error.as_failure()
        split, row, problem = map(int, found.groups()[:3])
        if isinstance(source, Feed):
            reader, line = source.locate(row)
            place = reader.name_line(line)
        else:
            reader, place = self.readers[split - 1], f"row {row:,}"
        check = table["checks"][problem]
        details = {"input": f"{reader.split['file']['path']}, {place}", "found": repr(found[4])}
        if check["column"] is not None:
            details[UNSAMPLED] = check["column"] or "one that is new"
        self.reading = self.readers.index(reader)
        # The file is not at fault for a small sample, so --allow-partial must not skip it.
        kind = BadInput if check["column"] is None else Refusal
        return kind(check["message"], **details, next=check["fix"])

    def _note_reading(self, index: int) -> None:
        self.reading = index
        self._on_progress()


def _imported(how: Import, files: Sequence[str]) -> str:
    if not files:
        return how["empty"]
    return f"SELECT {how['items']} FROM read_parquet([{', '.join(map(literal, files))}])"


def _checked(table: TableScan, parsed: str, skips: bool) -> str:
    """OFFSET keeps the query's own filters from hiding a bad row."""
    if not table["checks"]:
        return f"SELECT {table['items']} FROM ({parsed})"
    good = "_problem IS NULL" if skips else f"CASE WHEN _problem IS NULL THEN true ELSE {_STOP} END"
    return f"SELECT {table['items']} FROM ({parsed} OFFSET 0) WHERE {good} OFFSET 0"


def _listing_of_bad_rows(table: TableScan) -> str:
    """A value that only proves the sample too small is never skipped."""
    script = ""
    if fatal := [str(n) for n, check in enumerate(table["checks"]) if check["column"] is not None]:
        script = f"SELECT {_STOP} FROM {PARSED} WHERE _problem IN ({', '.join(fatal)});\n"
    first = f"arg_min([_row, _problem], _row, {LINES_LOCATED})"
    return script + (
        f"SELECT _split, count(*) AS bad, {first} AS first FROM {PARSED} "
        "WHERE _problem IS NOT NULL GROUP BY ALL;\n"
    )
