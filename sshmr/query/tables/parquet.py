"""The table of Parquet files."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from sshmr.query.binder import Binder, Column, Rejected
from sshmr.query.tables.base import InputTable, Parse
from sshmr.query.tables.options import canonical_type
from sshmr.worker.inputs import InputFile, InputFormat
from sshmr.worker.sql.model import RAW
from sshmr.worker.sql.quoting import name
from sshmr.worker.sql.sample import Sample


class ParquetTable(InputTable):
    kind = "parquet"

    def input_format(self) -> InputFormat:
        return InputFormat(name="bytes")

    def can_cut(self, file: InputFile) -> bool:
        return True

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        types: dict[str, dict[str, None]] = {}
        spellings: dict[str, str] = {}
        for schema in (schema for sample in samples for schema in sample["parquet"]):
            for column, type_name in schema.items():
                types.setdefault(spellings.setdefault(column.lower(), column), {})[type_name] = None
        self._may_round: set[str] = set()
        self._own = [Column(c, self._common(binder, c, list(some))) for c, some in types.items()]
        return list(self._own)

    def _common(self, binder: Binder, column: str, written: list[str]) -> str:
        types = [canonical_type(binder, type_name) for type_name in written]
        if len(types) == 1:
            return types[0]
        try:
            union = " UNION ALL ".join(f"SELECT NULL::{type_name}" for type_name in types)
            common = binder.describe(union)[0].type
        except Rejected:
            common = "VARCHAR"
        if common == "VARCHAR" and {"VARCHAR", '"NULL"'} != set(types):
            self.notes[column] = f"its files have the types {' and '.join(types)}"
        if common in ("FLOAT", "DOUBLE") and not set(types) <= {"FLOAT", "DOUBLE", '"NULL"'}:
            self._may_round.add(column)
            return "DOUBLE"
        return common

    def cells(self) -> list[str]:
        return [f"NULL::{type_name} AS {name(column)}" for column, type_name in self._own]

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        labels = {column: f"p{index}" for index, column in enumerate(used)}
        items = "".join(f"{name(column)} AS {label}, " for column, label in labels.items())
        parse.sql = f"FROM (SELECT {items}_split AS file, _row AS row FROM {RAW})"
        parse.values.update(labels)
        for column in self._may_round.intersection(used):
            parse.reject(
                f"isfinite({labels[column]}) AND abs({labels[column]}) >= {2**53}",
                f"{labels[column]}::VARCHAR",
                f"{column} is a DOUBLE in only some files, and this value may be rounded",
                "read those files as a table of their own",
            )
