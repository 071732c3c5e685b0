"""A VARIANT travels in Parquet's binary form, since SQL cannot walk keys that it does not know.

parquet-format's VariantEncoding.md defines it. DuckDB refuses the types that it lacks.
"""

import struct
import uuid
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from typing import Any

from sshmr.errors import UsageError

_PRIMITIVE, _SHORT_TEXT, _OBJECT = range(3)  # the fourth kind is an array
_CONSTANTS = {0: None, 1: True, 2: False}
_NUMBERS = {3: "<b", 4: "<h", 5: "<i", 6: "<q", 7: "<d", 14: "<f"}
_DECIMAL_BYTES = {8: 4, 9: 8, 10: 16}
_DATE, _BINARY, _TEXT, _TIME, _UUID = 11, 15, 16, 17, 20
_IN_UTC, _IN_NANOSECONDS = (12, 18), (18, 19)


def encode(sql: str) -> str:
    packed = f"(variant_to_parquet_variant({sql})::STRUCT(metadata BLOB, value BLOB))"
    return f"CASE WHEN {sql} IS NOT NULL THEN [hex({packed}.metadata), hex({packed}.value)] END"


def decode(encoded: list[str]) -> Any:
    metadata, value = map(bytes.fromhex, encoded)
    size = (metadata[0] >> 6) + 1
    (count,), at = _unsigned(metadata, 1, size, 1)
    offsets, at = _unsigned(metadata, at, size, count + 1)
    keys = [metadata[at + offsets[n] : at + offsets[n + 1]].decode() for n in range(count)]
    try:
        return _value(memoryview(value), keys)
    except OverflowError:
        raise UsageError(
            "a VARIANT holds a time that Python lacks", next="cast the column to JSON"
        ) from None


def _unsigned(data: bytes | memoryview, at: int, size: int, count: int) -> tuple[list[int], int]:
    """Returns that many numbers of `size` bytes, and the offset after them."""
    end = at + size * count
    return [int.from_bytes(data[n : n + size], "little") for n in range(at, end, size)], end


def _value(data: memoryview, keys: list[str]) -> Any:
    header, kind = divmod(data[0], 4)
    if kind == _PRIMITIVE:
        return _primitive(header, data[1:])
    if kind == _SHORT_TEXT:
        return str(data[1 : 1 + header], "utf-8")
    is_large = header & (16 if kind == _OBJECT else 4)
    (count,), at = _unsigned(data, 1, 4 if is_large else 1, 1)
    ids, at = _unsigned(data, at, (header >> 2 & 3) + 1, count if kind == _OBJECT else 0)
    offsets, at = _unsigned(data, at, (header & 3) + 1, count + 1)
    values = [_value(data[at + offset :], keys) for offset in offsets[:-1]]
    return dict(zip((keys[n] for n in ids), values, strict=True)) if kind == _OBJECT else values


def _primitive(kind: int, data: memoryview) -> Any:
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
