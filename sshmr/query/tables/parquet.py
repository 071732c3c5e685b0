"""The table of Parquet files."""

from collections.abc import Collection, Sequence

from sshmr.query.binder import Binder, Column, Rejected
from sshmr.query.tables.base import InputTable, Parse, by_name
from sshmr.query.tables.options import canonical_type
from sshmr.query.tables.schema.text import Doubt
from sshmr.worker.inputs import InputFile, InputFormat
from sshmr.worker.sql.model import RAW
from sshmr.worker.sql.quoting import name
from sshmr.worker.sql.sample import Sample

# A cast from VARCHAR to BLOB would read escapes, so such a column arrives as either.
_BINARY_OR_TEXT = "UNION(bytes BLOB, string VARCHAR)"
_CANONICAL: dict[str, str] = {}  # for each type that a host has named


class ParquetTable(InputTable):
    kind = "parquet"

    def input_format(self) -> InputFormat:
        return InputFormat(name="bytes")

    def can_cut(self, file: InputFile) -> bool:
        return True

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        schemas = (schema for sample in samples for schema in sample["parquet"])
        written = by_name(entry for schema in schemas for entry in schema.items())
        self._may_round: set[str] = set()
        self._own = {column: self._common(binder, column, some) for column, some in written.items()}
        self.cells = [f"NULL::{type_} AS {name(column)}" for column, type_ in self._own.items()]
        return [Column(c, "BLOB" if t == _BINARY_OR_TEXT else t) for c, t in self._own.items()]

    def _common(self, binder: Binder, column: str, written: list[str]) -> str:
        """Returns the type that holds the values of all the files."""
        for type_name in set(written) - _CANONICAL.keys():
            _CANONICAL[type_name] = canonical_type(binder, type_name)
        types = [_CANONICAL[type_name] for type_name in dict.fromkeys(written)]
        if len(types) == 1:
            return types[0]
        try:
            union = " UNION ALL ".join(f"SELECT NULL::{type_name}" for type_name in types)
            common = binder.describe(union)[0].type
        except Rejected:
            common = "VARCHAR"
        if common == "VARCHAR" and {"VARCHAR", '"NULL"'} != set(types):
            self.doubts[(column,)] = Doubt(f"its files have the types {' and '.join(types)}")
        if common in ("FLOAT", "DOUBLE") and not set(types) <= {"FLOAT", "DOUBLE", '"NULL"'}:
            self._may_round.add(column)
            return "DOUBLE"
        return _BINARY_OR_TEXT if common == "BLOB" and "VARCHAR" in types else common

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        labels = {column: f"p{index}" for index, column in enumerate(used)}
        items = "".join(f"{name(column)} AS {label}, " for column, label in labels.items())
        parse.sql = f"FROM (SELECT {items}_split AS file, _row AS row FROM {RAW})"
        for column, label in labels.items():
            as_bytes = f"coalesce({label}.bytes, encode({label}.string))"
            parse.values[column] = as_bytes if self._own[column] == _BINARY_OR_TEXT else label
            if column in self._may_round:
                message = f"{column} is a DOUBLE in only some files, and this value may be rounded"
                is_large = f"isfinite({label}) AND abs({label}) >= {2**53}"
                parse.reject(is_large, f"{label}::VARCHAR", message, "read those files apart")
