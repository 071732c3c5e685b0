"""A map task's input: its splits, one after another, with a receipt for each."""

from __future__ import annotations

import os
from itertools import chain, repeat
from typing import Any, Iterable, Iterator

from sshmr.worker.inputs import SplitReader, format_for
from sshmr.worker.inputs.model import ReadNotes
from sshmr.worker.inputs.reader import open_stored
from sshmr.worker.inputs.text import take
from sshmr.worker.operators.command import PIPE_BYTES, CommandOperator
from sshmr.worker.operators.records import Pair, Pairs, Records, Text, whole_lines
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.runs import split_lines
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task.output_files import set_aside


def _announce(file: str, start: int | str, length: int | str) -> None:
    for name, value in ("file", file), ("start", start), ("length", length):
        os.environ[f"mapreduce_map_input_{name}"] = os.environ[f"map_input_{name}"] = str(value)


class TaskInput:
    def __init__(
        self, context: Context, task_splits: list[TaskSplit], limit: int | None = None
    ) -> None:
        """`limit` caps the records taken from each split, for samples."""
        self._context = context
        self._task_splits = task_splits
        self._limit = limit
        self._reader: SplitReader | None = None
        self._name = ""  # of its file, as mappers are told
        self._by_record = False
        self._is_joined = False  # one command reads all the splits
        self._cut = 0  # records of the batch in hand that are past the limit
        self.current: TaskSplit | None = None  # the one in hand
        self.receipts: list[tuple[int, int, int]] = []  # file, bytes, records
        self.notes = ReadNotes(skipped={}, bad_records=[], doubts=[], lines=[])

    def records(self, for_function: bool) -> Records:
        if self._context.job["in_memory"]:
            return Pairs(chain.from_iterable(map(self._unpickle, self._readers())))
        if for_function:
            self._by_record = True
            return Pairs(chain.from_iterable(self._batches()))
        return Text(chain.from_iterable(map(whole_lines, map(self._blocks, self._readers()))))

    def through(self, command: CommandOperator) -> Text:
        """Returns the command's output. It starts once per file, unless it cannot tell."""
        job = self._context.job
        is_blind = job["split"] and job["ignore_names"] and "map_input_" not in command.text
        if is_blind and self._task_splits[1:] and not format_for(job["input_format"]).whole_file:
            self._is_joined = True
            _announce("", "", "")
            blocks = chain.from_iterable(map(self._blocks, self._readers()))
            return Text(whole_lines(command.run(iter(lambda: take(blocks, PIPE_BYTES // 2), b""))))
        outputs = (whole_lines(self._run(command, reader)) for reader in self._readers())
        return Text(chain.from_iterable(outputs))

    def _run(self, command: CommandOperator, reader: SplitReader) -> Iterator[bytes]:
        blocks = self._blocks(reader)
        if not reader.format.by_argument:
            file, length = reader.split["file"], reader.split["end"] - reader.split["start"]
            is_whole = length == file["size"] and not reader.copy
            yield from command.run(blocks, file=file if is_whole else None)
            return
        yield from command.run((), [os.fsdecode(next(blocks))])
        next(blocks, None)  # which checks that the file has not changed meanwhile

    def position(self, with_line: bool) -> str:
        if not (self.current and self._reader) or self._context.job["in_memory"]:
            return ""
        path = self.current["split"]["file"]["path"]
        if self._is_joined:
            return f"{path}, or a file that the same command read before it"
        if with_line and self._by_record and self._reader.records:
            taken = self._reader.records - self._cut - self._context.unread
            return f"{path}, {self._reader.locate(taken - 1)}"
        return path

    def _readers(self) -> Iterator[SplitReader]:
        for task_split in self._task_splits:
            split, copy = task_split["split"], task_split["copy"]
            stored = self._context.workspace.path(copy) if copy else None
            self.current, self._cut = task_split, 0
            self._name = "" if self._context.job["ignore_names"] else split["file"]["path"]
            self._reader = reader = SplitReader(split, self._context.job["input_format"], stored)
            if not self._is_joined:
                _announce(self._name, split["start"], split["end"] - split["start"])
            yield reader
            if not self._is_joined:
                set_aside(self._context)
            reader.add_to(self.notes, len(self.receipts))
            self.receipts.append((task_split["file"], reader.bytes_read, reader.records))
        if not self._is_joined:  # or the command may yet fail on what it has been given
            self.current = None

    def _metered(self, reader: SplitReader, items: Iterable[Any]) -> Iterator[Any]:
        before = self._context.done
        for item in self._context.stepping(items):
            self._context.done = before + reader.bytes_read
            yield item

    def _blocks(self, reader: SplitReader) -> Iterator[bytes]:
        whole = reader.format.whole_file
        for block in self._metered(reader, reader.blocks()):
            if self._limit is not None and reader.records >= self._limit and not whole:
                lines = split_lines(block)
                yield b"".join(lines[: len(lines) - (reader.records - self._limit)])
                return
            yield block

    def _batches(self) -> Iterator[Iterator[Pair]]:
        for reader in self._readers():
            for batch in self._metered(reader, reader.batches()):
                excess = -1 if self._limit is None else reader.records - self._limit
                if excess > 0:
                    del batch[-excess:]
                    self._cut = excess
                yield zip(repeat(self._name), self._context.watch(batch))
                if excess >= 0:
                    break

    def _unpickle(self, reader: SplitReader) -> Iterator[Pair]:
        from sshmr.worker.unpickling import read_pairs

        # Straight from the file, so that an array is copied only once.
        with open_stored(reader.copy or reader.split["file"]["real_path"]) as file:
            keys, values = read_pairs(file, reader.split["end"])
            reader.bytes_read = file.tell()
        self._context.done += reader.bytes_read
        self._context.steps += 1
        reader.records = len(values := values[: self._limit])
        return zip(keys, self._context.watch(values))
