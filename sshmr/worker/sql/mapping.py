"""A map task: its splits become the rows of a table, and bad records are found or counted."""

from __future__ import annotations

import json
import os
import re
from typing import Callable, Iterable, Sequence

from sshmr.worker.errors import BadInput, Refusal
from sshmr.worker.inputs import SplitReader
from sshmr.worker.inputs.reader import LINES_LOCATED
from sshmr.worker.logs.zone import zone_for
from sshmr.worker.sql import engine, parquet
from sshmr.worker.sql.feed import USUAL_BLOCK_BYTES, Feed, LongRecord
from sshmr.worker.sql.model import (
    ONE_TASK,
    PARSED,
    RAW,
    UNSAMPLED,
    TableScan,
)
from sshmr.worker.sql.quoting import as_text
from sshmr.worker.sql.statements import BUFFERS, Runner, Written

_BAD_ROW = re.compile(r"sshmr-bad-row (\d+) (\d+) (\d+) (.*)", re.DOTALL)
_STOP = "error(concat_ws(' ', 'sshmr-bad-row', _split, _row, _problem, coalesce(_value, '')))"


class MapTask:
    def __init__(self, runner: Runner) -> None:
        self.runner, self._query, self._folder = runner, runner.query, runner.folder
        self.readers: list[SplitReader] = []
        self.stopped_early = False  # as for a LIMIT, the result does not depend on the rest
        self.reading: int | None = None  # which of them is at fault, if the input is

    def run(
        self,
        names: list[str],
        open_readers: Callable[[], list[SplitReader]],
        hosts: Sequence[str | None],
    ) -> list[Written]:
        """Each split has its table's name and its host. Only Parquet tables share a task."""
        longest, smaller_buffers = USUAL_BLOCK_BYTES, list(BUFFERS[1:])
        while True:
            try:
                return self._map(names, open_readers(), hosts, longest)
            except LongRecord as record:
                longest = 2 * record.size
            except engine.EngineError as error:
                if error.is_out_of_memory and "threads" in self._query:
                    raise Refusal("one DuckDB ran out of memory", **{ONE_TASK: "all"}) from None
                if not (error.is_out_of_memory and smaller_buffers):
                    raise error.as_failure() from None
                self.runner.buffers = smaller_buffers.pop(0)

    def _map(
        self,
        names: list[str],
        readers: list[SplitReader],
        hosts: Sequence[str | None],
        longest: int,
    ) -> list[Written]:
        name, tables = names[0], self._query["tables"]
        self.readers, table = readers, tables[name]
        statements = [
            statement
            for statement in self._query["stages"][0]["statements"]
            if name in statement["scans"] and name not in self._query["broadcast"]
        ]
        skips = bool(table["reading"]["format"].get("skip_bad")) and bool(table["checks"])
        script = self._per_file_variables(names, hosts)
        if not any(reader.copy for reader in readers):  # the prelude has the zone of uploads
            script += zone_for(table["parse"])
        source: Feed | parquet.Files
        blocks: Iterable[bytes] | None
        sources = {other: t["empty"] for other, t in tables.items()}
        if table["reading"]["kind"] == "parquet":
            source = parquet.Files(readers, names, self._folder, self._note_reading)
            raws = {one: source.rows_of(one, tables[one]["cells"]) for one in dict.fromkeys(names)}
            sources.update({n: _checked(tables[n], _parsed(tables[n], raws[n])) for n in raws})
            script += source.setup
            raw, blocks, reads = raws[name], None, 1
        else:
            numbered = skips or bool(table["per_file"])
            source = Feed(table, readers, numbered, longest, self._note_reading)
            self.runner.reads_a_pipe = True
            raw = source.sql if numbered else f"SELECT *, 0 AS file FROM ({source.sql})"
            blocks = source.blocks()
            reads = sum(statement["scans"][name] for statement in statements)
        parsed = _parsed(table, raw)
        if skips or reads > 1:
            script += f"CREATE TABLE {PARSED} AS {parsed};\n"
            parsed = f"FROM {PARSED}"
        if skips:
            script += _listing_of_bad_rows(table)
        sources[name] = _checked(table, parsed, skips)
        script += self.runner.copies(statements, sources)
        if not statements and not skips:  # the table is only read for the receipt
            script += f"SELECT count(*) FROM ({sources[name]});"
        extra = 0 if longest == USUAL_BLOCK_BYTES else 8 * longest
        try:
            written, rows = self.runner.run(script, blocks, extra)
        except engine.EngineError as error:
            if isinstance(source, parquet.Files):
                source.links.check()
            raise self._explain(error, table, source) from None
        if isinstance(source, Feed):
            self.stopped_early = source.stop()
            self._count_bad_rows(table, source, rows)
        else:
            source.finish({row["split"]: row["records"] for row in rows if "split" in row})
        return written

    def _per_file_variables(self, names: list[str], hosts: Sequence[str | None]) -> str:
        columns = "{name: 'VARCHAR', path: 'VARCHAR', host: 'VARCHAR'}"
        files = f"read_json('files.json', columns = {columns}, maximum_object_size = 100000)"
        script = "".join(
            f"SET VARIABLE {label} = (FROM {files} SELECT list(if(name = '{name}', {sql}, NULL)));"
            for name in dict.fromkeys(names)
            for label, sql in self._query["tables"][name]["per_file"].items()
        )
        with open(os.path.join(self._folder, "files.json"), "w", encoding="ascii") as listing:
            for name, reader, host in zip(names, self.readers, hosts) if script else ():
                path = as_text(reader.split["file"]["path"])
                print(json.dumps({"name": name, "path": path, "host": host}), file=listing)
        return script

    def _count_bad_rows(self, table: TableScan, feed: Feed, rows: list[engine.Row]) -> None:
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
            return error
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
        self.runner.on_progress()


def _parsed(table: TableScan, raw: str) -> str:
    return f"WITH {RAW} AS NOT MATERIALIZED ({raw}) {table['parse']}"


def _checked(table: TableScan, parsed: str, skips: bool = False) -> str:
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
