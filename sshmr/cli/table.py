"""Lays out rows in aligned columns. No row or value is cut."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest

from rich.cells import cell_len

from sshmr.wording import printable

MEASURED_ROWS = 10_000  # a later value that is wider only pushes its own row out
_FIGURE = re.compile(r"(-?\d+(\.\d+)?(e[-+]?\d+)?( B| .iB)?|NULL)?")


def aligned(table: Iterable[Iterable[str]], underline: bool = False) -> Iterator[str]:
    """Yields a line for each row. The first is the header, and a later one may be shorter."""
    rows = (list(map(printable, row)) for row in table)
    header, *measured = islice(rows, MEASURED_ROWS)
    columns = list(zip_longest(header, *measured, fillvalue=""))
    widths = [max(map(cell_len, column)) for column in columns]
    figures = [all(map(_FIGURE.fullmatch, column[1:])) for column in columns]

    def padded(cell: str, width: int, is_figure: bool) -> str:
        gap = " " * (width - cell_len(cell))
        return gap + cell if is_figure else cell + gap

    rules = [["─" * width for width in widths]] if underline else []
    for row in chain([header], rules, measured, rows):
        yield "  ".join(map(padded, row, widths, figures)).rstrip()
