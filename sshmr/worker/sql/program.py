"""The program `sql`: a stage's files become a shuffle's pieces, and pieces become files again."""

from __future__ import annotations

import hashlib
import os
import shutil
from bisect import bisect_right
from contextlib import suppress
from itertools import chain
from typing import Any, Callable, Iterator, Mapping, Sequence, cast

from sshmr.worker.errors import BadInput, Refusal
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
from sshmr.worker.sql.reducing import reduce
from sshmr.worker.sql.statements import Runner, Written
from sshmr.worker.task.environment import task_folder
from sshmr.worker.task.program import Destination, JobShape, Program
from sshmr.worker.task.report import Figures, Report

_CHUNK_BYTES = 1 << 18


class SqlProgram(Program):
    settings: Query
    runs_an_engine = True

    def shape(self) -> JobShape:
        """The host is being prepared, so DuckDB can start while the query is planned."""
        self.context.keeps_slot = True
        with suppress(OSError, Refusal):  # a task will say why
            Engine.idle.append(Engine.take(has_files=True))
        return super().shape()

    def map(self, splits: list[TaskSplit], output: Destination) -> Report:
        task, written = _run_splits(self.context, self.settings, splits)
        return {**self._store(task.runner, written, [], output), **_figures(task, splits)}

    def cache_key(self, splits: list[TaskSplit]) -> object:
        """The numbers of the files change from run to run."""
        query = self.settings
        unnumbered = {**query, "table_starts": None, "hostless": None}
        table = _tables_of(query, splits)[0]
        zone = zone_for(query["tables"][table]["parse"])
        return unnumbered, table, _hosts_of(self.context, query, splits), zone

    def reduce(
        self, stage: int, partitions: list[int], runs: Sequence[Run], output: Destination
    ) -> Report:
        pieces = []
        for number, run in enumerate(runs):
            chunks = read_bytes(run)
            shuffle, partition = next(chunks).decode().split()
            with open(os.path.join(self.context.scratch, f"in{number}.parquet"), "xb") as file:
                for chunk in chunks:
                    file.write(chunk)
                    self.context.steps += 1
            pieces.append(Written(shuffle, int(partition), file.name, run.records))
        work = self.settings["stages"][stage]
        runner = _runner(self.context, self.settings)
        carried = [piece for piece in pieces if piece.shuffle in work["carried"]]
        return self._store(runner, reduce(runner, work, partitions, pieces), carried, output)

    def _store(
        self, runner: Runner, written: list[Written], carried: list[Written], output: Destination
    ) -> Report:
        if output.partitioning is None:
            return Report(produced=self._write_part(written, output.path), formulas=runner.formulas)
        writer = OutputWriter(output.path)
        for piece in chain(carried, written):
            label = f"{piece.shuffle} {piece.partition}".encode()
            writer.add_bytes(
                piece.partition, chain([label], self._chunks(piece.path)), piece.records
            )
        emitted = sum(piece.records for piece in written)
        return Report(produced=writer.finish(), emitted=emitted, heavy={})

    def _write_part(self, written: list[Written], path: str) -> tuple[int, int, str]:
        header = self.settings["header"].encode()
        if len(written) == 1 and not header:
            shutil.move(written[0].path, path)
        else:
            with open(path, "xb") as part:
                part.write(header)
                part.writelines(chain.from_iterable(self._chunks(one.path) for one in written))
        digest = hashlib.sha256()
        for chunk in self._chunks(path):
            digest.update(chunk)
        return sum(one.records for one in written), os.path.getsize(path), digest.hexdigest()

    def _chunks(self, path: str) -> Iterator[bytes]:
        with open(path, "rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                self.context.steps += 1
                yield chunk


def _runner(
    context: Context, query: Query, on_progress: Callable[[], None] | None = None
) -> Runner:
    def step() -> None:
        context.steps += 1
        if on_progress:
            on_progress()

    context.keeps_slot = True
    for name in {name for table in query["broadcast"].values() for name in table["files"]}:
        os.symlink(context.workspace.path("uploads", name), os.path.join(context.scratch, name))
    return Runner(query, context.scratch, context.job["memory"], step)


def _tables_of(query: Query, splits: list[TaskSplit]) -> list[str]:
    """Returns each split's table. A task has no split if --allow-partial skipped them all."""
    starts, names = zip(*query["table_starts"])
    own = [names[bisect_right(starts, split["file"]) - 1] for split in splits]
    return own or list(query["tables"])[:1]


def _hosts_of(context: Context, query: Query, splits: list[TaskSplit]) -> list[str | None]:
    def has_host(number: int) -> bool:
        return not any(start <= number < end for start, end in query["hostless"])

    return [context.job["host"] if has_host(split["file"]) else None for split in splits]


def _run_splits(
    context: Context, query: Query, splits: list[TaskSplit]
) -> tuple[MapTask, list[Written]]:
    def count_bytes() -> None:
        # Summing at every block would take quadratic time over many small files.
        if context.steps % max(1, len(splits) // 16) == 0:
            context.done = sum(reader.bytes_read for reader in task.readers)

    task, names = MapTask(_runner(context, query, count_bytes)), _tables_of(query, splits)
    reading = query["tables"][names[0]]["reading"]

    def open_readers() -> list[SplitReader]:
        copies = (split["copy"] and context.workspace.path(split["copy"]) for split in splits)
        planned = (_migrated(split["split"], reading) for split in splits)
        return [SplitReader(split, reading["format"], copy) for split, copy in zip(planned, copies)]

    try:
        return task, task.run(names, open_readers, _hosts_of(context, query, splits))
    except BadInput as failure:
        if task.reading is not None:
            failure.culprit["file"] = splits[task.reading]["file"]
        raise


def _migrated(split: Split, reading: Mapping[str, Any]) -> Split:
    """The second release planned some CSV tables as lines, with their options in a `dialect`."""
    if not (dialect := reading.get("dialect")):
        return split
    options = {**reading["format"], **dialect, "name": "csv"}
    options["delimiter"] = dialect["delimiter"] or None
    options["header_line"] = None if dialect["header"] else 0
    options["given_names"] = len(reading["names"] or ())
    return {**split, "format": cast(InputFormat, options)}


def _figures(task: MapTask, splits: list[TaskSplit]) -> Figures:
    notes = ReadNotes(skipped={}, bad_records=[], doubts=[], lines=[])
    figures = Figures(read=[], read_notes=notes)
    for index, (split, reader) in enumerate(zip(splits, task.readers)):
        reader.add_to(notes, index)
        figures["read"].append((split["file"], reader.bytes_read, reader.records))
    if task.stopped_early:
        figures["stopped_early"] = True
    return figures


def _content(piece: Written) -> bytes:
    with open(piece.path, "rb") as file:
        return file.read()


def export_pieces(
    context: Context, name: str, query: Query, splits: list[TaskSplit], most: int
) -> tuple[list[tuple[str, int, bytes]] | None, Figures]:
    """Runs a map for the planner. Returns its pieces, unless they have more than `most` bytes."""
    with task_folder(context, name):
        task, written = _run_splits(context, query, splits)
        if sum(os.path.getsize(one.path) for one in written) > most:
            return None, _figures(task, splits)
        pieces = [(str(one.shuffle), one.records, _content(one)) for one in written]
        return pieces, _figures(task, splits)


PROGRAM = SqlProgram
