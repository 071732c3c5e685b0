"""Writes pairs as text: tab-separated lines, or JSON."""

from __future__ import annotations

import json
import reprlib
from contextlib import suppress
from functools import partial
from typing import Any, Callable, Iterable, Iterator, Sequence

from sshmr.worker.codec.columns import positions_of
from sshmr.worker.codec.escaping import escape
from sshmr.worker.codec.tokens import format_int
from sshmr.worker.codec.values import advice_on_type
from sshmr.worker.errors import Refusal
from sshmr.worker.operators.batches import ordered_batches
from sshmr.worker.operators.records import Records, Text, decode


def as_text(records: Records) -> Iterator[bytes]:
    if isinstance(records, Text):
        return records.blocks
    return (tsv_lines(b.keys, b.values, records.verbatim) for b in ordered_batches(records))


def tsv_lines(keys: Sequence[Any], values: Sequence[Any], verbatim: bool) -> bytes:
    """Writes each pair as a line, with one field for each item of a tuple."""
    text: Callable[[str], str] = str.__str__ if verbatim else escape
    columns: list[Sequence[Any]] = []
    for items in (keys, values):
        kinds = set(map(type, items))
        if not any(issubclass(kind, tuple) for kind in kinds):
            columns.append(items)
        elif len(kinds) == 1 and (positions := positions_of(items)):
            columns += positions
        else:
            rows = ((*_spread(key), *_spread(value)) for key, value in zip(keys, values))
            return _encoded("\t".join([_field(item, text) for item in row]) for row in rows)
    return _encoded(map("\t".join, zip(*(_fields(column, text) for column in columns))))


def json_lines(keys: Sequence[Any], values: Sequence[Any], verbatim: bool) -> bytes:
    line = '{{"key": {}, "value": {}}}'.format
    return _encoded(map(line, map(_to_strict_json, keys), map(_json_value, values)))


def _json_value(value: Any) -> str:
    """Writes a Decimal, such as an exact sum, as a number, where json would quote it."""
    is_number = type(value).__name__ == "Decimal" and value.is_finite()
    return str(value) if is_number else _to_strict_json(value)


def _encoded(lines: Iterable[str]) -> bytes:
    text = "\n".join([*lines, ""])
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError as error:
        raise Refusal(
            "a string holds half a surrogate pair, which UTF-8 cannot express",
            string=ascii(text[max(0, error.start - 20) : error.end + 20]),
            next="use --output-format jsonl, or clean the string",
        ) from None


def _spread(item: Any) -> tuple[Any, ...]:
    return item if isinstance(item, tuple) else (item,)


def _fields(items: Sequence[Any], text: Callable[[str], str]) -> Iterable[str]:
    kinds = set(map(type, items))
    if kinds == {str}:
        joined = " ".join(items)
        return items if text(joined) == joined else map(text, items)
    if kinds <= {int, float}:
        with suppress(ValueError):  # past Python's limit on digits
            return list(map(repr, items))
    return [_field(item, text) for item in items]


def _field(item: Any, text: Callable[[str], str]) -> str:
    if isinstance(item, str):
        return text(str.__str__(item))
    if isinstance(item, float):
        return float.__repr__(item)
    if item is None or isinstance(item, (int, list, tuple, dict)):
        return _to_json(item)  # which has its own escapes for tabs and newlines
    plain = _plain(item)
    return text(plain) if isinstance(plain, str) else _to_json(plain)


def _plain(item: Any) -> Any:
    """Returns the nearest thing that JSON has."""
    name = type(item).__name__
    if isinstance(item, (bytes, bytearray)):
        return decode(bytes(item))
    if isinstance(item, (set, frozenset)):
        return sorted(item, key=lambda member: (type(member).__name__, member))
    if name in ("Decimal", "Fraction", "complex", "timedelta", "UUID"):
        return str(item)
    if type(item).__module__.startswith("pandas") and name in ("DataFrame", "Series", "NAType"):
        return None if name == "NAType" else _plain_pandas(item, name)
    if hasattr(type(item), "isoformat"):
        return item.isoformat()
    if hasattr(type(item), "tolist"):
        is_time = getattr(getattr(item, "dtype", None), "kind", "") in ("m", "M")
        return (item.astype(str) if is_time else item).tolist()
    if hasattr(item, "__dataclass_fields__"):
        return {name: getattr(item, name) for name in item.__dataclass_fields__}
    if name == "deque":
        return list(item)
    if hasattr(type(item), "__members__"):
        return item.name
    raise Refusal(f"a {name} cannot be written out", next=advice_on_type(item))


def _plain_pandas(item: Any, name: str) -> Any:
    """Returns the rows as a list, with the index unless that only numbers them."""
    numbered = item.index.names == [None] and list(item.index) == list(range(len(item)))
    if name == "Series" and numbered:
        return item.tolist()
    table = item if numbered else item.reset_index(allow_duplicates=True)
    if not table.columns.is_unique:
        raise Refusal(f"two columns of a {name} have one name", next="rename one")
    return table.to_dict("records")


def _json(encoder: json.JSONEncoder, item: Any) -> str:
    try:
        return format_int(item).decode() if type(item) is int else encoder.encode(item)
    except (TypeError, ValueError) as error:
        raise Refusal(f"JSON cannot hold a value: {error}", value=reprlib.repr(item)) from None


_to_json = partial(_json, json.JSONEncoder(default=_plain, ensure_ascii=False))
_to_strict_json = partial(_json, json.JSONEncoder(default=_plain, allow_nan=False))
