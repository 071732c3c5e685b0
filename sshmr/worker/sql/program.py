"""The program `sql`: a stage's files become a shuffle's pieces, and pieces become files again."""

from __future__ import annotations

import os
import shutil
from bisect import bisect_right
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any, Iterator, Mapping, Sequence, cast

from sshmr.worker.errors import BadInput, Refusal
from sshmr.worker.host.storage import chunks_of, digest_of
from sshmr.worker.inputs import InputFormat, Split, SplitReader
from sshmr.worker.inputs.model import ReadNotes
from sshmr.worker.logs.zone import zone_for
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.pieces import OutputWriter, read_bytes
from sshmr.worker.shuffle.runs import Run
from sshmr.worker.spec import TaskSplit
from sshmr.worker.sql.engine import Engine
from sshmr.worker.sql.mapping import MapTask
from sshmr.worker.sql.model import Query
from sshmr.worker.sql.statements import Runner, Written, reduce
from sshmr.worker.task.environment import task_folder
from sshmr.worker.task.program import Destination, JobShape, Program
from sshmr.worker.task.report import Figures, Report


class SqlProgram(Program):
    settings: Query
    runs_an_engine = True
    _map_task: MapTask | None = None

    def shape(self) -> JobShape:
        """The host is being prepared, so DuckDB can start while the query is planned."""
        self.context.keeps_slot = True
        with suppress(OSError, Refusal):  # a task will say why
            Engine.idle.append(Engine.take(has_files=True))
        return super().shape()

    def map(self, splits: list[TaskSplit], output: Destination) -> Report:
        written, figures = self.run_splits(splits)
        return {**self._store(written, [], output), **figures}

    def cache_key(self, splits: list[TaskSplit]) -> object:
        """Leaves out the numbers of the files, which change from run to run."""
        unnumbered = {**self.settings, "table_starts": None, "hostless": None}
        table = self._tables_of(splits)[0]
        zone = zone_for(self.settings["tables"][table]["parse"])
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
        return None if has_none else self.context.job["host"]

    def run_splits(self, splits: list[TaskSplit]) -> tuple[list[Written], Figures]:
        task = self._map_task = MapTask(self._runner)
        names, hosts = self._tables_of(splits), list(map(self._host_of, splits))
        reading = self.settings["tables"][names[0]]["reading"]

        def open_reader(split: TaskSplit) -> SplitReader:
            copy = split["copy"] and self.context.workspace.path(split["copy"])
            return SplitReader(_migrated(split["split"], reading), reading["format"], copy)

        try:
            written = task.run(names, lambda: list(map(open_reader, splits)), hosts)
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


PROGRAM = SqlProgram
