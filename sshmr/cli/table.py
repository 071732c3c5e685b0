"""Lays out rows in aligned columns. No row or value is cut."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest

from rich.cells import cell_len, set_cell_size

from sshmr.wording import printable

MEASURED_ROWS = 10_000  # a later value that is wider only pushes its own row out
_MARKUP = re.compile(r"[\\|<>\[\]*`~&$]|(?<![^\W_])_|_(?![^\W_])")
_FIGURE = re.compile(r"(-?\d+(\.\d+)?(e[-+]?\d+)?( B| .iB)?|NULL)?")


def aligned(table: Iterable[Iterable[str]], screen: int | None = None) -> Iterator[str]:
    """Yields a line for each row. The first is the header, and a later one may be shorter.

    With the width of a `screen`, the header is underlined, and rows that do not fit are shown one
    record at a time.
    """
    rows = (list(map(printable, row)) for row in table)
    header, *measured = islice(rows, MEASURED_ROWS)
    columns = list(zip_longest(header, *measured, fillvalue=""))
    widths = [max(map(cell_len, column)) for column in columns]
    if screen and len(widths) > 1 and measured and sum(widths) + 2 * (len(widths) - 1) > screen:
        label_width = max(map(cell_len, header))
        for number, row in enumerate(chain(measured, rows), 1):
            yield f"── {number} ".ljust(min(screen, 40), "─")
            for name, value in zip(header, row, strict=True):
                yield f"{set_cell_size(name, label_width)}  {value}"
        return
    figures = [all(map(_FIGURE.fullmatch, column[1:])) for column in columns]

    def padded(cell: str, width: int, is_figure: bool) -> str:
        gap = " " * (width - cell_len(cell))
        return gap + cell if is_figure else cell + gap

    rules = [["─" * width for width in widths]] if screen else []
    for row in chain([header], rules, measured, rows):
        yield "  ".join(map(padded, row, widths, figures)).rstrip()


def markdown(table: Iterable[Iterable[str]]) -> Iterator[str]:
    """Yields GitHub's table, in which no value can act as markup."""
    for number, row in enumerate(table):
        cells = [_MARKUP.sub(r"\\\g<0>", cell) for cell in row]
        yield f"| {' | '.join(cells)} |"
        if not number:
            yield "| --- " * len(cells) + "|"
