"""The table of CSV files."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from sshmr.errors import UsageError
from sshmr.query.binder import Binder, Column
from sshmr.query.tables.base import Parse, by_name
from sshmr.query.tables.typed import TextTable, unescaped
from sshmr.worker.inputs import InputFile, InputFormat
from sshmr.worker.inputs.formats.table_layout import Dialect
from sshmr.worker.sql.inference import merged
from sshmr.worker.sql.records import column_names
from sshmr.worker.sql.sample import MOST_COLUMNS, Sample


class CsvTable(TextTable):
    kind = "csv"

    def can_cut(self, file: InputFile) -> bool:
        """Whether it has the usual dialect, in which a row's start can be found from any byte."""
        return file["splittable"] and Dialect.of(self.input_format()) == Dialect()

    def input_format(self) -> InputFormat:
        options = self.options
        # Without given names, files that lack a header could not be matched with the others.
        doubtful = "header" if options.header else "record" if options.given_names else "error"
        return InputFormat(
            name="csv",
            encoding=options.encoding,
            delimiter=options.delim,
            header_line=0 if options.header is False else None,
            doubtful_header=doubtful,
            quote=options.quote,
            escape=options.escape,
            comment=options.comment,
            skip=options.skip,
            null_padding=options.null_padding,
            given_names=len(options.given_names),
            skip_bad=self.skips_bad,
        )

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        found = by_name(entry for sample in samples for entry in sample["columns"].items())
        profiles = {column: merged(some) for column, some in found.items()}
        profiles = profiles or {column: merged() for column in self.options.given_names}
        if any(len(sample["columns"]) >= MOST_COLUMNS for sample in samples):
            raise UsageError(f"{self.label} has {MOST_COLUMNS:,} columns or more: too many")
        if (given := self.options.columns) and len(profiles) != len(given):
            message = f"{self.label} has {len(profiles)} columns, but the option names {len(given)}"
            raise UsageError(message, next="name them all, or give some as types = {name: 'TYPE'}")
        self.cells = list(profiles)
        if self.options.normalize_names:
            reserved = binder.rows("FROM duckdb_keywords() WHERE keyword_category <> 'column_name'")
            keywords = {row["keyword_name"] for row in reserved}
            plain = [_normalized(column, keywords) for column in profiles]
            names = column_names(plain, self.options.given_names)
            profiles = dict(zip(names, profiles.values(), strict=True))
        return self.typed_columns(binder, profiles)

    def fields(self, parse: Parse, used: Collection[str]) -> dict[str, str]:
        return {
            column: unescaped(f"c{n}") if one.type == "VARCHAR" or one.is_given else f"c{n}"
            for n, (column, one) in enumerate(self._conversions.items())
        }


def _normalized(column: str, keywords: Collection[str]) -> str:
    """Returns the name that DuckDB's normalize_names gives."""
    plain = unicodedata.normalize("NFKD", column).encode("ascii", "ignore").decode().lower()
    words = "_".join(re.sub(r"[^\w\s]", "", plain).split())
    return words if words and not (words[0].isdigit() or words in keywords) else f"_{words}"
