"""A result's rows as Python values, of the types that DuckDB's own module gives.

A row travels as a JSON array, and so does each nested value. What JSON cannot hold exactly is text
there, and is parsed here.
"""

import json
import re
import struct
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from sshmr.errors import UsageError
from sshmr.query.binder import Column
from sshmr.worker.sql.quoting import literal, name

_TOKEN = re.compile(r"""(?:"[^"]*")+|(?:'[^']*')+|\w+(?: WITH TIME ZONE)?|\[\d*\]|\S""")
_INTERVAL_PART = re.compile(r"(-?\d+) (year|month|day)")
_INTERVAL_CLOCK = re.compile(r"(-?)(\d+):(\d\d):([\d.]+)")
_DAYS = {"year": 360, "month": 30, "day": 1}  # as DuckDB compares them
_EXACT_IN_JSON = re.compile(r"BOOLEAN|FLOAT|DOUBLE|U?(TINY|SMALL|BIG)INT|U?INTEGER")
# The codes of a VARIANT.
_PRIMITIVE, _SHORT_TEXT, _OBJECT = range(3)  # the fourth kind is an array
_CONSTANTS = {0: None, 1: True, 2: False}
_NUMBERS = {3: "<b", 4: "<h", 5: "<i", 6: "<q", 7: "<d", 14: "<f"}
_DECIMAL_BYTES = {8: 4, 9: 8, 10: 16}
_DATE, _BINARY, _TEXT, _TIME, _UUID = 11, 15, 16, 17, 20
_IN_UTC, _IN_NANOSECONDS = (12, 18), (18, 19)


class _Coding(NamedTuple):
    """How the values of one type travel."""

    write: Callable[[str], str]  # from the SQL of a value to that of its JSON
    read: Callable[[Any], Any] | None = None  # None: JSON's own value is right
    can_be_key: bool = True  # of a dict

    def value(self, written: Any) -> Any:
        return written if written is None or self.read is None else self.read(written)


def as_json_row(columns: Sequence[Column]) -> str:
    """Returns the SQL that writes a row for `parse_json` and `typed_rows`."""
    cells = (_coding_of(type_name).write(name(column)) for column, type_name in columns)
    return f"json_array({', '.join(cells)})"


def parse_json(blocks: Iterable[bytes]) -> Iterator[list[Any]]:
    """Yields the rows of blocks of whole lines, as JSON gives them."""
    for block in blocks:
        yield from json.loads(b"[%s]" % block[:-1].replace(b"\n", b","))


def typed_rows(rows: list[list[Any]], types: Sequence[str]) -> list[tuple[Any, ...]]:
    for index, type_name in enumerate(types):
        if (coding := _coding_of(type_name)).read:
            for row in rows:
                row[index] = coding.value(row[index])
    return list(map(tuple, rows))


def _coding_of(type_name: str) -> _Coding:
    return _take_type(_TOKEN.findall(type_name)[::-1])


def _take_type(tokens: list[str]) -> _Coding:
    """Takes one type off the end of `tokens`."""
    kind = tokens.pop()
    labels, members = [], []
    if tokens and tokens[-1] == "(":
        while tokens.pop() != ")":
            label = tokens.pop() if kind in ("STRUCT", "UNION") else ""
            labels.append(label[1:-1].replace('""', '"') if label.startswith('"') else label)
            members.append(_take_type(tokens))
    if kind == "STRUCT":
        coding = _fields(members, lambda values: dict(zip(labels, values, strict=True)))
    elif kind == "TUPLE":
        coding = _fields(members, tuple)
    elif kind == "UNION":
        coding = _fields(members, lambda vs: next((v for v in vs if v is not None), None), labels)
    else:
        coding = _map(*members) if kind == "MAP" else _scalar(kind)
    while tokens and tokens[-1].startswith("["):
        coding = _items(coding, list if tokens.pop() == "[]" else tuple)
    return coding


def _scalar(kind: str) -> _Coding:
    if kind == "VARIANT":
        return _Coding(_encode_variant, _decode_variant, can_be_key=False)
    if _EXACT_IN_JSON.fullmatch(kind):
        return _Coding(str)
    text = "st_aswkb({})::VARCHAR" if kind == "GEOMETRY" else "{}::VARCHAR"
    return _Coding(text.format, _FROM_TEXT.get(re.split("[_ ]", kind)[0]))


def _items(item: _Coding, make: Callable[[Iterable[Any]], Any]) -> _Coding:
    return _Coding(
        lambda sql: f"list_transform({sql}, lambda item: {item.write('item')})",
        lambda items: make(map(item.value, items) if item.read else items),
        can_be_key=False,
    )


def _fields(
    fields: Sequence[_Coding], make: Callable[[Iterable[Any]], Any], tags: Sequence[str] = ()
) -> _Coding:
    """Codes a struct, or with `tags` a union, all but one of whose members are NULL."""

    def write(sql: str) -> str:
        parts = [f"union_extract({sql}, {literal(tag)})" for tag in tags]
        parts = parts or [f"struct_extract_at({sql}, {n + 1})" for n in range(len(fields))]
        each = (field.write(part) for field, part in zip(fields, parts, strict=True))
        return f"CASE WHEN {sql} IS NOT NULL THEN json_array({', '.join(each)}) END"

    can_be_key = bool(tags) and all(field.can_be_key for field in fields)
    return _Coding(write, lambda values: make(map(_Coding.value, fields, values)), can_be_key)


def _map(key: _Coding, value: _Coding) -> _Coding:
    def as_two_lists(entries: Iterable[Any]) -> dict[str, list[Any]]:
        pairs = list(entries)
        return {"key": [pair[0] for pair in pairs], "value": [pair[1] for pair in pairs]}

    entries = _items(_fields([key, value], tuple), dict if key.can_be_key else as_two_lists)
    return entries._replace(write=lambda sql: entries.write(f"map_entries({sql})"))


def _temporal(kind: Any, text: str) -> Any:
    if text.endswith("infinity"):
        return kind.min if text.startswith("-") else kind.max
    # Python 3.10 wants six digits after the point, and minutes in an offset.
    iso = re.sub(r"\.(\d+)", lambda digits: f".{digits[1]:0<6.6}", text)
    try:
        return kind.fromisoformat(re.sub(r"(:[\d.]+[-+]\d\d)$", r"\1:00", iso))
    except ValueError:  # 24:00, or a year that Python lacks
        return text


def _interval(text: str) -> timedelta:
    total = timedelta(sum(int(count) * _DAYS[unit] for count, unit in _INTERVAL_PART.findall(text)))
    for sign, hours, minutes, seconds in _INTERVAL_CLOCK.findall(text):
        micros = int(Decimal(seconds) * 1_000_000)
        span = timedelta(hours=int(hours), minutes=int(minutes), microseconds=micros)
        total += -span if sign else span
    return total


# By the first word of a type's name.
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("HUGEINT", "UHUGEINT"), int),
    **dict.fromkeys(("TIMESTAMP", "TIMESTAMPTZ"), partial(_temporal, datetime)),
    **dict.fromkeys(
        ("BLOB", "GEOMETRY"), lambda text: text.encode().decode("unicode_escape").encode("latin-1")
    ),
    "DECIMAL": Decimal,
    "DATE": partial(_temporal, date),
    "TIME": partial(_temporal, time),
    "INTERVAL": _interval,
    "UUID": uuid.UUID,
}


def _encode_variant(sql: str) -> str:
    """Writes Parquet's binary form of a VARIANT, since SQL cannot walk keys that it does not know.

    parquet-format's VariantEncoding.md defines it. DuckDB refuses the types that it lacks.
    """
    packed = f"(variant_to_parquet_variant({sql})::STRUCT(metadata BLOB, value BLOB))"
    return f"CASE WHEN {sql} IS NOT NULL THEN [hex({packed}.metadata), hex({packed}.value)] END"


def _decode_variant(encoded: list[str]) -> Any:
    metadata, value = map(bytes.fromhex, encoded)
    size = (metadata[0] >> 6) + 1
    (count,), at = _unsigned(metadata, 1, size, 1)
    offsets, at = _unsigned(metadata, at, size, count + 1)
    keys = [metadata[at + offsets[n] : at + offsets[n + 1]].decode() for n in range(count)]
    try:
        return _variant_value(memoryview(value), keys)
    except OverflowError:
        raise UsageError(
            "a VARIANT holds a time that Python lacks", next="cast the column to JSON"
        ) from None


def _unsigned(data: bytes | memoryview, at: int, size: int, count: int) -> tuple[list[int], int]:
    """Returns that many numbers of `size` bytes, and the offset after them."""
    end = at + size * count
    return [int.from_bytes(data[n : n + size], "little") for n in range(at, end, size)], end


def _variant_value(data: memoryview, keys: list[str]) -> Any:
    header, kind = divmod(data[0], 4)
    if kind == _PRIMITIVE:
        return _variant_primitive(header, data[1:])
    if kind == _SHORT_TEXT:
        return str(data[1 : 1 + header], "utf-8")
    is_large = header & (16 if kind == _OBJECT else 4)
    (count,), at = _unsigned(data, 1, 4 if is_large else 1, 1)
    ids, at = _unsigned(data, at, (header >> 2 & 3) + 1, count if kind == _OBJECT else 0)
    offsets, at = _unsigned(data, at, (header & 3) + 1, count + 1)
    values = [_variant_value(data[at + offset :], keys) for offset in offsets[:-1]]
    return dict(zip((keys[n] for n in ids), values, strict=True)) if kind == _OBJECT else values


def _variant_primitive(kind: int, data: memoryview) -> Any:
    if kind in _CONSTANTS:
        return _CONSTANTS[kind]
    if kind in _NUMBERS:
        return struct.unpack_from(_NUMBERS[kind], data)[0]
    if kind in _DECIMAL_BYTES:
        digits = int.from_bytes(data[1 : 1 + _DECIMAL_BYTES[kind]], "little", signed=True)
        return Decimal(f"{digits}e-{data[0]}")
    if kind in (_BINARY, _TEXT):
        content = bytes(data[4 : 4 + int.from_bytes(data[:4], "little")])
        return content.decode() if kind == _TEXT else content
    if kind == _UUID:
        return uuid.UUID(bytes=bytes(data[:16]))
    epoch = datetime(1970, 1, 1, tzinfo=timezone.utc if kind in _IN_UTC else None)
    if kind == _DATE:
        return epoch.date() + timedelta(struct.unpack_from("<i", data)[0])
    (ticks,) = struct.unpack_from("<q", data)
    stamp = epoch + timedelta(microseconds=ticks // 1000 if kind in _IN_NANOSECONDS else ticks)
    return (stamp.time() if stamp.day == 1 else "24:00:00") if kind == _TIME else stamp
