"""Searches files from start to end, and streams what it finds to the coordinator.

A record is a line, or with --record-start several lines. It matches if any of its lines does.
"""

from __future__ import annotations

import os
import re
from bisect import bisect_right
from itertools import accumulate
from typing import Callable, Iterator, NamedTuple, Sequence, TypedDict, TypeVar

from sshmr.worker.errors import BadInput
from sshmr.worker.grep.matching import Pattern, matcher_for
from sshmr.worker.inputs import InputFile, SplitReader
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.runs import count_lines
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task.environment import task_folder
from sshmr.worker.task.program import Destination, Program
from sshmr.worker.task.report import Report

T = TypeVar("T")
_Parser = Callable[[SplitReader, Iterator[bytes]], Iterator[T]]

# Why a line is shown. The later lines of a record are CONTINUED if it matched, and else TRAILING.
MATCH, CONTINUED, BEFORE, AFTER, TRAILING = "mcbat"
BATCH_LINES = 200_000  # bounds the memory for those that are shown
KEPT_NUL_BYTES = 4 << 20
_UTF16 = re.compile(rb"\xff\xfe(?:[^\0]\0){4}|\xfe\xff(?:\0[^\0]){4}")


class GrepSpec(TypedDict):
    pattern: Pattern
    invert: bool
    before: int
    after: int
    highlight: bool


class Matches(TypedDict):
    """Some lines of one file. A file's messages come in the order of its lines."""

    file: int
    numbers: list[int]
    kinds: str  # a letter for each line
    text: bytes
    spans: list[tuple[int, int]]  # of the text, to be highlighted
    goes_on: bool  # the file's next message starts with the next line


class Ended(TypedDict):
    file: int
    problem: str | None  # why it could not be searched to its end


class GrepMessage(TypedDict, total=False):
    found: Matches
    ended: Ended


class _Batch(NamedTuple):
    first_line: int
    blocks: list[bytes]  # of whole lines
    records: list[bytes] | None  # None: each line is one


class _Shown(NamedTuple):
    number: int  # of its first line
    kind: str
    record: bytes


def check_pattern(context: Context, pattern: Pattern) -> None:
    """Fails with grep's own message if the pattern is malformed."""
    with task_folder(context, f"check-{os.urandom(6).hex()}"):
        matcher_for(context, pattern).lines([])


class GrepProgram(Program):
    """Its settings are a Query. All that it finds goes out as messages, so its parts are empty."""

    def map(self, splits: list[TaskSplit], output: Destination) -> Report:
        for split in splits:
            number, problem = split["file"], None
            try:
                _FileSearch(self.context, self.settings, number).run(split["split"]["file"])
            except BadInput as error:
                problem = error.message
            ended: Ended = {"file": number, "problem": problem}
            self.context.send({"ended": ended})
        return {"produced": (0, 0, "")}


PROGRAM = GrepProgram


class _FileSearch:
    def __init__(self, context: Context, query: GrepSpec, number: int) -> None:
        self._context, self._query, self._number = context, query, number
        self._matcher = matcher_for(context, query["pattern"])
        self._unshown: list[_Shown] = []  # the latest records, in case a match follows
        self._owed = 0  # records still to show after the latest match
        self._unsent: list[_Shown] = []

    def run(self, file: InputFile) -> None:
        try:
            for batch in self._batches(file):
                self._select(batch)
                # While context is owed, a record is held back, so that --limit waits for the rest.
                self._send(len(self._unsent) - bool(self._owed))
        finally:
            self._send(len(self._unsent))

    def _batches(self, file: InputFile) -> Iterator[_Batch]:
        """They start small, so that the first matches come at once."""
        batch, size, wanted, line = _Batch(1, [], None), 0, 0, 1
        try:
            for block, records, lines in self._blocks(file):
                if line == 1 and _UTF16.match(block):
                    raise BadInput("it is UTF-16; search --source 'iconv -f utf-16 -t utf-8 FILE'")
                if records is not None:
                    batch = batch._replace(records=(batch.records or []) + records)
                batch.blocks.append(block)
                size, line = size + len(block), line + lines
                self._context.steps += 1
                if size >= wanted or line - batch.first_line >= BATCH_LINES:
                    yield batch
                    wanted = min(2 * size, self._matcher.batch_bytes)
                    batch, size = _Batch(line, [], None), 0
        except BadInput:
            yield batch  # what came before the damage
            raise
        yield batch

    def _blocks(self, file: InputFile) -> Iterator[tuple[bytes, list[bytes] | None, int]]:
        input_format = self._context.job["input_format"]
        reader = SplitReader({"file": file, "start": 0, "end": file["size"]}, input_format)
        if input_format.get("record_start"):
            for records in reader.read(_without_holes(reader.format.batches)):
                block = b"\n".join([*records, b""])
                yield block, records, count_lines(block)
        else:
            for block in reader.read(_without_holes(reader.format.blocks)):
                yield block, None, len(reader.batch_lines)

    def _select(self, batch: _Batch) -> None:
        query = self._query
        hits: Sequence[int] = self._matcher.lines(batch.blocks) if batch.blocks else []
        if not (hits or query["invert"] or self._owed):
            if not (query["before"] and batch.blocks):
                return
            if batch.records is None:
                batch = _last_lines(batch, query["before"])
        numbers: Sequence[int]
        if (records := batch.records) is None:
            records = b"".join(batch.blocks).split(b"\n")[:-1]
            numbers = range(batch.first_line, batch.first_line + len(records))
        else:
            heights = (record.count(b"\n") + 1 for record in records)
            numbers = list(accumulate(heights, initial=batch.first_line))
            hits = sorted({bisect_right(numbers, batch.first_line + hit) - 1 for hit in hits})
        if query["invert"]:
            hits = sorted(set(range(len(records))).difference(hits))
        shown = 0
        for hit in hits:
            if query["before"] or self._owed:
                self._pass_over(numbers, records, shown, hit)
                self._unsent += self._unshown
                self._unshown = []
            self._unsent.append(_Shown(numbers[hit], MATCH, records[hit]))
            self._owed, shown = query["after"], hit + 1
        self._pass_over(numbers, records, shown, len(records))

    def _pass_over(self, numbers: Sequence[int], records: list[bytes], low: int, high: int) -> None:
        """Takes the context from a stretch of records that do not match."""
        after = range(low, min(high, low + self._owed))
        self._unsent += (_Shown(numbers[index], AFTER, records[index]) for index in after)
        self._owed -= len(after)
        if count := self._query["before"]:
            before = range(max(after.stop, high - count), high)
            self._unshown += (_Shown(numbers[index], BEFORE, records[index]) for index in before)
            del self._unshown[:-count]

    def _send(self, count: int) -> None:
        shown, self._unsent = self._unsent[:count], self._unsent[count:]
        if not shown:
            return
        if self._context.job["input_format"].get("record_start"):
            shown = [line for record in shown for line in _lines_of(record)]
        numbers, kinds, lines = zip(*shown)
        text = b"\n".join([*lines, b""])
        highlight = self._query["highlight"] and not self._query["invert"]
        found: Matches = {
            "file": self._number,
            "numbers": list(numbers),
            "kinds": "".join(kinds),
            "text": text,
            "spans": self._matcher.spans(text) if highlight else [],
            "goes_on": bool(self._unsent),
        }
        self._context.send({"found": found})


def _without_holes(parse: _Parser[T]) -> _Parser[T]:
    """Shortens the run of NULs that copytruncate leaves, which may be past any limit on a line."""

    def shortened(chunks: Iterator[bytes]) -> Iterator[bytes]:
        nuls = 0
        for chunk in chunks:
            nuls = 0 if chunk.strip(b"\0") else nuls + len(chunk)
            if nuls <= KEPT_NUL_BYTES:
                yield chunk

    return lambda reader, chunks: parse(reader, shortened(chunks))


def _last_lines(batch: _Batch, count: int) -> _Batch:
    """Spares splitting all of a batch of which only the end can be context."""
    lines = b"".join(batch.blocks).rsplit(b"\n", count + 1)
    if len(lines) <= count + 1:
        return batch
    return _Batch(batch.first_line + count_lines(lines[0]) + 1, [b"\n".join(lines[1:])], None)


def _lines_of(record: _Shown) -> Iterator[_Shown]:
    for offset, line in enumerate(record.record.split(b"\n")):
        later = CONTINUED if record.kind == MATCH else TRAILING
        yield _Shown(record.number + offset, later if offset else record.kind, line)
