import enum
import math
from collections import namedtuple
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from itertools import pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sshmr.worker.codec.keys import decode_key, encode_key, exact_key, prefix_finder
from sshmr.worker.errors import Damaged, Refusal

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)

Point = namedtuple("Point", "x y")


class Colour(str, enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 3


def zone(hours):
    return timezone(timedelta(hours=hours))


# A small alphabet, so that prefixes, escapes and tags meet often.
texts = st.lists(st.sampled_from("\0\t\n\x0b\x0c\r\x0e@tué\ud83d\ude00\uffff😀"), max_size=3).map(
    "".join
)
blobs = st.lists(st.sampled_from(b"\0\t\n\x0b\x0c\r\x0e@t\xff"), max_size=3).map(bytes)
numbers = st.one_of(
    st.integers(-11, 11),
    st.integers(),
    st.booleans(),
    st.floats(allow_nan=False),
    st.decimals(allow_nan=False),
)
aware = st.datetimes(timezones=st.integers(-23, 23).map(zone))
atoms = st.one_of(st.none(), numbers, texts, blobs, st.dates(), st.datetimes(), aware)
keys = st.deferred(
    lambda: atoms | st.lists(keys, max_size=3).map(tuple) | st.frozensets(keys, max_size=3)
)
rows = st.lists(texts, max_size=3).map(tuple)
tables = st.lists(st.lists(st.sampled_from(["", "t"]), max_size=2).map(tuple), max_size=3).map(
    tuple
)

MAGNITUDES = [
    *(0, 0.0, Decimal("0E+9"), 1, 1.0, True, Decimal("1.00"), 9, 10, 11, 100, 0.5, 0.55),
    *(Decimal("0.5"), 0.1, Decimal("0.1"), 2**53 + 1, 2.0**53, 1e22, 10**22, 1e23, 10**23),
    *(10**40 - 1, 10**40, 10**5000, 10**5000 + 1, Decimal("1E+5000"), Decimal("1E-5000")),
    *(Decimal("1E-41"), Decimal("1E-42"), 5e-324, 1.7e308, math.inf, Decimal("Infinity")),
]


def line(key):
    return encode_key(key) + b"\tvalue\n"


def test_numbers_of_every_type_group_and_sort_together():
    encoded = [(number, line(number)) for size in MAGNITUDES for number in (size, -size)]
    for (a, line_a), (b, line_b) in product(encoded, repeat=2):
        assert (line_a == line_b, line_a < line_b) == (a == b, a < b)
    assert all(decode_key(encode_key(number)) == number for number, _ in encoded)


@seeded
@given(st.lists(keys, min_size=2, max_size=6))
def test_encodings_are_equal_exactly_when_keys_are(some):
    for a, b in product(some, repeat=2):
        assert (encode_key(a) == encode_key(b)) == (a == b)


@seeded
@given(keys)
def test_a_key_decodes_to_an_equal_one(key):
    data = encode_key(key)
    assert min(data) > 0x0A
    assert decode_key(data) == key
    assert encode_key(decode_key(data)) == data


@pytest.mark.parametrize(
    "family",
    [numbers, texts, blobs, st.dates(), st.datetimes(), aware, tables, st.tuples(numbers, rows)],
    ids=["numbers", "str", "bytes", "dates", "naive", "aware", "nested", "mixed"],
)
@seeded
@given(data=st.data())
def test_lines_sort_as_python_sorts_their_keys(family, data):
    some = data.draw(st.lists(family, min_size=2, max_size=8))
    assert sorted(some, key=line) == sorted(some)


def test_types_have_a_fixed_order():
    noon = datetime(2020, 1, 1, 12)
    ordered = [None, math.inf, date.max, noon, noon.replace(tzinfo=zone(0)), b"z", "a", ()]
    assert all(line(a) < line(b) for a, b in pairwise(ordered))


@pytest.mark.parametrize(
    ("key", "plain"),
    [
        (Point(1.0, "a"), (1, "a")),
        (Colour.RED, "red"),
        (Level.HIGH, 3),
        (frozenset([8, 0.0]), frozenset([0, 8])),
        (datetime(2020, 1, 1, 14, tzinfo=zone(2)), datetime(2020, 1, 1, 12, tzinfo=zone(0))),
    ],
)
def test_equal_keys_meet_but_do_not_survive(key, plain):
    assert encode_key(key) == encode_key(plain)
    assert repr(decode_key(encode_key(key))) == repr(plain)
    assert exact_key(key)


@pytest.mark.parametrize(
    "key", [datetime.min.replace(tzinfo=zone(23)), datetime.max.replace(tzinfo=zone(-23))]
)
def test_instants_outside_the_utc_calendar(key):
    assert decode_key(encode_key(key)) == key


@seeded
@given(atoms | st.tuples(atoms, st.tuples(atoms)))
def test_a_surviving_key_comes_back_unchanged(key):
    assert exact_key(key) or repr(decode_key(encode_key(key))) == repr(key)


def test_common_keys_survive_and_so_do_those_that_no_value_could_carry():
    class Name(str):
        pass

    assert not any(map(exact_key, ["a", b"a", 1, 1.5, None, ("a", (1,)), (Name("a"), True)]))
    assert all(map(exact_key, [True, 2.0, -0.0, Decimal("1.5"), (1, True)]))


@seeded
@given(st.lists(rows, max_size=8) | st.lists(tables, max_size=8), st.integers(0, 4))
def test_a_prefix_groups_keys_and_bounds_their_lines(some, count):
    for a, b in product(some, repeat=2):
        prefix = prefix_finder(count)(encode_key(a))
        assert prefix == encode_key(a[:count])
        assert (line(b) < prefix) == (b[:count] < a[:count])


def test_the_prefix_of_other_keys_is_the_whole_key():
    for key in ["text", 12, frozenset("ab")]:
        assert prefix_finder(1)(encode_key(key)) == encode_key(key)


@pytest.mark.parametrize(
    ("key", "named"),
    [
        (math.nan, "NaN"),
        (Decimal("sNaN"), "NaN"),
        ((1, [2]), "list"),
        ({}, "dict"),
        (set(), "set"),
        (object(), "object"),
        (Decimal("1E+999999999"), "digits"),
    ],
)
def test_unusable_keys_are_refused_with_a_fix(key, named):
    with pytest.raises(Refusal, match=named) as refusal:
        encode_key(key)
    assert refusal.value.details["next"]


def test_a_key_nested_too_deep_is_refused():
    key = ()
    for _ in range(2000):
        key = (key,)
    with pytest.raises(Refusal, match="nested"):
        encode_key(key)


@pytest.mark.parametrize("data", [b"", b"?", b"s\xff", b"tsa", b"t\x0b", b"1~" + b"9" * 21])
def test_malformed_bytes_are_damage(data):
    with pytest.raises(Damaged):
        decode_key(data)
