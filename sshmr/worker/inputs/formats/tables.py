"""The format `csv`: the rows of a table, each as wide as its header."""

from __future__ import annotations

import collections
import csv
import itertools
import json
import re
import sys
from typing import Any, Counter, Iterator

from sshmr.worker.errors import Refusal
from sshmr.worker.inputs import limits, text
from sshmr.worker.inputs.formats.lines import TextFormat
from sshmr.worker.inputs.formats.table_layout import Layout, find_layout
from sshmr.worker.inputs.formats.table_rows import RowParser, Rows, split_rows
from sshmr.worker.inputs.model import InputFormat, Malformed, MalformedLine
from sshmr.worker.inputs.planned import OpenFile
from sshmr.worker.inputs.reader import SplitReader

# In these, a separator's byte may also be half of another character.
_DOUBLE_BYTE = re.compile(r"cp9|gb|big5|shift_jis")
_TOTAL = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)
_ODD_RUN = re.compile(rb'"(?<!"")(?:"")*(?!")')
_CONTEXT_BYTES = 1024


class Csv(TextFormat):
    """A split that is not the whole file starts with a line of JSON: the table's layout."""

    takes = ("encoding", "delimiter", "header_line")
    cr_ends_line = True  # outside quotes, as in every spreadsheet

    def __init__(self, options: InputFormat) -> None:
        super().__init__(options)
        separator = options.get("delimiter")
        if separator is not None and (len(separator) != 1 or separator in '"\r\n\0'):
            message = f"{separator!r} cannot separate cells"
            raise Refusal(message, next="give --delimiter one character")
        csv.field_size_limit(max(csv.field_size_limit(), 4 * limits.ROW_BYTES))

    def blocks(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[bytes]:
        return (rows.as_tab_separated() for rows in self.table(reader, chunks)[1])

    def batches(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[list[Any]]:
        layout, batches = self.table(reader, text.in_slices(chunks, limits.PARSED_BYTES))
        columns = tuple(layout.columns)
        for rows in batches:
            name, uses = collections.Counter(columns).most_common(1)[0]
            if uses > 1:
                raise Malformed(
                    f"{uses} columns " + (f"are named {name!r}" if name else "have no name"),
                    "give each column its own name, or use a command, which gets cells by position",
                    None if reader.split["start"] else layout.header_line,
                )
            yield list(map(dict, map(zip, itertools.repeat(columns), rows.cells())))

    def table(self, reader: SplitReader, chunks: Iterator[bytes]) -> tuple[Layout, Iterator[Rows]]:
        """Returns the layout, and the records of one block at a time."""
        start, end = reader.split["start"], reader.split["end"]
        if (start, end) == (0, reader.split["file"]["size"]):
            layout, blocks = self._find_layout(self._blocks_of(chunks, True, reader.skipped))
        else:
            first = b""
            while b"\n" not in first:
                first += next(chunks)
            line, _, first = first.partition(b"\n")
            layout = Layout(*json.loads(line))
            blocks = self._blocks_of(itertools.chain([first], chunks), start == 0, reader.skipped)
        return layout, _rows(reader, layout, blocks)

    def is_splittable(self, head: bytes) -> bool:
        # After broken quoting, only a reader that came from the top knows where rows start.
        is_exact = not self.options.get("skip_bad") and not _DOUBLE_BYTE.match(self.codec)
        return is_exact and super().is_splittable(head)

    def seek_record(self, file: OpenFile, offset: int) -> Iterator[int]:
        if not self.is_splittable(file.at(0, limits.HEAD_BYTES)):
            yield from super().seek_record(file, offset)
            return
        layout = self._stored_layout(file)
        separator = layout.separator.encode(self.codec, "replace")
        yield RowFinder(file, separator, layout.spaced, layout.lines).row_start(offset)

    def owned_bytes(self, file: OpenFile, start: int, end: int) -> Iterator[bytes]:
        if (start, end) != (0, file.size):
            yield json.dumps(self._stored_layout(file)).encode() + b"\n"
        yield from super().owned_bytes(file, start, end)

    def _stored_layout(self, file: OpenFile) -> Layout:
        blocks = self._blocks_of(file.chunks(0, file.size), True, collections.Counter())
        return self._find_layout(blocks)[0]

    def _blocks_of(
        self, chunks: Iterator[bytes], starts_file: bool, skipped: Counter[str]
    ) -> Iterator[bytes]:
        """Whole lines of UTF-8, with their own endings."""
        chunks = text.as_utf8(chunks, self.encoding, starts_file)
        chunks = text.without_leading_nuls(chunks, skipped, cr_ends_line=True)
        return map(text.without_boms, text.whole_lines(chunks, limits.ROW_BYTES, cr_ends_line=True))

    def _find_layout(self, blocks: Iterator[bytes]) -> tuple[Layout, Iterator[bytes]]:
        """The layout, and all the blocks again."""
        taken: list[bytes] = []

        def lines() -> Iterator[str]:
            count = 0
            try:
                for block in blocks:
                    taken.append(block)
                    # Before Python 3.11 the csv module stops at a NUL. The parser reports it.
                    found = split_rows(block.replace(b"\0", b"?"))
                    count += len(found)
                    yield from found
            except MalformedLine as error:
                raise Malformed(error.message, error.fix, count + 1) from None

        return find_layout(lines(), self.options), itertools.chain(taken, blocks)


def _rows(reader: SplitReader, layout: Layout, blocks: Iterator[bytes]) -> Iterator[Rows]:
    """Parses the blocks, and points out a first or last record that may be something else."""
    if layout.subheader_line and reader.split["start"] == 0:
        reader.doubts.append((layout.subheader_line, "may be units or a second header"))
    rows = None
    for rows in RowParser(reader, layout, blocks).parse():
        yield rows
    is_last = reader.split["end"] == reader.split["file"]["size"]
    if rows and is_last and (not rows.text or b"total" in rows.text[-limits.HEAD_BYTES :].lower()):
        *_, last = rows.cells()
        if _TOTAL.fullmatch(next(filter(str.strip, last), "")):
            reader.doubts.append((reader.batch_lines[-1], "may be a row of totals"))


class RowFinder:
    """Finds where a row of a table starts near any offset, without reading from the top.

    A line end is a row's end unless it is inside quotes. Only a run of an odd number of quotes
    changes that, and most runs tell the state that follows them whatever came before:

    - After text, the run closes a cell or is part of an unquoted one, so what follows is outside.
    - Between a cell's start and text, it opens the cell, so what follows is inside.
    - Between two separators or line ends, it may do either, and so reverses the state.

    The search goes back to the nearest run of the first two kinds. It is exact for a valid table.
    The reader checks it too, since a split that ended inside quotes would not parse.
    """

    def __init__(self, file: OpenFile, separator: bytes, spaced: bool, head_lines: int) -> None:
        self._file = file
        self._cell_ends = (separator, b"\n", b"\r")
        self._spaced = spaced
        self._body = 0  # the offset of the first row after the header
        for _ in range(head_lines):
            self._body = self._line_start(self._body + 1)

    def row_start(self, offset: int) -> int:
        """Finds the first row that starts at or after `offset`, and below the header."""
        offset = self._line_start(max(offset, self._body))
        while self._is_inside_quotes(offset):
            if (closing := self._next_run(offset)) is None:
                return sys.maxsize  # whoever owns this row refuses it
            offset = self._line_start(closing)
        return offset

    def _line_start(self, offset: int) -> int:
        return max(text.seek_line(self._file, offset, cr_ends_line=True))

    def _is_inside_quotes(self, offset: int) -> bool:
        reversed_since = False
        for start, end in self._runs_before(offset):
            before = self._file.at(max(0, start - _CONTEXT_BYTES), min(start, _CONTEXT_BYTES))
            before = before.rstrip(b" ") if self._spaced else before
            # The reader drops the BOMs and NULs that start a line.
            starts_line = before.rstrip(b"\0\xef\xbb\xbf")[-1:] in b"\r\n"
            if not starts_line and not before.endswith(self._cell_ends):
                return reversed_since
            if (after := self._file.at(end, 4)) and not after.startswith(self._cell_ends):
                return not reversed_since
            reversed_since = not reversed_since
        return reversed_since

    def _runs_before(self, offset: int) -> Iterator[tuple[int, int]]:
        """Yields the odd runs, nearest first, until a stretch longer than any row has none."""
        last_run = offset
        size = limits.SCAN_BYTES
        while offset > self._body and last_run - offset <= limits.ROW_BYTES:
            start = max(self._body, offset - size)
            window = self._file.at(start, offset - start)
            if start > self._body:  # a run must not be cut
                window = window.lstrip(b'"') or window
            offset -= len(window) or offset
            for run in reversed(list(_ODD_RUN.finditer(window))) if b'"' in window else ():
                last_run = offset + run.start()
                yield last_run, offset + run.end()
            size = min(2 * size, 16 * limits.SCAN_BYTES)

    def _next_run(self, offset: int) -> int | None:
        """Finds the end of the next odd run, as far as a row that the reader accepts can reach."""
        limit = offset + 3 * limits.ROW_BYTES
        while offset < limit and (window := self._file.at(offset, limits.SCAN_BYTES)):
            if run := _ODD_RUN.search(window := window.rstrip(b'"') or window):
                return offset + run.end()
            offset += len(window)
        return None
