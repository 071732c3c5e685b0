"""The table of CSV files."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Sequence

from sshmr.errors import UsageError
from sshmr.query.binder import Binder, Column
from sshmr.query.tables.base import Parse, merged_profile
from sshmr.query.tables.typed import TextTable, unescaped
from sshmr.worker.inputs import InputFile, InputFormat
from sshmr.worker.inputs.formats.table_dialect import Dialect
from sshmr.worker.sql.inference import Profile, merge, new_profile
from sshmr.worker.sql.model import Reading
from sshmr.worker.sql.records import column_names
from sshmr.worker.sql.sample import MOST_COLUMNS, Sample


class CsvTable(TextTable):
    kind = "csv"

    @property
    def reading(self) -> Reading:
        return Reading(kind="csv", format=self.input_format(), names=self.options.given_names)

    def can_cut(self, file: InputFile) -> bool:
        """Only in the usual dialect can a row's start be found without reading from the top."""
        return file["splittable"] and Dialect.of(self.input_format()) == Dialect()

    def input_format(self) -> InputFormat:
        options = self.options
        return InputFormat(
            name="csv",
            encoding=options.encoding,
            delimiter=options.delim,
            header_line=0 if options.header is False else None,
            doubtful_header=self._doubtful_header(),
            quote=options.quote,
            escape=options.escape,
            comment=options.comment,
            skip=options.skip,
            null_padding=options.null_padding,
            given_names=len(options.given_names),
            skip_bad=self.skips_bad,
        )

    def _doubtful_header(self) -> str:
        """Without given names, files that lack a header could not be matched with the others."""
        if self.options.header:
            return "header"
        return "record" if self.options.given_names else "error"

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        profiles: dict[str, Profile] = {}
        spellings: dict[str, str] = {}
        for column, profile in merged_profile(samples)["fields"].items():
            merge(
                profiles.setdefault(spellings.setdefault(column.lower(), column), new_profile()),
                profile,
            )
        if not profiles:
            profiles = {column: new_profile() for column in self.options.given_names}
        if any(len(sample["profile"]["fields"]) >= MOST_COLUMNS for sample in samples):
            raise UsageError(
                f"{self.label} has {MOST_COLUMNS:,} columns or more, which is too many"
            )
        if self.options.columns and len(profiles) != len(self.options.columns):
            raise UsageError(
                f"{self.label} has {len(profiles)} columns, "
                f"but its option columns names {len(self.options.columns)}",
                next="name them all, or give only some of their types with types = {name: 'TYPE'}",
            )
        self._cells = list(profiles)
        if self.options.normalize_names:
            query = "FROM duckdb_keywords() WHERE keyword_category <> 'column_name'"
            keywords = {row["keyword_name"] for row in binder.rows(query)}
            names = [_normalized(column, keywords) for column in profiles]
            names = column_names(names, self.options.given_names)
            profiles = dict(zip(names, profiles.values(), strict=True))
        self._positions = {column: index for index, column in enumerate(profiles)}
        return self.typed_columns(binder, profiles)

    def cells(self) -> list[str]:
        return self._cells

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        texts = {column: f"c{self._positions[column]}" for column in used}
        self.convert(
            parse, {c: unescaped(text) if self.is_text(c) else text for c, text in texts.items()}
        )


def _normalized(column: str, keywords: Collection[str]) -> str:
    plain = unicodedata.normalize("NFKD", column).encode("ascii", "ignore").decode().lower()
    words = "_".join(re.sub(r"[^\w\s]", "", plain).split())
    return words if words and not (words[0].isdigit() or words in keywords) else f"_{words}"
