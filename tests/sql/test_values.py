"""The library's rows hold what DuckDB's own module gives, for every type."""

from datetime import datetime, timezone

import duckdb
import pytest

from sshmr.query import values
from sshmr.query.binder import Binder, Rejected

NESTED = """{'a.b': 1.10, 'it''s': [date '2026-01-02', null], c: 'x'::blob, d: repeat('é', 99),
    e: [-1::tinyint::variant, 300::variant, 9007199254740993::variant, 0.1::float::variant],
    f: -1234567890123456789012345678.9012345678, g: uuid '62188149-646f-4870-a45a-e10e681bf475',
    h: [timestamp '1960-01-02 03:04:05.6'], i: timestamptz '2026-01-02 03:04:05+01',
    j: timestamp_ns '2026-01-02 03:04:05.123456789', k: time '10:00:00.5', l: [true, false],
    m: range(300), n: map([1], [{o: 1e300}]), p: '{"a": {}, "A": []}'::json}"""
EXPRESSIONS = [
    *(f"map([{key}], [1.10])" for key in (
        "[1]", "{a: date '2026-01-02'}", "(1, 2)", "[1]::int[1]", "map([1], [2])", "1.5::variant",
        "union_value(a := 1)", "union_value(a := [1])", "'\\xff'::blob", "0.1::float", "true",
        "'1'::json", "interval 1 year", "'it''s'::enum('it''s')",
    )),
    "map()::map(int[], int)",
    "null::map(int[], int)",
    "[{'a \"b\"': [(1.10, null::date), null], 'select': null::struct(x int)}]",
    "union_value(\"it's\" := null::date)",
    "row()",
    "null",
    "1.10::variant",
    "null::variant",
    "date '2026-01-02'::variant",
    "timestamptz '2026-01-02 03:04:05+01'::variant",
    "0.1::float::variant",
    "[1.10::variant, null, 'x'::variant, [1]::variant]",
    f"{NESTED}::variant",
    f"[{{v: {NESTED}::variant}}]",
    "{" + ", ".join(f"key{n}: {n}" for n in range(300)) + "}::variant",
]  # fmt: skip


@pytest.fixture(scope="module")
def binder():
    with Binder() as binder:
        yield binder


def spelt(value):
    """Tells 1 from 1.0 and 1.1 from 1.10, and lets NaN equal itself."""
    if isinstance(value, dict):
        return sorted((repr(spelt(key)), spelt(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value)(map(spelt, value))
    is_zoned = isinstance(value, datetime) and value.tzinfo
    return repr(value.astimezone(timezone.utc) if is_zoned else value)


def assert_as_in_duckdb(binder, query):
    columns = binder.describe(query)
    lines = binder.rows(f"select {values.as_json_row(columns)}::varchar as row from ({query})")
    rows = list(values.parse_json(f"{line['row']}\n".encode() for line in lines))
    typed = values.typed_rows(rows, [column.type for column in columns])
    assert spelt(typed) == spelt(duckdb.sql(query).fetchall()), query


def test_the_extremes_of_every_type(binder):
    for column, type_name in binder.describe("from test_all_types()"):
        assert_as_in_duckdb(binder, f'select "{column}" as item from test_all_types()')
        if type_name in ("BOOLEAN", "BIGINT", "FLOAT", "DOUBLE", "TIME", "UUID", "BLOB", "VARCHAR"):
            assert_as_in_duckdb(binder, f'select "{column}"::variant as v from test_all_types()')


def test_a_variant_that_cannot_travel_is_refused(binder):
    with pytest.raises(Rejected, match="VARIANT of type 'INTERVAL'"):
        assert_as_in_duckdb(binder, "select interval 1 day::variant as v")


def test_nested_values(binder):
    for expression in EXPRESSIONS:
        assert_as_in_duckdb(binder, f"select {expression} as item")
