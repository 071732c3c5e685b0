"""Reads a split's records, as bytes for a command or as objects for a Python mapper.

A `Format` says where a file may be cut and how its bytes become records. It holds no state. The
`SplitReader` feeds it one split's bytes, and keeps the counts that the format reports to it.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
from functools import lru_cache, partial
from typing import Any, BinaryIO, Callable, Generator, Iterator, Sequence, TypeVar, cast

from sshmr.worker.errors import BadInput, Damaged, Refusal, os_errors_as
from sshmr.worker.inputs import archives, limits
from sshmr.worker.inputs.model import InputFormat, Malformed, MalformedLine, ReadNotes, Split
from sshmr.worker.inputs.planned import OpenFile, is_from_format_1, opened
from sshmr.worker.inputs.text import codec_name, with_lf_endings

T = TypeVar("T")
LINES_LOCATED = 10

# Each format's module under `formats`, and class. A job imports only the one that it reads.
FORMATS = {
    "lines": ("lines", "Lines"),
    "raw": ("lines", "Raw"),
    "csv": ("tables", "Csv"),
    "jsonl": ("json_lines", "JsonLines"),
    "whole": ("files", "Whole"),
    "bytes": ("files", "Bytes"),
    "path": ("files", "Path"),
}
_OPTIONS = ("encoding", "delimiter", "header_line", "record_start", "since", "until")


class Format:
    """A subclass gives `blocks` and `batches`, and `seek_record` if its files can be split.

    Both get the split's unpacked bytes, and tell the reader of each batch before they yield it.
    """

    takes: tuple[str, ...] = ()  # which of _OPTIONS mean something to it
    unpacks = True  # compressed files are unpacked first
    whole_file = False  # a file is one record, so blocks are not lines
    line_by_line = False  # no line depends on another, so that other systems may cut the file
    by_argument = False  # a command gets the record as $1, and no input

    def __init__(self, options: InputFormat) -> None:
        for name in _OPTIONS:
            if options.get(name) is not None and name not in self.takes:
                flag = "--" + name.replace("_", "-")
                raise Refusal(
                    f"{flag} has no meaning for --format {options['name']}",
                    next=f"leave out {flag}, or name the files' format with --format",
                )
        self.options = options
        self.encoding = options.get("encoding")
        self.codec = codec_name(self.encoding)

    @property
    def cr_ends_line(self) -> bool:
        """Whether any CR does. Otherwise that holds only in a file that has no LF."""
        return self.options.get("hadoop_lines", False)

    def blocks(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[bytes]:
        raise NotImplementedError

    def batches(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[list[Any]]:
        raise NotImplementedError

    def all_lines(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Yields blocks of whole lines, whatever the window. The caller counts them."""
        raise NotImplementedError

    def skippable_bytes(self, file: OpenFile) -> int:
        """How much of a splittable file's start lies before the window."""
        return 0

    def is_splittable(self, head: bytes) -> bool:
        """Whether an uncompressed file that starts with `head` may be cut between tasks."""
        return False

    def seek_record(self, file: OpenFile, offset: int) -> Iterator[int]:
        """Yields rising offsets. The last is the first record start from `offset` (above 0) on.

        The others let the caller stop or read on, however long the search takes.
        """
        yield file.size

    def owned_bytes(self, file: OpenFile, start: int, end: int) -> Iterator[bytes]:
        """Yields the records that start in the range. Neighbours find their shared edge alike."""
        for position in self.seek_record(file, start) if start else [0]:
            if position >= end:
                return
        at_the_end = end == file.size == file.status().st_size
        for stop in [end] if at_the_end else self.seek_record(file, end):
            yield from file.chunks(position, stop)
            position = stop

    def lines_before(self, file: OpenFile, offset: int) -> int:
        """Counts the lines above the split that starts at `offset`."""
        chunks = file.chunks(0, max(self.seek_record(file, offset)))
        return sum(chunk.count(b"\n") for chunk in with_lf_endings(chunks, self.cr_ends_line))


def format_for(options: InputFormat) -> Format:
    """Makes the format that the options name, or refuses options that do not suit it."""
    return _format_for(tuple(options.items()))


@lru_cache(maxsize=32)  # a task may read thousands of small files
def _format_for(items: tuple[tuple[str, object], ...]) -> Format:
    options = cast(InputFormat, dict(items))
    module, name = FORMATS[options["name"]]
    kind: type[Format] = getattr(importlib.import_module(f"{__package__}.formats.{module}"), name)
    return kind(options)


def _format_of(split: Split, job_format: InputFormat) -> Format:
    options = split.get("format", job_format)
    if is_from_format_1(split["file"]):  # finished tasks have cut the file by the rules of then
        options = {**options, "hadoop_lines": True, "doubtful_header": "header"}
    return format_for(options)


def _needed_part(split: Split) -> Split:
    skipped = split["file"].get("skipped", 0)
    return {**split, "start": max(split["start"], skipped), "end": max(split["end"], skipped)}


def export(split: Split, input_format: InputFormat) -> Generator[bytes, None, None]:
    """Yields the stored bytes that a reader of `split` needs, so that they can be uploaded."""
    split = _needed_part(split)
    file, file_format = split["file"], _format_of(split, input_format)
    with opened(file) as handle:
        read = handle.chunks if file["compression"] else partial(file_format.owned_bytes, handle)
        try:
            yield from read(split["start"], split["end"])
        except Malformed as error:  # in the file's head, which every split may need
            place = file["path"] + (f", line {error.line:,}" if error.line else "")
            raise BadInput(error.message, input=place, next=error.fix) from None


class SplitReader:
    """One pass over one split, by `blocks`, `batches` or `read`.

    `copy` names a file that holds what `export` gave for the split, to be read in its place.
    A changed file or a damaged archive may show only at the end, so records count only once the
    iterator is exhausted. Lines are numbered from 1 within the split.
    """

    def __init__(self, split: Split, input_format: InputFormat, copy: str | None = None) -> None:
        self.split = _needed_part(split)
        self.format = _format_of(split, input_format)
        self.copy = copy
        self.bytes_read = 0
        self.records = 0
        self.lines = 0  # read so far, whether or not they were records
        self.batch_lines: Sequence[int] = ()  # where each record of the current batch starts
        self.skipped: collections.Counter[str] = collections.Counter()  # by kind
        self.bad_records: list[tuple[int, str]] = []  # the first ones' lines, with the reasons
        self.doubts: list[tuple[int, str]] = []  # lines read as records that may be something else

    def blocks(self) -> Generator[bytes, None, None]:
        """Yields what a command reads: LF-ended lines, one for each record, or a file's bytes."""
        return self.read(self.format.blocks)

    def batches(self) -> Generator[list[Any], None, None]:
        """Yields what a Python mapper gets, the records of one block at a time."""
        return self.read(self.format.batches)

    def read(
        self, parse: Callable[[SplitReader, Iterator[bytes]], Iterator[T]]
    ) -> Generator[T, None, None]:
        """Yields what `parse` makes of the unpacked bytes, and gives any error its place."""
        file = self.split["file"]
        stored = self.stored_bytes()
        chunks = archives.unpack(stored, file["compression"]) if file["compression"] else stored
        try:
            with contextlib.closing(stored), contextlib.closing(chunks):
                yield from parse(self, chunks)
        except Malformed as error:
            place, line = file["path"], error.line
            if isinstance(error, MalformedLine) and not self.format.whole_file:
                line = self.lines + 1
            if line is not None:
                place += f", {self.name_line(line)}"
            raise BadInput(error.message, input=place, next=error.fix) from None
        # A line that crosses an edge is counted by the bytes on each side, so that splits add up.
        self.bytes_read = self.split["end"] - self.split["start"]

    def advance(self, lines: Sequence[int]) -> None:
        """For formats: the next batch has a record at each of these lines."""
        self.batch_lines = lines
        self.records += len(lines)

    def advance_lines(self, count: int) -> None:
        """For formats: the next `count` lines are a batch of one record each."""
        self.advance(range(self.lines + 1, self.lines + count + 1))
        self.lines += count

    def reject(self, line: int, message: str, fix: str) -> None:
        """For formats: a record cannot be parsed. Returns only if it may be skipped."""
        if not self.format.options.get("skip_bad"):
            raise Malformed(message, f"{fix}; --skip-bad skips such records", line)
        self.skip("bad_records", line, message)

    def skip(self, kind: str, line: int, message: str) -> None:
        """For formats: counts a record that is left out, and locates the first ones."""
        self.skipped[kind] += 1
        if len(self.bad_records) < LINES_LOCATED:
            self.bad_records.append((line, message))

    def add_to(self, notes: ReadNotes, index: int) -> None:
        """Adds what a finished pass noted. `index` is the split's place among the task's."""
        start = self.split["start"]
        for kind, count in self.skipped.items():
            notes["skipped"][kind] = notes["skipped"].get(kind, 0) + count
        for kept, found in (notes["bad_records"], self.bad_records), (notes["doubts"], self.doubts):
            kept += [(index, start, *entry) for entry in found[: LINES_LOCATED - len(kept)]]
        if self.skipped["bad_records"] and not self.records:
            notes.setdefault("only_bad", []).append((index, self.bad_records[0][1]))
        if (skipped := self.split["file"].get("skipped")) and self.bad_records and not self.copy:
            with opened(self.split["file"]) as handle:
                notes["lines"].append((index, 0, self.format.lines_before(handle, skipped)))
        if self.split["end"] < self.split["file"]["size"]:
            notes["lines"].append((index, start, self.lines))

    def locate(self, index: int) -> str:
        """Where the split's record `index` (from 0) starts. It must be in the current batch."""
        if self.format.whole_file:
            return "the whole file"
        position = index - (self.records - len(self.batch_lines))
        if not 0 <= position < len(self.batch_lines):
            return f"record {index + 1:,} after byte {self.split['start']:,}"
        return self.name_line(self.batch_lines[position])

    def name_line(self, line: int) -> str:
        """Names a line of the split by its number in the file, which takes reading up to it."""
        start = self.split["start"]
        if start == 0:
            return f"line {line:,}"
        if self.copy is None:
            with contextlib.suppress(BadInput), opened(self.split["file"]) as handle:
                return f"line {line + self.format.lines_before(handle, start):,}"
        return f"line {line:,} after byte {start:,}"

    def stored_bytes(self) -> Generator[bytes, None, None]:
        """Yields the split's bytes as they are on disk, and counts them."""
        planned = self.split["end"] - self.split["start"]
        source = _read_copy(self.copy) if self.copy else export(self.split, self.format.options)
        with contextlib.closing(source):
            for chunk in source:
                self.bytes_read = min(planned, self.bytes_read + len(chunk))
                yield chunk


@contextlib.contextmanager
def open_stored(path: str) -> Iterator[BinaryIO]:
    """Opens input that sshmr itself has written, which needs no watch for changes."""
    # The user's file is not at fault, so --allow-partial must not skip it.
    with os_errors_as(Damaged, f"cannot read the uploaded input {path}"), open(path, "rb") as file:
        yield file


def _read_copy(path: str) -> Generator[bytes, None, None]:
    with open_stored(path) as copy:
        yield from iter(lambda: copy.read(limits.BLOCK_BYTES), b"")
