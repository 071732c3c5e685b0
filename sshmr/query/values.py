"""A result's rows as Python values, of the types that DuckDB's own module gives.

A row travels as a JSON array. What JSON cannot hold exactly is text there, and is parsed here.
"""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from sshmr.query.binder import Column
from sshmr.query.planner.carrier import with_leaves_as_text
from sshmr.worker.sql.quoting import name

Convert = Callable[[Any], Any]

_AS_TEXT = re.compile(
    r"""("[^"]*"|'[^']*')|\b(?:U?HUGEINT|BIGNUM|DECIMAL\(\d+,\d+\)|JSON|BLOB)(?=[,)\[]|$)"""
)
_TOKEN = re.compile(r"""(?:"[^"]*")+|(?:'[^']*')+|\w+(?: WITH TIME ZONE)?|\S""")
_INTERVAL = re.compile(r"(-?\d+) (year|month|day)|(-?)(\d+):(\d\d):([\d.]+)")
_DAYS = {"year": 360, "month": 30, "day": 1}  # as DuckDB compares them


def as_json_row(columns: Sequence[Column]) -> str:
    cells = (f"{name(column)}::{with_leaves_as_text(type_, _AS_TEXT)}" for column, type_ in columns)
    return f"json_array({', '.join(cells)})"


def parse_json(blocks: Iterable[bytes]) -> Iterator[list[Any]]:
    """`blocks` are of whole lines."""
    for block in blocks:
        yield from json.loads(b"[%s]" % block[:-1].replace(b"\n", b","))


def typed_rows(rows: list[list[Any]], types: Sequence[str]) -> list[tuple[Any, ...]]:
    for index, type_name in enumerate(types):
        if convert := _converter(_TOKEN.findall(type_name)[::-1]):
            for row in rows:
                row[index] = convert(row[index])
    return list(map(tuple, rows))


def _converter(tokens: list[str]) -> Convert | None:
    """Takes one type off the end of `tokens`. None: JSON's own value is right."""
    kind = tokens.pop()
    members: list[tuple[str, Convert | None]] = []
    if tokens and tokens[-1] == "(":
        while tokens.pop() != ")":
            label = tokens.pop() if kind in ("STRUCT", "UNION") else ""
            label = label[1:-1].replace('""', '"') if label.startswith('"') else label
            members.append((label, _converter(tokens)))
    convert = _nested(kind, members) if kind in _NESTED else _SCALARS.get(kind.split("_")[0])
    convert = convert and _unless_null(convert)
    while tokens and tokens[-1] == "[":
        while tokens.pop() != "]":
            pass
        convert = convert and _unless_null(_each(convert))
    return convert


def _unless_null(convert: Convert) -> Convert:
    return lambda value: None if value is None else convert(value)


def _each(convert: Convert) -> Convert:
    return lambda values: list(map(convert, values))


def _nested(kind: str, members: list[tuple[str, Convert | None]]) -> Convert:
    converters = [convert or (lambda value: value) for _, convert in members]
    if kind == "MAP":
        return lambda pairs: {converters[0](k): converters[1](v) for k, v in pairs.items()}
    if kind == "TUPLE":
        return lambda values: tuple(f(v) for f, v in zip(converters, values, strict=True))
    by_name = {label: convert for (label, _), convert in zip(members, converters, strict=True)}
    if kind == "UNION":
        return lambda one: next(by_name[label](value) for label, value in one.items())
    return lambda fields: {label: by_name[label](value) for label, value in fields.items()}


def _temporal(parse: Callable[[str], Any]) -> Convert:
    def convert(text: str) -> Any:
        # Python 3.10 wants six digits after the point, and minutes in an offset.
        iso = re.sub(r"\.(\d+)", lambda digits: f".{digits[1]:0<6.6}", text)
        try:
            return parse(re.sub(r"(:[\d.]+[-+]\d\d)$", r"\1:00", iso))
        except ValueError:  # infinity, or a year that Python lacks
            return text

    return convert


def _interval(text: str) -> timedelta:
    total = timedelta()
    for count, unit, sign, hours, minutes, seconds in _INTERVAL.findall(text):
        if unit:
            total += timedelta(int(count) * _DAYS[unit])
        else:
            micros = int(Decimal(seconds) * 1_000_000)
            span = timedelta(hours=int(hours), minutes=int(minutes), microseconds=micros)
            total += -span if sign else span
    return total


_NESTED = ("STRUCT", "MAP", "TUPLE", "UNION")
_SCALARS: dict[str, Convert] = {
    # The keys of a map are texts in JSON, whatever their type.
    **dict.fromkeys(("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT", "BIGNUM"), int),
    **dict.fromkeys(("UTINYINT", "USMALLINT", "UINTEGER", "UBIGINT", "UHUGEINT"), int),
    **dict.fromkeys(("FLOAT", "DOUBLE"), float),
    **dict.fromkeys(("TIME", "TIME WITH TIME ZONE"), _temporal(time.fromisoformat)),
    **dict.fromkeys(
        ("TIMESTAMP", "TIMESTAMPTZ", "TIMESTAMP WITH TIME ZONE"), _temporal(datetime.fromisoformat)
    ),
    "BOOLEAN": lambda value: value in (True, "true"),
    "DECIMAL": Decimal,
    "DATE": _temporal(date.fromisoformat),
    "INTERVAL": _interval,
    "UUID": uuid.UUID,
    "BLOB": lambda text: text.encode().decode("unicode_escape").encode("latin-1"),
}
