"""How rows cross a shuffle without loss.

Pieces are Parquet files. Parquet would round a few of DuckDB's types, such as the HUGEINT of an
integer sum, so those travel as text. Every column is cast back to its own type on arrival.
"""

import re
from collections.abc import Sequence

from sshmr.query.binder import Column
from sshmr.worker.sql.quoting import name

_QUOTED = r"""("[^"]*"|'[^']*')"""  # the name of a field, or a value of an ENUM
_END = r"(?=[,)\[]|$)"
_LOSSY = re.compile(rf"{_QUOTED}|\b(?:U?HUGEINT|BIGNUM|INTERVAL|TIME WITH TIME ZONE){_END}")
_IMPOSSIBLE = re.compile(rf"\bUNION\(|\b(?:AGGREGATE_STATE|STRUCT|TUPLE|TYPE){_END}")


def can_carry(type_name: str) -> bool:
    return not _IMPOSSIBLE.search(re.sub(_QUOTED, "", type_name))


def packing(columns: Sequence[Column]) -> str:
    """The select list that writes a piece. A row needs a column, even if it is only counted."""
    items = []
    for index, column in enumerate(columns):
        carried = _LOSSY.sub(lambda match: match[1] or "VARCHAR", column.type)
        value = name(column.name)
        items.append(f"{value if carried == column.type else f'{value}::{carried}'} AS c{index}")
    return ", ".join(items) or "true AS c0"


def unpacking(columns: Sequence[Column]) -> str:
    items = (f"c{n}::{type_} AS {name(column)}" for n, (column, type_) in enumerate(columns))
    return ", ".join(items) or "true"


def no_rows(columns: Sequence[Column]) -> str:
    items = ", ".join(f"NULL::{type_} AS {name(column)}" for column, type_ in columns)
    return f"SELECT {items or 'true'} WHERE false"
