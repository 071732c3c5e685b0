"""The formats `lines` and `raw`. A record is a line, or several lines under --record-start."""

from __future__ import annotations

import itertools
import re
from typing import Any, Callable, Iterator

from sshmr.worker.codec.escaping import escape
from sshmr.worker.errors import Refusal
from sshmr.worker.inputs import limits, text
from sshmr.worker.inputs.model import InputFormat, Malformed
from sshmr.worker.inputs.planned import OpenFile
from sshmr.worker.inputs.reader import Format, SplitReader
from sshmr.worker.shuffle.runs import count_lines

# The year that `logs.years` puts before one of syslog's stamps.
_YEAR = re.compile(rb"^\d{4} (?=(?:<\d+>)?[A-Z][a-z][a-z] +\d\d? )")
_POSIX_CLASS = re.compile(r"\[:([a-z]+):\](?=[^\[]*\]|\[:)")
_POSIX_CLASSES = {
    "alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "blank": r" \t", "digit": "0-9", "lower": "a-z",
    "punct": r"!-/:-@\[-`{-~", "space": r"\s", "upper": "A-Z", "xdigit": "0-9a-fA-F",
}  # fmt: skip


class TextFormat(Format):
    """A format whose files are lines of text, read as Unix tools read them."""

    takes: tuple[str, ...] = ("encoding", "since", "until")

    def __init__(self, options: InputFormat) -> None:
        super().__init__(options)
        pattern = options.get("record_start")
        self._record_start = None if pattern is None else _compile(pattern)
        self.line_by_line &= pattern is None
        self._has_ascii_line_ends = bool(text.ASCII_LINE_ENDS.match(self.codec))
        self.has_window = (options.get("since"), options.get("until")) != (None, None)
        self._is_by_time = self.has_window or options.get("by_time", False)

    def times(self, mtime_ns: int) -> Callable[[bytes], int | None]:
        """Returns a function that gives a line's time, if the line starts a record."""
        from sshmr.worker.logs.record_times import RecordTimes

        times, start = RecordTimes(mtime_ns), self._record_start
        if pattern := self.options.get("time_pattern"):
            match = re.compile(pattern.encode()).match
            return lambda line: (
                times.of_field(found.groups()[-1]) if (found := match(line)) else None
            )
        if start is None:
            return times.of
        search, as_read = start.search, self._as_read
        return lambda line: times.of(line) if search(as_read(_YEAR.sub(b"", line))) else None

    def skippable_bytes(self, file: OpenFile) -> int:
        if (since := self.options.get("since")) is None:
            return 0
        from sshmr.worker.logs.window import entry_offset

        return entry_offset(file, since, self.times(file.status().st_mtime_ns))

    def is_splittable(self, head: bytes) -> bool:
        # Only the first split sees the head, so a file that it refuses must have no others.
        return self._has_ascii_line_ends and not text.objection(head, self.encoding)

    def seek_record(self, file: OpenFile, offset: int) -> Iterator[int]:
        if not self._has_ascii_line_ends:
            yield file.size
            return
        for position in text.seek_line(file, offset, self.cr_ends_line):
            yield position
        starts: Callable[[bytes], object]
        if self._is_by_time:
            starts = self.times(file.status().st_mtime_ns)
        elif pattern := self._record_start:
            starts = lambda line: pattern.search(self._as_read(line))  # noqa: E731
        else:
            return
        for line, end in _lines_from(file, position):
            if starts(line) is not None:
                return
            yield end

    def _as_read(self, line: bytes) -> str:
        """One stored line, as `line_blocks` would give it."""
        ending = 2 if line.endswith(b"\r\n") else line.endswith(b"\n")
        errors = "surrogateescape" if self.codec == "utf-8" else "replace"
        return line[: len(line) - ending].lstrip(b"\0").decode(self.codec, errors)

    def line_blocks(
        self, reader: SplitReader, chunks: Iterator[bytes], keeps_last: text.LineTest = bool
    ) -> Iterator[bytes]:
        """Yields blocks of the window's lines, in UTF-8 and with LF. The caller counts them."""
        blocks = self.all_lines(reader, chunks, keeps_last)
        if not self.has_window:
            return blocks
        from sshmr.worker.logs.window import within_window

        return within_window(reader, blocks, self.times(reader.split["file"]["mtime_ns"]))

    def all_lines(
        self, reader: SplitReader, chunks: Iterator[bytes], keeps_last: text.LineTest = bool
    ) -> Iterator[bytes]:
        starts_file = reader.split["start"] == 0
        chunks = text.as_utf8(chunks, self.encoding, starts_file)
        only_cr = False
        if not self.cr_ends_line:
            chunks = text.without_leading_nuls(chunks, reader.skipped)
            if starts_file:  # any other split follows an LF
                only_cr, chunks = text.has_only_cr_endings(chunks)
        chunks = text.with_lf_endings(chunks, self.cr_ends_line or only_cr)
        if only_cr:
            chunks = text.without_leading_nuls(chunks, reader.skipped)
        return text.whole_lines(chunks, limits.LINE_BYTES, keeps_last=keeps_last)


class Lines(TextFormat):
    takes: tuple[str, ...] = ("encoding", "record_start", "since", "until")
    line_by_line = True

    def blocks(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[bytes]:
        if self._record_start:
            for records in self._multiline(reader, chunks, self._record_start):
                yield text.to_bytes("\n".join([*map(_as_one_line, records), ""]))
            return
        for block in self.line_blocks(reader, chunks):
            reader.advance_lines(count_lines(block))
            yield block

    def batches(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[list[Any]]:
        if self._record_start:
            yield from self._multiline(reader, chunks, self._record_start)
            return
        for block in self.line_blocks(reader, chunks):
            lines = _split(block)
            reader.advance_lines(len(lines))
            yield lines

    def _multiline(
        self, reader: SplitReader, chunks: Iterator[bytes], record_start: re.Pattern[str]
    ) -> Iterator[list[str]]:
        held: list[str] = []  # the last record so far, in pieces of whole lines
        held_line, held_size = 1, 0
        for block in self.line_blocks(reader, chunks):
            lines = _split(block)
            first_line = reader.lines + 1
            reader.lines += len(lines)
            starts = list(itertools.compress(itertools.count(), map(record_start.search, lines)))
            edges = [0, *starts, len(lines)]
            rest, *records = ["\n".join(lines[a:b]) for a, b in zip(edges, edges[1:])]
            if edges[1]:
                held.append(rest)
                held_size += len(rest) + 1
            if held_size > limits.LINE_BYTES + 1:
                raise Malformed(
                    f"a record is longer than {limits.LINE_BYTES // limits.MIB} MiB",
                    "check that --record-start matches the first line of each record",
                    held_line,
                )
            if not starts:
                continue
            numbers = [first_line + start for start in starts]
            if held:
                records.insert(0, "\n".join(held))
                numbers.insert(0, held_line)
            held, held_line = [records.pop()], numbers.pop()
            held_size = len(held[0]) + 1
            if records:
                reader.advance(numbers)
                yield records
        if held:
            reader.advance([held_line])
            yield ["\n".join(held)]


class Raw(Lines):
    takes: tuple[str, ...] = ("record_start", "since", "until")
    cr_ends_line = False

    def is_splittable(self, head: bytes) -> bool:
        return True

    def all_lines(
        self, reader: SplitReader, chunks: Iterator[bytes], keeps_last: object = None
    ) -> Iterator[bytes]:
        if self._is_by_time and reader.split["start"] == 0:  # or all lines would get one time
            only_cr, chunks = text.has_only_cr_endings(chunks)
            chunks = text.with_lf_endings(chunks, True) if only_cr else chunks
        return text.whole_lines(chunks, limits.LINE_BYTES)

    def batches(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[list[Any]]:
        if self._record_start:
            return (list(map(text.to_bytes, batch)) for batch in super().batches(reader, chunks))
        return (block.split(b"\n")[:-1] for block in self.blocks(reader, chunks))

    def _as_read(self, line: bytes) -> str:
        return line.rstrip(b"\n").decode("utf-8", "surrogateescape")


def _lines_from(file: OpenFile, position: int) -> Iterator[tuple[bytes, int]]:
    """Yields each stored line with the offset of its end, and leading NULs shortened."""
    line = bytearray()
    while window := file.at(position, limits.SCAN_BYTES):
        *ended, rest = window.split(b"\n")
        for piece in ended:
            position += len(piece) + 1
            yield bytes(line) + piece + b"\n", position
            line.clear()
        position += len(rest)
        if len(line) <= limits.LINE_BYTES:  # whoever owns a longer line refuses it
            line += rest
        if line[:2] == b"\0\0":
            line[:] = b"\0" + line.lstrip(b"\0")
    if line:
        yield bytes(line), position


def _compile(pattern: str) -> re.Pattern[str]:
    """Compiles Python's syntax, and classes such as [[:digit:]] that it would silently misread."""
    try:
        return re.compile(_POSIX_CLASS.sub(lambda found: _POSIX_CLASSES[found[1]], pattern))
    except (re.error, KeyError) as error:
        raise Refusal(
            f"a record's start is not a regular expression that sshmr knows: {error}",
            next=r"write it as for Python's re module, such as '^\d{4}-\d\d-\d\d'",
        ) from None


def _split(block: bytes) -> list[str]:
    lines = block.decode("utf-8", "surrogateescape").split("\n")
    lines.pop()
    return lines


def _as_one_line(record: str) -> str:
    """Escapes all but tabs, so that a command finds the same fields as in a record of one line."""
    return "\t".join(map(escape, record.split("\t"))) if "\t" in record else escape(record)
