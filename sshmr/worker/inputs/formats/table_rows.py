"""Parses the rows of a table whose layout is known.

A block is taken by the quickest of three ways that is exact for it: as it stands if it has no
quotes, by one call to the csv module if all its rows are regular, or else row by row.
"""

from __future__ import annotations

import csv
import io
import itertools
import operator
import re
from typing import TYPE_CHECKING, Any, Iterable, Iterator, Sequence

from sshmr.worker.codec.escaping import escape
from sshmr.worker.inputs import limits, text
from sshmr.worker.inputs.formats.table_layout import Layout, filled_width
from sshmr.worker.inputs.model import Malformed, MalformedLine

if TYPE_CHECKING:
    from sshmr.worker.inputs.reader import SplitReader

_NUL = "the table holds a NUL byte", "check the file for damage, or name its --encoding"
_QUOTING_FIX = 'put a cell with quotes inside "…", and double each quote in it'


def split_rows(block: bytes) -> list[str]:
    """The lines, with their endings, as the csv module wants them."""
    return io.StringIO(block.decode("utf-8", "surrogateescape"), newline="").readlines()


class Rows:
    """A batch of records: either `plain` LF-ended lines that have no quotes, or `parsed` cells."""

    def __init__(self, layout: Layout, plain: bytes = b"", parsed: Sequence[list[str]] = ()):
        self.layout = layout
        self.plain = plain
        self.parsed = parsed

    def cells(self) -> Iterable[Sequence[str]]:
        if not self.plain:
            return self.parsed
        separator = self.layout.separator
        cells = self.plain[:-1].decode().replace("\n", separator).split(separator)
        return zip(*[iter(cells)] * self.layout.width)

    def as_tab_separated(self) -> bytes:
        separator = self.layout.separator.encode()
        needs_escapes = b"\\" in self.plain or (separator != b"\t" and b"\t" in self.plain)
        if self.plain and not needs_escapes:
            return self.plain.replace(separator, b"\t")
        rows = list(self.cells())
        joined = "\n".join(map("\t".join, rows))
        separators = len(rows) * self.layout.width - 1
        if "\\" in joined or "\r" in joined or joined.count("\t") + joined.count("\n") > separators:
            joined = "\n".join(["\t".join(map(escape, row)) for row in rows])
        return f"{joined}\n".encode()


class RowParser:
    def __init__(self, reader: SplitReader, layout: Layout) -> None:
        self._reader = reader
        self._layout = layout
        self._dialect: dict[str, Any] = {
            "delimiter": layout.separator,
            "skipinitialspace": layout.spaced,
            "strict": True,
        }
        # In a table of one column, a value may well equal the header.
        self._header = layout.header[: layout.width] if layout.width > 1 else None
        separator = layout.separator.encode()
        self._may_be_plain = len(separator) == 1 and not layout.spaced
        self._row_shape = separator * (layout.width - 1) + b"\n"
        self._content_bytes = bytes(set(range(256)) - set(self._row_shape) - set(b'\0\r"'))
        header = re.escape(separator.join(map(_encode, self._header or [])))
        self._no_record = re.compile(rb"\n(?:[ \t%s]*|%s)\n" % (re.escape(separator), header))
        # Joined files repeat their titles. Those that are padded to the table's width pass for
        # records until the header follows, so that many records are held back.
        self._padded_titles = [title for title in layout.titles if len(title) >= layout.width]
        self._held: list[tuple[int, list[str]]] = []
        self._taken = 0

    def parse(self, blocks: Iterator[bytes]) -> Iterator[Rows]:
        if self._reader.split["start"] == 0:
            blocks = self._after_header(blocks)
        unparsed: list[bytes] = []  # starts with a row whose quote is still open
        size = tried = 0
        try:
            for block in blocks:
                unparsed.append(block)
                size += len(block)
                if size < min(2 * tried, limits.ROW_BYTES):
                    continue  # parsing a long cell anew for each block would take quadratic time
                rows, rest = self._parse_block(b"".join(unparsed), is_last=False)
                unparsed = [rest] if rest else []
                size = tried = len(rest)
                yield from rows
        except MalformedLine as error:
            line = self._reader.lines + len(split_rows(b"".join(unparsed))) + 1
            raise Malformed(error.message, error.fix, line) from None
        if unparsed or self._held:
            yield from self._parse_block(b"".join(unparsed), is_last=True)[0]

    def _after_header(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        reader, layout = self._reader, self._layout
        if layout.titles:
            reader.skipped["title_rows"] += len(layout.titles)
        head: list[bytes] = []
        for block in blocks:
            if len(head) < layout.lines:
                lines = block.splitlines(keepends=True)[: layout.lines - len(head)]
                head += lines
                block = block[sum(map(len, lines)) :]
                reader.lines = len(head)
                if len(head) == layout.lines and layout.header:
                    self._check_header(b"".join(head[layout.header_line - 1 :]))
            if block:
                yield block

    def _check_header(self, header: bytes) -> None:
        """The layout was found leniently, and no option skips a header."""
        problem = _unreadable(header)
        try:
            list(csv.reader(split_rows(header), **self._dialect))
        except csv.Error:
            problem = problem or ("a quote is misplaced or never closed", _QUOTING_FIX)
        if problem:
            raise Malformed(*problem, self._layout.header_line)

    def _parse_block(self, block: bytes, is_last: bool) -> tuple[list[Rows], bytes]:
        """The block's batch if it has records, and the unfinished row at its end."""
        is_readable = not _unreadable(block)
        may_hurry = is_readable and not self._padded_titles
        if may_hurry and (rows := self._as_plain(block) or self._as_regular(block)):
            return [rows], b""
        lines = split_rows(block)
        records, taken = self._row_by_row(lines, is_readable, is_last)
        self._reader.lines += taken
        rest = _encode("".join(lines[taken:]))
        if not records:
            return [], rest
        self._reader.advance([line for line, _ in records])
        return [Rows(self._layout, parsed=[cells for _, cells in records])], rest

    def _as_plain(self, block: bytes) -> Rows | None:
        if not self._may_be_plain or b'"' in block:
            return None
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n")
        shapes = block.translate(None, self._content_bytes)
        count = len(shapes) // len(self._row_shape)
        if shapes != self._row_shape * count or self._no_record.search(b"\n" + block):
            return None
        self._reader.advance_lines(count)
        return Rows(self._layout, plain=block)

    def _as_regular(self, block: bytes) -> Rows | None:
        lines = split_rows(block)
        try:
            rows = list(csv.reader(lines, **self._dialect))
        except csv.Error:
            return None
        if len(rows) != len(lines) or set(map(len, rows)) != {self._layout.width}:
            return None
        has_first_cells = all(map(str.strip, map(operator.itemgetter(0), rows)))
        if self._header in rows or not (has_first_cells or all(map(filled_width, rows))):
            return None
        self._reader.advance_lines(len(rows))
        return Rows(self._layout, parsed=rows)

    def _row_by_row(
        self, lines: list[str], is_readable: bool, is_last: bool
    ) -> tuple[list[tuple[int, list[str]]], int]:
        """The records with their lines, and how many of the lines were taken."""
        reader, layout = self._reader, self._layout
        records = self._held
        width, header, first_line = layout.width, self._header, reader.lines + 1
        taken = 0
        while taken < len(lines):
            # The parser goes on to the extra, empty line only if a quote is still open.
            offset = taken
            parser = csv.reader(itertools.chain(lines[offset:], [""]), **self._dialect)
            try:
                for cells in parser:
                    line, end = first_line + taken, offset + parser.line_num
                    if not is_readable and (problem := _unreadable(_encode("".join(cells)))):
                        reader.reject(line, *problem)
                    elif len(cells) == width and cells[0].strip() and cells != header:
                        records.append((line, cells))
                    else:
                        self._take_unusual(line, cells, records)
                    taken = end
                    if taken == len(lines):
                        break
            except csv.Error:
                problem = "a quote is misplaced", _QUOTING_FIX
                if offset + parser.line_num > len(lines):
                    problem = "a quote is never closed", _QUOTING_FIX
                    if sum(map(len, lines[taken:])) > limits.ROW_BYTES:
                        message = f"a row is longer than {limits.ROW_BYTES // limits.MIB} MiB"
                        problem = message, "look for a quote that is never closed"
                    elif not is_last:
                        break
                elif "\0" in lines[offset + parser.line_num - 1]:  # before Python 3.11
                    problem = _NUL
                # Only the row's first line is bad: the quote may have swallowed good ones.
                reader.reject(first_line + taken, *problem)
                taken += 1
        released = len(records) if is_last else max(0, len(records) - len(self._padded_titles))
        self._held = records[released:]
        self._taken += released
        return records[:released], taken

    def _take_unusual(
        self, line: int, cells: list[str], records: list[tuple[int, list[str]]]
    ) -> None:
        reader, layout = self._reader, self._layout
        filled = filled_width(cells)
        fits = filled <= layout.width <= len(cells)
        if not filled and not (cells == [""] and layout.width == 1):  # a quoted, empty value
            reader.skipped["empty_rows"] += 1
        elif fits and cells[: layout.width] == self._header:
            reader.skipped["repeated_headers"] += 1
            self._drop_titles(line, records)
        elif fits:
            records.append((line, cells[: layout.width]))
        elif cells in layout.titles:
            reader.skipped["title_rows"] += 1
        elif layout.width < len(cells) <= len(layout.header):
            reader.reject(
                line,
                f"column {filled} has a value, "
                f"but no name in the header on line {layout.header_line:,}",
                "name every column, in a header of one row",
            )
        else:
            reader.reject(
                line,
                f"the header on line {layout.header_line:,} has {layout.width} "
                f"{'column' if layout.width == 1 else 'columns'}, but this row has {len(cells)}",
                "give each row one cell per column, and quote cells that hold the separator; "
                "--delimiter and --header-line name another separator or header",
            )

    def _drop_titles(self, line: int, records: list[tuple[int, list[str]]]) -> None:
        width = self._layout.width
        for title in reversed(self._padded_titles):
            if records and records[-1][1] == title[:width]:
                records.pop()
                self._reader.skipped["title_rows"] += 1
                continue
            in_earlier_split = not records and not self._taken and self._reader.split["start"]
            if in_earlier_split or (
                records and filled_width(records[-1][1]) <= filled_width(title)
            ):
                raise Malformed(
                    "cannot tell whether the row above this repeated header is a record or a title",
                    "read the files as they were before they were joined, or remove the titles",
                    line,
                )
            return


def _encode(content: str) -> bytes:
    return content.encode("utf-8", "surrogateescape")


def _unreadable(content: bytes) -> tuple[str, str] | None:
    """What is wrong with the bytes of a row, and the fix."""
    if b"\0" in content:
        return _NUL
    try:
        if not content.isascii():
            content.decode()
    except UnicodeDecodeError as error:
        return text.not_utf8(error)
    return None
