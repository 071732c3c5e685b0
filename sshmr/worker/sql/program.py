"""The program `sql`: a stage's files become a shuffle's pieces, and pieces become files again."""

from __future__ import annotations

import json
import os
import re
import shutil
from bisect import bisect_right
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any, Callable, Iterator, Mapping, Sequence, cast

from sshmr.worker.errors import BadInput, Refusal
from sshmr.worker.host.storage import chunks_of, digest_of
from sshmr.worker.inputs import InputFile, InputFormat, Split, SplitReader
from sshmr.worker.inputs.model import ReadNotes
from sshmr.worker.inputs.reader import LINES_LOCATED
from sshmr.worker.logs.zone import local_periods, local_zone, needs_zone, zone_macro
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.pieces import OutputWriter, read_bytes
from sshmr.worker.shuffle.runs import Run
from sshmr.worker.spec import TaskSplit
from sshmr.worker.sql import engine, parquet, records
from sshmr.worker.sql.download import Clock, clock_of, open_reader, packed
from sshmr.worker.sql.model import ONE_TASK, PARSED, RAW, UNSAMPLED, Query, Reading, TableScan
from sshmr.worker.sql.quoting import as_text
from sshmr.worker.sql.records import USUAL_BLOCK_BYTES, Feed, LongRecord, skips_bad
from sshmr.worker.sql.statements import BUFFERS, Runner, Written, reduce
from sshmr.worker.task.environment import task_folder
from sshmr.worker.task.program import Destination, JobShape, Program
from sshmr.worker.task.report import Figures, Report

_BAD_ROW = re.compile(r"sshmr-bad-row (\d+) (\d+) (\d+) (.*)", re.DOTALL)
_STOP = "error(concat_ws(' ', 'sshmr-bad-row', _split, _row, _problem, coalesce(_value, '')))"


class SqlProgram(Program):
    settings: Query
    runs_an_engine = True
    _map_task: MapTask | None = None

    def shape(self) -> JobShape:
        """The host is being prepared, so DuckDB can start while the query is planned."""
        self.context.keeps_slot = True
        with suppress(OSError, Refusal):  # a task will say why
            engine.Engine.idle.append(engine.Engine.take(has_files=True))
        return super().shape()

    def map(self, splits: list[TaskSplit], output: Destination) -> Report:
        written, figures = self.run_splits(splits)
        return {**self._store(written, [], output), **figures}

    def cache_key(self, splits: list[TaskSplit]) -> object:
        """Leaves out the numbers of the files, which change from run to run."""
        unnumbered = {**self.settings, "table_starts": None, "hostless": None}
        table = self._tables_of(splits)[0]
        zone = _zone_macro(self.settings["tables"][table], [split["split"] for split in splits])
        return unnumbered, table, list(map(self._host_of, splits)), zone

    def reduce(
        self, stage: int, partitions: list[int], runs: Sequence[Run], output: Destination
    ) -> Report:
        pieces = []
        for number, run in enumerate(runs):
            chunks = read_bytes(run)
            shuffle, partition = next(chunks).decode().split()
            with open(os.path.join(self.context.scratch, f"in{number}.parquet"), "xb") as file:
                file.writelines(self.context.stepping(chunks))
            pieces.append(Written(shuffle, int(partition), file.name, run.records))
        work = self.settings["stages"][stage]
        carried = [piece for piece in pieces if piece.shuffle in work["carried"]]
        return self._store(reduce(self._runner, work, partitions, pieces), carried, output)

    def _store(self, written: list[Written], carried: list[Written], output: Destination) -> Report:
        if output.partitioning is None:
            produced = self._write_part(written, output.path)
            return Report(produced=produced, formulas=self._runner.formulas)
        writer = OutputWriter(output.path)
        for piece in chain(carried, written):
            label, chunks = f"{piece.shuffle} {piece.partition}".encode(), self.chunks(piece.path)
            writer.add_bytes(piece.partition, chain([label], chunks), piece.records)
        emitted = sum(piece.records for piece in written)
        return Report(produced=writer.finish(), emitted=emitted, heavy={})

    def _write_part(self, written: list[Written], path: str) -> tuple[int, int, str]:
        header = self.settings["header"].encode()
        if len(written) == 1 and not header:
            shutil.move(written[0].path, path)
        else:
            with open(path, "xb") as part:
                part.write(header)
                part.writelines(chain.from_iterable(self.chunks(one.path) for one in written))
        digest = digest_of(self.chunks(path))
        return sum(one.records for one in written), os.path.getsize(path), digest

    def chunks(self, path: str) -> Iterator[bytes]:
        with open(path, "rb") as file:
            yield from self.context.stepping(chunks_of(file))

    @cached_property
    def _runner(self) -> Runner:
        context, query = self.context, self.settings
        context.keeps_slot = True
        for name in {name for table in query["broadcast"].values() for name in table["files"]}:
            os.symlink(context.workspace.path("uploads", name), os.path.join(context.scratch, name))
        return Runner(query, context.scratch, context.job["memory"], self._note_progress)

    def _note_progress(self) -> None:
        self.context.steps += 1
        # Summing at every block would take quadratic time over many small files.
        readers = self._map_task.readers if self._map_task else []
        if readers and self.context.steps % max(1, len(readers) // 16) == 0:
            self.context.done = sum(reader.bytes_read for reader in readers)

    def _tables_of(self, splits: list[TaskSplit]) -> list[str]:
        """Returns each split's table. A task has no split if --allow-partial skipped them all."""
        starts, names = zip(*self.settings["table_starts"])
        own = [names[bisect_right(starts, split["file"]) - 1] for split in splits]
        return own or list(self.settings["tables"])[:1]

    def _host_of(self, split: TaskSplit) -> str | None:
        has_none = any(start <= split["file"] < end for start, end in self.settings["hostless"])
        download = split["split"].get("download")
        return None if has_none else download["host"] if download else self.context.job["host"]

    def run_splits(self, splits: list[TaskSplit]) -> tuple[list[Written], Figures]:
        task = self._map_task = MapTask(self._runner)
        names, hosts = self._tables_of(splits), list(map(self._host_of, splits))
        reading = self.settings["tables"][names[0]]["reading"]

        def reader_of(split: TaskSplit) -> SplitReader:
            copy = split["copy"] and self.context.workspace.path(split["copy"])
            return open_reader(_migrated(split["split"], reading), reading["format"], copy)

        try:
            written = task.run(names, lambda: list(map(reader_of, splits)), hosts)
        except BadInput as failure:
            if task.reading is not None:
                failure.culprit["file"] = splits[task.reading]["file"]
            raise
        notes = ReadNotes(skipped={}, bad_records=[], doubts=[], lines=[])
        figures = Figures(read=[], read_notes=notes)
        for index, (split, reader) in enumerate(zip(splits, task.readers)):
            reader.add_to(notes, index)
            figures["read"].append((split["file"], reader.bytes_read, reader.records))
        if task.stopped_early:
            figures["stopped_early"] = True
        return written, figures


def _zone_macro(table: TableScan, splits: Sequence[Split]) -> str:
    if not needs_zone(table["parse"]):  # so the search for the zone's changes is spared
        return ""
    return zone_macro(clock["periods"] if (clock := clock_of(splits)) else ())


def _migrated(split: Split, reading: Mapping[str, Any]) -> Split:
    """The second release planned some CSV tables as lines, with their options in a `dialect`."""
    if not (dialect := reading.get("dialect")):
        return split
    options = {**reading["format"], **dialect, "name": "csv"}
    options["delimiter"] = dialect["delimiter"] or None
    options["header_line"] = None if dialect["header"] else 0
    options["given_names"] = len(reading["names"] or ())
    return {**split, "format": cast(InputFormat, options)}


def export_pieces(
    context: Context, name: str, query: Query, splits: list[TaskSplit], most: int
) -> tuple[list[tuple[str, int, bytes]] | None, Figures]:
    """Runs a map for the planner. Returns its pieces, unless they have more than `most` bytes."""
    with task_folder(context, name):
        program = SqlProgram(context, query)
        written, figures = program.run_splits(splits)
        if sum(os.path.getsize(one.path) for one in written) > most:
            return None, figures
        pieces = [(str(p.shuffle), p.records, b"".join(program.chunks(p.path))) for p in written]
        return pieces, figures


def send_records(context: Context, files: list[tuple[Reading, InputFile]]) -> Clock:
    """Streams the downloads of the files, each chunk behind its file's number."""
    context.keeps_slot = True
    for number, (reading, file) in enumerate(files):
        reader = SplitReader(Split(file=file, start=0, end=file["size"]), reading["format"])
        is_parquet = reading["kind"] == "parquet"
        chunks = (
            reader.stored_bytes() if is_parquet else packed(reader, records.blocks(reader, reading))
        )
        for chunk in filter(None, context.stepping(chunks)):
            context.send((number, chunk))
    return Clock(zone=local_zone(), periods=local_periods())


class MapTask:
    """Turns its splits into the rows of a table, and finds or counts bad records."""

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
        # The prelude has the zone of uploads.
        if not any(reader.copy and "download" not in reader.split for reader in readers):
            script += _zone_macro(table, [reader.split for reader in readers])
        if skips or (blocks and sum(statement["scans"][name] for statement in statements) > 1):
            script += f"CREATE TABLE {PARSED} AS {parsed[name]};\n"
            parsed[name] = f"FROM {PARSED}"
        if skips:  # bad rows are printed, but one that proves the sample too small stops the task
            checks = enumerate(table["checks"])
            if fatal := ", ".join(str(n) for n, check in checks if check["column"] is not None):
                script += f"SELECT {_STOP} FROM {PARSED} WHERE _problem IN ({fatal});\n"
            first = f"arg_min([_row, _problem], _row, {LINES_LOCATED})"
            script += f"SELECT _split, count(*) AS bad, {first} AS first FROM {PARSED} "
            script += "WHERE _problem IS NOT NULL GROUP BY ALL;\n"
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
                if not (error.is_out_of_memory or _BAD_ROW.fullmatch(error.message)):
                    source.check_each(self.runner)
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
        if not found:
            return error
        split, row, problem = map(int, found.groups()[:3])
        reader, place = source.locate(split, row)
        check = table["checks"][problem]
        details = {"input": f"{reader.split['file']['path']}, {place}", "found": repr(found[4])}
        if "download" in reader.split:
            details["host"] = reader.split["download"]["host"]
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
