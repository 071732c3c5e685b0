"""Hadoop's hashes, key order and numbers, with no job around them."""

import functools
import random
from decimal import Decimal

import pytest

from sshmr.streaming.properties import parse_key_specs
from sshmr.worker.hadoop.reduction import (
    java_double,
    joined,
    partition_hash,
    records_of,
    rejoined,
    sort_token,
)

HELLO = 99162322  # "hello".hashCode() in Java


def rules(options):
    specs = parse_key_specs(options, "options")
    return {"field_separator": "::", "partition_on": specs, "sort_on": specs}


@pytest.mark.parametrize(
    ("options", "key", "expected"),
    [
        ("", "hello", HELLO),
        ("", "polygenelubricants", 0),  # Integer.MIN_VALUE, less its sign
        ("", "😀", 0xD83D * 31 + 0xDE00),
        ("-k1", "é", (-61 * 31 - 87) & 0x7FFFFFFF),
        ("-k2,2", "x::hello::y", HELLO),
        ("-k1,1 -k9,9 -k3", "he::x::llo", HELLO),
        ("-k2.2,2.6", "x::_hello_", HELLO),
        ("-k2,7", "x::hello", HELLO),
        ("-k1,1", "", 0),
    ],
)
def test_key_field_hashes(options, key, expected):
    assert partition_hash(key.encode(), rules(options)) == expected


@pytest.mark.parametrize(
    ("options", "ordered"),
    [
        ("-n", ["-10", "-9.5", "-.5", "x", "0.25", "1e9", "2", "010"]),
        ("-r", ["b", "a\x01", "a\x00", "a"]),
        ("-k2,2", ["z", "y::::x", "x::a", "a::ab"]),
        ("-k2,2r", ["a::ab", "x::a", "z"]),
        ("-r -k1,1n -k2", ["2::b", "2::a", "10::c"]),
        ("-k1.3,1.4n", ["zz099", "aa100"]),
    ],
)
def test_comparator_orders(options, ordered):
    tokens = [sort_token(key.encode(), rules(options)) for key in ordered]
    assert tokens == sorted(set(tokens))


def test_tokens_sort_as_a_plain_comparison_does():
    def compare(left, right):
        (a, x), (b, y) = (key.split(b"::") for key in (left, right))
        x, y = Decimal(x.decode()), Decimal(y.decode())
        return (a < b) - (a > b) or (x > y) - (x < y)

    rng = random.Random(1)
    keys = [
        bytes(rng.choices(b"\x00\t\x0b\x0ca\xff", k=rng.randrange(3)))
        + b"::%.*f" % (rng.randrange(3), rng.uniform(-12, 12))
        for _ in range(1000)
    ]
    token = functools.partial(sort_token, rules=rules("-k1,1r -k2,2n"))
    assert sorted(keys, key=token) == sorted(keys, key=functools.cmp_to_key(compare))
    assert not set(b"\t\n") & set(b"".join(map(token, keys)))


def test_the_shortcut_for_plain_lines_changes_nothing():
    rng, layout = random.Random(2), {"separator": "\t", "key_fields": 1}
    for _ in range(2000):
        block = bytes(rng.choices(b"a\t\t\n\r\x01", k=rng.randrange(7))) + b"\n"
        assert list(rejoined([block], layout, "\t")) == [joined(records_of(block, layout), "\t")]


@pytest.mark.parametrize(
    "text",
    ["0.0", "3.0", "0.001", "9.99E-4", "9999999.5", "1.0E7", "-1.2345E20", "-Infinity", "NaN"],
)
def test_doubles_are_written_as_java_writes_them(text):
    assert java_double(float(text)) == text.encode()
