"""`read_lines`: each line as it is."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from sshmr.query.binder import Binder, Column
from sshmr.query.tables.base import InputTable, Parse
from sshmr.query.tables.typed import unescaped
from sshmr.worker.sql.sample import Sample


class LinesTable(InputTable):
    needs_sample = False

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        return [Column("line", "VARCHAR")]

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        parse.values["line"] = "line" if self.options.record_start is None else unescaped("line")
