"""What `sshmr.sql` returns."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sshmr.errors import UsageError
from sshmr.store.manifest import Manifest


@dataclass(frozen=True)
class Table:
    """The result of a query."""

    columns: list[str]
    types: list[str]  # DuckDB's names for them
    _rows: list[tuple[Any, ...]] | None  # None where they went to a folder
    manifest: Manifest
    _zone: str = "UTC"  # in which the query ran

    @property
    def rows(self) -> list[tuple[Any, ...]]:
        if self._rows is None:
            raise UsageError("the rows are in the output folder", next="or leave out output=")
        return self._rows

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        size = "in a folder" if self._rows is None else f"of {len(self._rows):,} rows"
        return f"<sshmr.Table {size}: {', '.join(self.columns)}>"

    def df(self) -> Any:
        """Returns a DataFrame of pandas, which must be installed. Whole numbers stay whole."""
        import pandas

        def series(index: int) -> Any:
            cells = [row[index] for row in self.rows]
            if re.fullmatch(r"U?\w*INT(EGER)?", self.types[index]) and None in cells:
                fits = all(cell is None or abs(cell) < 2**63 for cell in cells)
                return pandas.Series(cells, dtype="Int64" if fits else object)
            zoned = (cell is None or getattr(cell, "tzinfo", None) for cell in cells)
            if self.types[index] == "TIMESTAMP WITH TIME ZONE" and all(zoned):  # infinity has none
                return pandas.Series(cells, dtype=pandas.DatetimeTZDtype("us", self._zone))
            return pandas.Series(cells)

        frame = pandas.DataFrame({index: series(index) for index in range(len(self.columns))})
        frame.columns = self.columns
        return frame
