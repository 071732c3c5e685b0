"""Finds where a row of a table starts near any offset, without reading from the top.

A line end is a row's end unless it is inside quotes. Only a run of an odd number of quotes changes
that, and most runs tell the state that follows them whatever came before:

- After text, the run closes a cell or is part of an unquoted one, so what follows is outside.
- Between a cell's start and text, it opens the cell, so what follows is inside.
- Between two separators or line ends, it may do either, and so reverses the state.

The search goes back to the nearest run of the first two kinds. It is exact for a valid table. The
reader checks it too, since a split that ended inside quotes would not parse.
"""

from __future__ import annotations

import re
import sys
from typing import Iterator

from sshmr.worker.inputs import limits, line_ends
from sshmr.worker.inputs.planned import OpenFile

_ODD_RUN = re.compile(rb'"(?<!"")(?:"")*(?!")')
_CONTEXT_BYTES = 1024


class RowFinder:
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
        return max(line_ends.seek_line(self._file, offset, cr_ends_line=True))

    def _is_inside_quotes(self, offset: int) -> bool:
        reversed_since = False
        for start, end in self._runs_before(offset):
            before = self._file.at(max(0, start - _CONTEXT_BYTES), min(start, _CONTEXT_BYTES))
            before = before.rstrip(b" ") if self._spaced else before
            # The reader drops the BOMs and NULs that start a line.
            starts_line = before.rstrip(b"\0\xef\xbb\xbf")[-1:] in b"\r\n"
            if not starts_line and not before.endswith(self._cell_ends):
                return reversed_since
            after = self._file.at(end, 4)
            if after and not after.startswith(self._cell_ends):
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
