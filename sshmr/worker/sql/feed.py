"""Pipes a map task's records into DuckDB, and remembers the file and line of each."""

from __future__ import annotations

from bisect import bisect_left
from typing import Callable, Iterator, NamedTuple, Sequence

from sshmr.worker.inputs import SplitReader, check_unchanged
from sshmr.worker.sql import records
from sshmr.worker.sql.engine import PIPE
from sshmr.worker.sql.model import TableScan

# DuckDB takes this for a header. It would drop a byte order mark from a first record.
FIRST_LINE = b"-\n"
USUAL_BLOCK_BYTES = 2 << 20
# A line is a cell of a CSV whose separator is \x01. These bytes cannot stand in such a cell.
# In a block that has any, each line is escaped, and starts with \x02 to say so.
_ESCAPES = ((b"\x02", b"\x02c"), (b"\x01", b"\x02b"), (b"\r", b"\x02a"))
_RESTORED = (
    "replace(replace(replace(line[2:], chr(2) || 'a', chr(13)), chr(2) || 'b', chr(1)), "
    "chr(2) || 'c', chr(2))"
)


class LongRecord(Exception):
    """DuckDB's buffer is too small for it, and cannot grow."""

    def __init__(self, size: int) -> None:
        self.size = size


def raw_sql(cells: int | None, numbered_files: bool, longest: int) -> str:
    """The query over the pipe, whose lines are that many `cells`, or else are text."""
    names = ["line"] if cells is None else [f"c{index}" for index in range(max(1, cells))]
    columns = ", ".join(f"{name}: 'VARCHAR'" for name in names)
    size = max(longest, USUAL_BLOCK_BYTES) + 1024
    options = (
        f"delim = chr({1 if cells is None else 9}), quote = '', escape = '', new_line = '\\n', "
        f"skip = 1, header = false, auto_detect = false, buffer_size = {size}, "
        f"max_line_size = {size}"
    )
    items = "*"
    if cells is None:
        line = f"CASE WHEN starts_with(line, chr(2)) THEN {_RESTORED} ELSE line END AS line"
        items, options = f"* REPLACE ({line})", f"{options}, force_not_null = ['line']"
    if numbered_files:
        columns = f"file: 'INTEGER', {columns}"
    source = f"read_csv('{PIPE}', columns = {{{columns}}}, {options})"
    return f"SELECT {items}, row_number() OVER () AS row FROM {source}"


def escape_line_block(block: bytes) -> bytes:
    if not any(byte in block for byte, _ in _ESCAPES):
        return block
    for byte, escaped in _ESCAPES:
        block = block.replace(byte, escaped)
    return b"\x02" + block.replace(b"\n", b"\n\x02")[:-1]


class _Batch(NamedTuple):
    last_row: int  # DuckDB numbers the rows from 1
    reader: SplitReader
    lines: Sequence[int]


class Feed:
    def __init__(
        self,
        table: TableScan,
        readers: Sequence[SplitReader],
        numbered_files: bool,
        longest: int,
        on_reading: Callable[[int], None],
    ) -> None:
        self._table, self._readers, self._numbered = table, readers, numbered_files
        self._longest, self._on_reading = longest, on_reading
        self._is_csv = table["reading"]["kind"] == "csv"
        self._open: SplitReader | None = readers[0] if readers else None
        self._batches: list[_Batch] = []
        self.sql = raw_sql(len(table["cells"]) if self._is_csv else None, numbered_files, longest)

    def blocks(self) -> Iterator[bytes]:
        yield FIRST_LINE
        rows = 0
        for number, reader in enumerate(self._readers, 1):
            self._open = reader
            self._on_reading(number - 1)
            prefix = b"%d%s" % (number, b"\t" if self._is_csv else b"\x01")
            for block in self._records(reader):
                lines = reader.batch_lines
                if lines[-1] - lines[0] == len(lines) - 1:
                    lines = range(lines[0], lines[-1] + 1)
                rows += len(lines)
                self._batches.append(_Batch(rows, reader, lines))
                self._check_length(block)
                if self._numbered:
                    block = prefix + block.replace(b"\n", b"\n" + prefix, len(lines) - 1)
                self._on_reading(number - 1)
                yield block
        self._open = None

    def _check_length(self, block: bytes) -> None:
        if len(block) > self._longest:
            size = max(map(len, block.split(b"\n")))
            if size > self._longest:
                raise LongRecord(size)

    def stop(self) -> bool:
        """Whether DuckDB left records unread. Those that it did read must be the planned ones."""
        if self._open and not self._open.copy:
            check_unchanged(self._open.split["file"])
        return self._open is not None

    def _records(self, reader: SplitReader) -> Iterator[bytes]:
        cells, blocks = self._table["cells"], records.blocks(reader, self._table["reading"])
        if not self._is_csv:
            return (escape_line_block(block) for _, block in blocks)
        return (records.rearranged(block, names, cells) for names, block in blocks if block)

    def locate(self, row: int) -> tuple[SplitReader, int]:
        """The row's split, and its line there."""
        batch = self._batches[bisect_left([batch.last_row for batch in self._batches], row)]
        return batch.reader, batch.lines[row - batch.last_row - 1]
