"""Parses the rows of a table whose layout is known.

Most blocks are regular: every row is a record, of the right width, with ordinary quoting. That is
checked on the whole block at once, with no Python code per row. Other blocks go row by row.
"""

from __future__ import annotations

import csv
import functools
import io
import itertools
import re
from collections import deque
from typing import Iterable, Iterator, NamedTuple, Sequence

from sshmr.worker.codec.escaping import escape
from sshmr.worker.inputs import limits, text
from sshmr.worker.inputs.formats.table_layout import Dialect, Layout, filled_width
from sshmr.worker.inputs.model import Malformed, MalformedLine
from sshmr.worker.inputs.reader import SplitReader
from sshmr.worker.shuffle.runs import count_lines

_STRAY_QUOTE = re.compile(rb'"(?:x|(?<=x"))')
_NUL = "the table holds a NUL byte", "check the file for damage, or name its --encoding"
_QUOTING_FIX = 'put a cell with quotes inside "…", and double each quote in it'


def split_rows(block: bytes) -> list[str]:
    """Splits into lines that keep their endings, as the csv module wants them."""
    return io.StringIO(block.decode("utf-8", "surrogateescape"), newline="").readlines()


class Rows(NamedTuple):
    """A batch of records: either `text`, their checked lines as stored, or `parsed` cells."""

    layout: Layout
    text: bytes = b""
    parsed: Sequence[list[str]] = ()

    def cells(self) -> Iterable[Sequence[str]]:
        separator = self.layout.separator
        if not self.text:
            return self.parsed
        if b'"' in self.text:
            return csv.reader(split_rows(self.text), delimiter=separator)
        cells = _with_lf(self.text)[:-1].decode().replace("\n", separator).split(separator)
        return zip(*[iter(cells)] * self.layout.width)

    def as_tab_separated(self) -> bytes:
        separator = self.layout.separator.encode()
        stretches = self.text.split(b'"') if b'"' in self.text else [self.text]
        outside = b'"'.join(stretches[::2])
        if not outside or b"\\" in outside or (separator != b"\t" and b"\t" in outside):
            return "".join(["\t".join(map(escape, row)) + "\n" for row in self.cells()]).encode()
        outside = _with_lf(outside).replace(separator, b"\t")
        if len(stretches) == 1:
            return outside
        stretches[1::2] = escape(b'"'.join(stretches[1::2]).decode()).encode().split(b'"')
        stretches[::2] = outside.split(b'"')
        if b'""' in outside:  # two quoted stretches that touch stand for a quote
            stretches[2::2] = [stretch or b'"' for stretch in stretches[2::2]]
        return b"".join(stretches)


@functools.lru_cache(maxsize=16)
class _BlockCheck:
    def __init__(self, separator: bytes, header: tuple[str, ...]) -> None:
        self._row_shape = separator * (len(header) - 1) + b"\n"
        self._not_shape = bytes(set(range(256)) - set(separator + b"\n"))
        kinds = {**dict.fromkeys(separator + b"\n", ord(",")), ord('"'): ord('"')}
        self._byte_kinds = bytes(kinds.get(byte, ord("x")) for byte in range(256))
        names = [re.escape(text.to_bytes(name.replace('"', '""'))) for name in header]
        again = re.escape(separator).join(b'"?%s"?' % name for name in names)
        self._no_record = re.compile(rb'\n(?:[ \t"%s]*|%s)\n' % (re.escape(separator), again))

    def count_rows(self, block: bytes) -> int:
        """The number of rows in a regular block, or else 0."""
        outline = block  # with one quote in place of each quoted stretch
        if b'"' in block:
            stretches = block.split(b'"')
            outline = b'"'.join(stretches[::2])
            if len(stretches) % 2 == 0 or _STRAY_QUOTE.search(outline.translate(self._byte_kinds)):
                return 0
        shapes = outline.translate(None, self._not_shape)
        count = len(shapes) // len(self._row_shape)
        is_regular = shapes == self._row_shape * count and not self._no_record.search(b"\n" + block)
        return count if is_regular else 0


class RowParser:
    def __init__(self, reader: SplitReader, layout: Layout, blocks: Iterator[bytes]) -> None:
        self._reader = reader
        self._layout = layout
        self._dialect = Dialect.of(reader.format.options)
        self._parser = functools.partial(
            self._dialect.reader, separator=layout.separator, spaced=layout.spaced, strict=True
        )
        # In a table of one column, a value may well equal the header.
        self._header = layout.header[: layout.width] if layout.width > 1 else None
        # Joined files repeat their titles. Those that are padded to the table's width pass for
        # records until the header follows, so that many records are held back.
        self._padded_titles = [title for title in layout.titles if len(title) >= layout.width]
        self._held: list[tuple[int, list[str]]] = []
        blocks = filter(None, blocks)
        self._blocks = self._after_header(blocks) if reader.split["start"] == 0 else blocks
        self._ahead: deque[bytes] = deque()  # blocks that were read in search of a closing quote

    def parse(self) -> Iterator[Rows]:
        while block := self._ahead.popleft() if self._ahead else next(self._blocks, b""):
            is_readable = not _unreadable(block)
            if is_readable and self._take_if_regular(block):
                yield Rows(self._layout, text=block)
                continue
            self._row_by_row(split_rows(block), is_readable)
            yield from self._release(len(self._held) - len(self._padded_titles))
        yield from self._release(len(self._held))

    def _release(self, count: int) -> Iterator[Rows]:
        if count > 0:
            records, self._held = self._held[:count], self._held[count:]
            self._reader.advance([line for line, _ in records])
            yield Rows(self._layout, parsed=[cells for _, cells in records])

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
                if len(head) == layout.lines and layout.header_line:
                    self._check_header(b"".join(head[layout.header_line - 1 :]))
            if block:
                yield block

    def _check_header(self, header: bytes) -> None:
        """Refuses a broken header, even under --skip-bad. The layout was found leniently."""
        problem = _unreadable(header)
        try:
            list(self._parser(split_rows(header)))
        except csv.Error:
            problem = problem or ("a quote is misplaced or never closed", _QUOTING_FIX)
        if problem:
            raise Malformed(*problem, self._layout.header_line)

    def _take_if_regular(self, block: bytes) -> bool:
        reader, layout = self._reader, self._layout
        block, separator = _with_lf(block), layout.separator.encode()
        is_special = len(separator) > 1 or layout.spaced or self._padded_titles
        if is_special or b"\r" in block or self._dialect.matters_in(block):
            return False
        check = _BlockCheck(separator, tuple(layout.header[: layout.width]))
        if not (count := check.count_rows(block)):
            return False
        if count == count_lines(block):
            reader.advance_lines(count)
            return True
        lines = block.split(b"\n")[:-1]
        quotes = itertools.accumulate(map(bytes.count, lines, itertools.repeat(b'"')), initial=0)
        numbered = zip(range(reader.lines + 1, reader.lines + len(lines) + 1), quotes)
        reader.advance([line for line, quotes_before in numbered if quotes_before % 2 == 0])
        reader.lines += len(lines)
        return True

    def _row_by_row(self, lines: list[str], is_readable: bool) -> None:
        """Holds the records that start in these lines. The last may end in a later block."""
        reader, layout = self._reader, self._layout
        width, header, first_line = layout.width, self._header, reader.lines + 1
        taken = 0
        while taken < len(lines):
            offset, ahead = taken, self._lines_ahead(first_line + len(lines))
            parser = self._parser(itertools.chain(lines[offset:], ahead))
            try:
                for cells in parser:
                    line, end = first_line + taken, offset + parser.line_num
                    is_checked = is_readable and end <= len(lines)
                    if not is_checked and (problem := _unreadable(text.to_bytes("".join(cells)))):
                        reader.reject(line, *problem)
                    elif len(cells) == width and cells[0].strip() and cells != header:
                        self._held.append((line, cells))
                    elif not self._dialect.is_comment(lines[taken]):
                        self._take_unusual(line, cells)
                    taken = end
                    if taken >= len(lines):
                        break
            except (csv.Error, MalformedLine) as error:
                problem = "a quote is misplaced", _QUOTING_FIX
                if isinstance(error, MalformedLine):
                    problem = error.message, error.fix
                elif "NUL" in str(error):  # before Python 3.11
                    problem = _NUL
                # Only the row's first line is bad: the quote may have swallowed good ones.
                reader.reject(first_line + taken, *problem)
                taken += 1
        reader.lines += taken
        while taken > len(lines):  # the last row has used some of the blocks ahead
            taken -= len(lines)
            lines = split_rows(self._ahead.popleft())
            if lines[taken:]:
                self._ahead.appendleft(text.to_bytes("".join(lines[taken:])))

    def _lines_ahead(self, line: int) -> Iterator[str]:
        """Yields the lines from `line` on, and keeps their blocks in case the quote is stray."""
        size = 0
        for index in itertools.count():
            if size > limits.ROW_BYTES:
                message = f"a row is longer than {limits.ROW_BYTES // limits.MIB} MiB"
                raise MalformedLine(message, "look for a quote that is never closed")
            try:
                if index == len(self._ahead):
                    self._ahead.append(next(self._blocks))
            except StopIteration:
                raise MalformedLine("a quote is never closed", _QUOTING_FIX) from None
            except MalformedLine as error:
                raise Malformed(error.message, error.fix, line) from None
            lines = split_rows(self._ahead[index])
            size, line = size + len(self._ahead[index]), line + len(lines)
            yield from lines

    def _take_unusual(self, line: int, cells: list[str]) -> None:
        reader, layout = self._reader, self._layout
        if reader.format.options.get("null_padding") and cells and cells not in layout.titles:
            cells += [""] * (layout.width - len(cells))
        filled = filled_width(cells)
        fits = filled <= layout.width <= len(cells)
        top = f"header on line {layout.header_line:,}" if layout.header_line else "table"
        if not filled and not (cells == [""] and layout.width == 1):  # a quoted, empty value
            reader.skipped["empty_rows"] += 1
        elif fits and cells[: layout.width] == self._header:
            reader.skipped["repeated_headers"] += 1
            self._drop_titles(line)
        elif fits:
            self._held.append((line, cells[: layout.width]))
        elif cells in layout.titles:
            reader.skipped["title_rows"] += 1
        elif layout.width < len(cells) <= len(layout.header):
            message = f"column {filled} has a value, but no name in the {top}"
            reader.reject(line, message, "name every column, in a header of one row")
        else:
            columns = f"{layout.width} {'column' if layout.width == 1 else 'columns'}"
            message = f"the {top} has {columns}, but this row has {len(cells)}"
            fix = "give each row one cell per column, and quote cells that hold the separator; "
            reader.reject(line, message, fix + "--delimiter and --header-line name another layout")

    def _drop_titles(self, line: int) -> None:
        """Takes back the titles above the repeated header on this line."""
        records, width = self._held, self._layout.width
        for title in reversed(self._padded_titles):
            if not records or records[-1][1] != title[:width]:
                break
            records.pop()
            self._reader.skipped["title_rows"] += 1
        else:
            return
        in_earlier_split = not (records or self._reader.records) and self._reader.split["start"]
        if in_earlier_split or (records and filled_width(records[-1][1]) <= filled_width(title)):
            doubt = "cannot tell whether the row above this repeated header is a record or a title"
            fix = "read the files as they were before they were joined, or remove the titles"
            raise Malformed(doubt, fix, line)


def _with_lf(block: bytes) -> bytes:
    return block.replace(b"\r\n", b"\n") if b"\r" in block else block


def _unreadable(content: bytes) -> tuple[str, str] | None:
    """What is wrong with the bytes of a row, and the fix."""
    if b"\0" in content:
        return _NUL
    try:
        content.decode()
    except UnicodeDecodeError as error:
        return text.not_utf8(error)
    return None
