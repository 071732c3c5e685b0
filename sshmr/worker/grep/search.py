"""Searches files from start to end, and streams what it finds to the coordinator.

A record is a line, or with --record-start several lines. It matches if any of its lines does.
"""

from __future__ import annotations

import os
import re
from bisect import bisect_left, bisect_right
from functools import partial
from itertools import accumulate
from typing import Callable, Iterator, NamedTuple, Sequence, TypedDict, TypeVar

from sshmr.worker.errors import BadInput
from sshmr.worker.grep.matching import Matcher, Pattern
from sshmr.worker.inputs import InputFile, SplitReader
from sshmr.worker.inputs.formats.lines import TextFormat
from sshmr.worker.inputs.planned import OpenFile, opened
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
COUNTED_BYTES = 32 << 20  # that are skipped, and yet read for the sake of line numbers
_UTF16 = re.compile(rb"\xff\xfe(?:[^\0]\0){4}|\xfe\xff(?:\0[^\0]){4}")


class GrepSpec(TypedDict):
    pattern: Pattern
    invert: bool
    before: int
    after: int
    highlight: bool
    report: str  # "lines", "parts" for -o, "timeline" for --sort time, "count", or "any"


class Matches(TypedDict):
    """Some lines of one file. A file's messages come in the order of its lines."""

    numbers: list[int]
    is_numbered: bool  # otherwise the numbers count from where --since entered the file
    times: list[int | None]  # of each record, for a timeline
    kinds: str  # a letter for each line
    text: bytes
    spans: list[tuple[int, int]]  # of the text, to be highlighted
    goes_on: bool  # the file's next message starts with the next line


class Ended(TypedDict):
    matches: int
    problem: str | None  # why it could not be searched to its end


class GrepMessage(TypedDict, total=False):
    file: int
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
    time: int | None = None


def check_pattern(context: Context, pattern: Pattern) -> None:
    """Fails with grep's own message if the pattern is malformed."""
    with task_folder(context, f"check-{os.urandom(6).hex()}"):
        Matcher(context, pattern).lines([])


class GrepProgram(Program):
    """Its settings are a GrepSpec. All that it finds goes out as messages, so it has no output."""

    def map(self, splits: list[TaskSplit], output: Destination) -> Report:
        for split in splits:
            self._search(split["file"], split["split"]["file"])
        return {"produced": (0, 0, "")}

    def _search(self, number: int, file: InputFile) -> None:
        send, query, problem = self.context.send, self.settings, None
        selection = Selection(self.context, query, lambda m: send({"file": number, "found": m}))
        input_format = self.context.job["input_format"].copy()
        input_format["by_time"] = query["report"] == "timeline"
        reader = SplitReader({"file": file, "start": 0, "end": file["size"]}, input_format)
        try:
            if skipped := file.get("skipped"):
                with opened(file) as handle:
                    counted = lines_before(handle, max(reader.format.seek_record(handle, skipped)))
                reader.lines, selection.is_numbered = counted or 0, counted is not None
            selection.search(reader)
        except BadInput as error:
            problem = error.message
        send({"file": number, "ended": Ended(matches=selection.matches, problem=problem)})


def lines_before(file: OpenFile, offset: int) -> int | None:
    """Counts the line ends before the offset, unless that would take long."""
    return sum(map(count_lines, file.chunks(0, offset))) if offset <= COUNTED_BYTES else None


class Selection:
    """Picks the records of one file that are to be shown, and hands them to `send`."""

    def __init__(self, context: Context, query: GrepSpec, send: Callable[[Matches], None]) -> None:
        self._context, self._query, self._deliver = context, query, send
        self._matcher = Matcher(context, query["pattern"])
        self._unshown: list[_Shown] = []  # the latest records, in case a match follows
        self._owed = 0  # records still to show after the latest match
        self._unsent: list[_Shown] = []
        self.matches, self.is_numbered = 0, True

    def search(self, reader: SplitReader) -> None:
        if self._query["report"] == "timeline":
            parse = partial(_matching_records, self._matcher, self._query["invert"])
            for records in self._context.stepping(reader.read(_without_holes(parse))):
                self._unsent = records
                self._send(len(records))
            return
        try:
            for batch in self._batches(reader):
                self._select(batch)
                if self.matches and self._query["report"] == "any":
                    break
                # While context is owed, a record is held back, so that --limit waits for the rest.
                self._send(len(self._unsent) - bool(self._owed))
        finally:
            self._send(len(self._unsent))

    def search_now(self, first_line: int, block: bytes) -> None:
        """Searches some more lines of a log that is being followed, and holds nothing back."""
        self._select(_Batch(first_line, [block], None))
        self._send(len(self._unsent))

    def _batches(self, reader: SplitReader) -> Iterator[_Batch]:
        """They start small, so that the first matches come at once."""
        batch, size, wanted, line = _Batch(1, [], None), 0, 0, 1
        try:
            for block, records, first, lines in self._blocks(reader):
                if first == 1 and _UTF16.match(block):
                    raise BadInput("it is UTF-16; search --source 'iconv -f utf-16 -t utf-8 FILE'")
                if first != line:  # the window has left lines out
                    yield batch
                    batch, size = _Batch(first, [], None), 0
                if records is not None:
                    batch = batch._replace(records=(batch.records or []) + records)
                batch.blocks.append(block)
                size, line = size + len(block), first + lines
                self._context.steps += 1
                if size >= wanted or line - batch.first_line >= BATCH_LINES:
                    yield batch
                    wanted = min(2 * size, self._matcher.batch_bytes)
                    batch, size = _Batch(line, [], None), 0
        except BadInput:
            yield batch  # what came before the damage
            raise
        yield batch

    def _blocks(self, reader: SplitReader) -> Iterator[tuple[bytes, list[bytes] | None, int, int]]:
        """Yields each block with its records, the number of its first line, and how many it has."""
        if not reader.format.options.get("record_start"):
            for block in reader.read(_without_holes(reader.format.blocks)):
                yield block, None, reader.batch_lines[0], len(reader.batch_lines)
            return
        for records in reader.read(_without_holes(reader.format.batches)):
            starts = reader.batch_lines
            ends = [start + count_lines(record) + 1 for start, record in zip(starts, records)]
            gaps = [n for n in range(1, len(records)) if starts[n] != ends[n - 1]]
            for low, high in zip([0, *gaps], [*gaps, len(records)]):
                block = b"\n".join([*records[low:high], b""])
                yield block, records[low:high], starts[low], ends[high - 1] - starts[low]

    def _select(self, batch: _Batch) -> None:
        query = self._query
        hits: Sequence[int] = self._matcher.lines(batch.blocks) if batch.blocks else []
        if not (hits or query["invert"] or self._owed):
            if not (query["before"] and batch.blocks):
                return
            if batch.records is None:  # only its end can be context, so the rest is not split
                passed, *last = b"".join(batch.blocks).rsplit(b"\n", query["before"] + 1)
                if len(last) > query["before"]:
                    first_line = batch.first_line + count_lines(passed) + 1
                    batch = _Batch(first_line, [b"\n".join(last)], None)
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
        self.matches, shown = self.matches + len(hits), 0
        if query["report"] in ("count", "any"):
            return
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
        report = self._query["report"]
        times = [record.time for record in shown if report == "timeline"]
        if times or self._context.job["input_format"].get("record_start"):
            shown = [line for record in shown for line in _lines_of(record)]
        if report == "parts":
            shown = self._parts(shown)
        numbers, kinds, lines, _ = zip(*shown)
        text = b"\n".join([*lines, b""])
        highlight = self._query["highlight"] and not self._query["invert"]
        found: Matches = {
            "numbers": list(numbers),
            "is_numbered": self.is_numbered,
            "times": times,
            "kinds": "".join(kinds),
            "text": text,
            "spans": self._matcher.spans(text) if highlight else [],
            "goes_on": bool(self._unsent),
        }
        self._deliver(found)

    def _parts(self, shown: list[_Shown]) -> list[_Shown]:
        """Follows each line, made empty and hidden, with its matching parts."""
        text = b"\n".join([*(line.record for line in shown), b""])
        parts = [] if self._query["invert"] else self._matcher.parts(text)
        pieces = [(n, line._replace(record=b"")) for n, line in enumerate(shown)]
        pieces += [(n, _Shown(shown[n].number, CONTINUED, part)) for n, part in parts]
        return [piece for _, piece in sorted(pieces, key=lambda pair: pair[0])]


def _matching_records(
    matcher: Matcher, invert: bool, reader: SplitReader, chunks: Iterator[bytes]
) -> Iterator[list[_Shown]]:
    """Yields the window's records of which any line matches, or with `invert` none.

    Only the lines near a match are dated.
    """
    from sshmr.worker.logs.window import stretches, window_test

    assert isinstance(reader.format, TextFormat)
    time_of = reader.format.times(reader.split["file"]["mtime_ns"])
    is_wanted = window_test(reader.format.options)
    for lines, dated in stretches(reader, reader.format.all_lines(reader, chunks), time_of):
        hits = matcher.lines([b"\n".join([*lines, b""])])
        found, end, matching = [], 0, set(hits)
        for start in range(len(lines)) if invert else hits:
            if start < end:
                continue
            end = start + 1
            while (time := time_of(dated[start])) is None and start:
                start -= 1
            while end < len(lines) and time_of(dated[end]) is None:
                end += 1
            if is_wanted(time) and invert == matching.isdisjoint(range(start, end)):
                text = b"\n".join(lines[start:end])
                found.append(_Shown(reader.lines + start + 1, MATCH, text, time))
        reader.lines += len(lines)
        yield found


def _without_holes(parse: _Parser[T]) -> _Parser[T]:
    """Shortens the run of NULs that copytruncate leaves, which may be past any limit on a line."""

    def shortened(chunks: Iterator[bytes]) -> Iterator[bytes]:
        nuls = 0
        for chunk in chunks:
            nuls = 0 if chunk.strip(b"\0") else nuls + len(chunk)
            if nuls <= KEPT_NUL_BYTES:
                yield chunk

    return lambda reader, chunks: parse(reader, shortened(chunks))


def part_of(found: Matches, start: int, text: bytes, place: int) -> Matches:
    """Returns the lines from index `start` on that are `text`, which is at `place` in the whole."""
    stop, spans = start + count_lines(text), found["spans"]
    low, high = (bisect_left(spans, (edge,)) for edge in (place, place + len(text)))
    return {
        **found,
        "numbers": found["numbers"][start:stop],
        "kinds": found["kinds"][start:stop],
        "times": [],
        "text": text,
        "spans": [(first - place, last - place) for first, last in spans[low:high]],
    }


def _lines_of(record: _Shown) -> Iterator[_Shown]:
    for offset, line in enumerate(record.record.split(b"\n")):
        later = CONTINUED if record.kind == MATCH else TRAILING
        yield _Shown(record.number + offset, later if offset else record.kind, line)
