"""Reads the rows of a CSV table, each as wide as its header."""

from __future__ import annotations

import collections
import csv
import io
import itertools
from typing import Any, Iterable, Iterator, List, Tuple

from sshmr.worker.codec.escaping import escape
from sshmr.worker.errors import Refusal
from sshmr.worker.inputs import limits
from sshmr.worker.inputs.model import Malformed, MalformedLine
from sshmr.worker.inputs.table_layout import SAMPLE_LINES, find_layout, is_filled, without_empty_end
from sshmr.worker.inputs.text import decode_strictly, line_at

_Row = Tuple[int, List[str]]  # the line on which it starts, and its cells


class Table:
    def __init__(self, blocks: Iterable[bytes], separator: str | None) -> None:
        if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
            raise Refusal(
                f"{separator!r} cannot separate cells", next="give --delimiter one character"
            )
        self._blocks = blocks
        self._separator = separator
        self._header: list[str] = []
        self._header_line = 0
        self._bytes_fed = 0
        self._bytes_at_last_row = 0

    def batches(self) -> Iterator[tuple[list[list[str]], list[int]]]:
        """Yield about a block of rows at a time, with the line on which each starts."""
        rows: list[list[str]] = []
        numbers: list[int] = []
        header_cells = None
        width = size = 0
        for line, cells in self._rows():
            if header_cells is None:
                header_cells = cells
                self._header = [name.strip() for name in without_empty_end(cells)]
                self._header_line, width = line, len(self._header)
                continue
            rows.append(cells if len(cells) == width else self._fit(cells, line, header_cells))
            numbers.append(line)
            size += len("".join(cells)) + width
            if size >= limits.BLOCK_BYTES:
                yield rows, numbers
                rows, numbers, size = [], [], 0
        if rows:
            yield rows, numbers

    def as_dicts(self, rows: list[list[str]]) -> list[dict[str, str]]:
        header = self._header
        name, uses = collections.Counter(header).most_common(1)[0]
        if uses > 1:
            raise Malformed(
                f"{uses} columns " + (f"are named {name!r}" if name else "have no name"),
                "give each column its own name, or use a command, which gets cells by position",
                self._header_line,
            )
        return [dict(zip(header, row)) for row in rows]

    def _rows(self) -> Iterator[_Row]:
        """The header, and then the records."""
        csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.ROW_BYTES))
        lines = itertools.chain.from_iterable(self._lines_by_block())
        sample = _sample(lines)
        separator, spaced, skipped = find_layout(sample, self._separator)
        dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": spaced}
        titles = [cells for cells in csv.reader(sample[:skipped], **dialect) if is_filled(cells)]
        body = itertools.chain(sample[skipped:], lines)
        return _without_repeated_heads(self._parse(body, dialect, skipped), titles)

    def _parse(self, lines: Iterator[str], dialect: dict[str, Any], skipped: int) -> Iterator[_Row]:
        reader = csv.reader(lines, strict=True, **dialect)
        line = skipped + 1
        try:
            for cells in reader:
                if cells and (cells[0].strip() or is_filled(cells)):
                    yield line, cells
                line = skipped + reader.line_num + 1
                self._bytes_at_last_row = self._bytes_fed
        except _EndlessRow:
            raise Malformed(
                f"a row is longer than {limits.ROW_BYTES // limits.MIB} MiB",
                "look for a quote that is never closed",
                line,
            ) from None
        except csv.Error as error:
            unclosed = "end of data" in str(error)
            raise Malformed(
                "a quote is never closed" if unclosed else f"a quote is misplaced ({error})",
                'put a cell with quotes inside "…", and double each quote in it',
                line,
            ) from None

    def _lines_by_block(self) -> Iterator[list[str]]:
        count = 0
        try:
            for block in self._blocks:
                if self._bytes_fed - self._bytes_at_last_row > limits.ROW_BYTES:
                    raise _EndlessRow
                if b"\0" in block:  # the csv module accepts it only from Python 3.11 on
                    raise Malformed(
                        "the table holds a NUL byte",
                        "check the file for damage, or name its encoding with --encoding",
                        line_at(block, block.index(b"\0"), count),
                    )
                lines = io.StringIO(decode_strictly(block, count), newline="").readlines()
                count += len(lines)
                self._bytes_fed += len(block)
                yield lines
        except MalformedLine as error:
            raise Malformed(error.message, error.fix, count + 1) from None

    def _fit(self, cells: list[str], line: int, header_cells: list[str]) -> list[str]:
        width = len(self._header)
        if len(without_empty_end(cells)) <= width < len(cells):
            return cells[:width]
        if width < len(cells) <= len(header_cells):
            raise Malformed(
                f"column {len(without_empty_end(cells))} has a value, "
                f"but no name in the header on line {self._header_line:,}",
                "name every column, in a header of one row",
                line,
            )
        raise Malformed(
            f"the header on line {self._header_line:,} has {width} "
            f"column{'s' * (width > 1)}, but this row has {len(cells)}",
            "give each row one cell per column, quote cells that hold the separator, "
            "and remove titles and footnotes; --delimiter names another separator",
            line,
        )


class _EndlessRow(Exception):
    pass


def _without_repeated_heads(rows: Iterator[_Row], titles: list[list[str]]) -> Iterator[_Row]:
    """Files that were joined repeat the header, and the titles above it."""
    first = next(rows, None)
    if first is None:
        return
    yield first
    header = first[1] if len(without_empty_end(first[1])) > 1 else None  # or a value may equal it
    held: collections.deque[_Row] = collections.deque()
    for row in rows:
        if row[1] == header:
            _drop_titles(held, titles)
            yield from held
            held.clear()
        elif not titles:
            yield row
        else:
            held.append(row)
            if len(held) > len(titles):
                yield held.popleft()
    yield from held


def _drop_titles(rows: collections.deque[_Row], titles: list[list[str]]) -> None:
    """From the end of the rows that come just before a repeated header."""
    for (line, cells), title in zip(reversed(list(rows)), reversed(titles)):
        if len(without_empty_end(cells)) > len(without_empty_end(title)):
            return
        if cells != title:
            raise Malformed(
                f"cannot tell whether the row that starts {cells[0][:40]!r} is a record, "
                "or a title above the repeated header",
                "read the files as they were before they were joined, or remove the titles",
                line,
            )
        rows.pop()


def _sample(lines: Iterator[str]) -> list[str]:
    sample = []
    size = filled = 0
    for line in lines:
        sample.append(line)
        size += len(line)
        filled += not line.isspace()
        if filled >= SAMPLE_LINES or size >= limits.MIB:
            break
    return sample


def as_tab_separated(rows: list[list[str]]) -> bytes:
    text = "\n".join(map("\t".join, rows))
    separators = len(rows) * len(rows[0]) - 1
    if "\\" in text or "\r" in text or text.count("\t") + text.count("\n") != separators:
        text = "\n".join(["\t".join(map(escape, row)) for row in rows])
    return f"{text}\n".encode()
