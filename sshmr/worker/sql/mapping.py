"""A map task: its splits become the rows of a table, and bad records are found or counted."""

from __future__ import annotations

import json
import os
import re
from typing import Callable, Sequence

from sshmr.worker.errors import BadInput, Refusal
from sshmr.worker.inputs import SplitReader
from sshmr.worker.inputs.reader import LINES_LOCATED
from sshmr.worker.logs.zone import zone_for
from sshmr.worker.sql import engine, parquet
from sshmr.worker.sql.model import ONE_TASK, PARSED, RAW, UNSAMPLED, TableScan
from sshmr.worker.sql.quoting import as_text
from sshmr.worker.sql.records import USUAL_BLOCK_BYTES, Feed, LongRecord, skips_bad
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
                self.readers = open_readers()
                return self._map(names, hosts, longest)
            except LongRecord as record:
                longest = 2 * record.args[0]
            except engine.EngineError as error:
                if error.is_out_of_memory and "threads" in self._query:
                    raise Refusal("one DuckDB ran out of memory", **{ONE_TASK: "all"}) from None
                if not (error.is_out_of_memory and smaller_buffers):
                    raise error.as_failure() from None
                self.runner.row_group, self.runner.held_rows = smaller_buffers.pop(0)

    def _map(self, names: list[str], hosts: Sequence[str | None], longest: int) -> list[Written]:
        name, tables, readers = names[0], self._query["tables"], self.readers
        table, skips = tables[name], skips_bad(tables[name])
        statements = [
            statement
            for statement in self._query["stages"][0]["statements"]
            if name in statement["scans"] and name not in self._query["broadcast"]
        ]
        source: Feed | parquet.Files
        if table["reading"]["kind"] == "parquet":
            source, blocks = parquet.Files(readers, names, self._folder, self._note_reading), None
        else:
            source = Feed(table, readers, longest, self._note_reading)
            blocks, self.runner.reads_a_pipe = source.blocks(), True
        raw = {n: source.rows_of(n, tables[n]) for n in dict.fromkeys(names)}
        parsed = {n: f"WITH {RAW} AS NOT MATERIALIZED ({raw[n]}) {tables[n]['parse']}" for n in raw}
        script = self._per_file_variables(names, hosts) + source.setup
        if not any(reader.copy for reader in readers):  # the prelude has the zone of uploads
            script += zone_for(table["parse"])
        if skips or (blocks and sum(statement["scans"][name] for statement in statements) > 1):
            script += f"CREATE TABLE {PARSED} AS {parsed[name]};\n"
            parsed[name] = f"FROM {PARSED}"
        if skips:
            script += _listing_of_bad_rows(table)
        sources = {n: _checked(one, parsed.get(n)) for n, one in tables.items()}
        script += self.runner.copies(statements, sources)
        if not statements and not skips:  # the table is only read for the receipt
            script += f"SELECT count(*) FROM ({sources[name]});"
        extra = 0 if longest == USUAL_BLOCK_BYTES else 8 * longest
        try:
            written, printed = self.runner.run(script, blocks, extra)
        except engine.EngineError as error:
            if isinstance(source, parquet.Files):
                source.links.check()
            raise self._explain(error, table, source) from None
        self.stopped_early = source.finish(printed)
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

    def _explain(
        self, error: engine.EngineError, table: TableScan, source: Feed | parquet.Files
    ) -> Exception:
        found = _BAD_ROW.fullmatch(error.message)
        if damaged := re.search(r'Failed to read file "(\d+)\.parquet": (.*)', error.message):
            self.reading = int(damaged[1]) - 1
            return parquet.unreadable(self.readers[self.reading].split, damaged[2])
        if not found:
            return error
        split, row, problem = map(int, found.groups()[:3])
        reader, place = source.locate(split, row)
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


def _checked(table: TableScan, parsed: str | None) -> str:
    """Returns the table's good rows. OFFSET keeps the query's own filters from hiding a bad one."""
    if not parsed:
        return table["empty"]
    if not table["checks"]:
        return f"SELECT {table['items']} FROM ({parsed})"
    stops = f"CASE WHEN _problem IS NULL THEN true ELSE {_STOP} END"
    good = "_problem IS NULL" if skips_bad(table) else stops
    return f"SELECT {table['items']} FROM ({parsed} OFFSET 0) WHERE {good} OFFSET 0"


def _listing_of_bad_rows(table: TableScan) -> str:
    """Returns SQL that prints them. One that only proves the sample too small stops the task."""
    script = ""
    if fatal := [str(n) for n, check in enumerate(table["checks"]) if check["column"] is not None]:
        script = f"SELECT {_STOP} FROM {PARSED} WHERE _problem IN ({', '.join(fatal)});\n"
    first = f"arg_min([_row, _problem], _row, {LINES_LOCATED})"
    return script + (
        f"SELECT _split, count(*) AS bad, {first} AS first FROM {PARSED} "
        "WHERE _problem IS NOT NULL GROUP BY ALL;\n"
    )
