"""Shows a query's result on a terminal, in aligned columns. No row or value is cut."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain, islice

from rich.cells import cell_len

from sshmr.wording import printable

MEASURED_ROWS = 10_000  # a later value that is wider only pushes its own row out
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?|NULL")


def aligned(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """`blocks` are whole lines of TSV, the first of which is the header."""
    lines = (line for block in blocks for line in block.decode().split("\n")[:-1])
    rows = (list(map(printable, line.split("\t"))) for line in lines)
    header, *measured = islice(rows, MEASURED_ROWS)
    columns = list(zip(header, *measured, strict=True))
    widths = [max(map(cell_len, column)) for column in columns]
    numeric = [all(map(_NUMBER.fullmatch, column[1:])) for column in columns]
    table = chain([header, ["─" * width for width in widths]], measured, rows)

    def padded(cell: str, width: int, is_number: bool) -> str:
        gap = " " * (width - cell_len(cell))
        return gap + cell if is_number else cell + gap

    while batch := list(islice(table, 1000)):
        texts = ("  ".join(map(padded, row, widths, numeric)).rstrip() + "\n" for row in batch)
        yield "".join(texts).encode()
