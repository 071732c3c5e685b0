import enum
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sshmr.worker.codec.values import decode_value, encode_value
from sshmr.worker.errors import Damaged, Refusal

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)

Point = namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = 1


@dataclass(frozen=True)
class Visit:
    where: Point
    colour: Colour


zones = st.sampled_from(
    [None, timezone.utc, timezone(timedelta(hours=-3)), timezone(timedelta(hours=1), "CET")]
)
hashables = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(st.sampled_from("a=\0\t\n\x0b\x0c\ré\ud83d\ude00😀")),
    st.binary(),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.dates(),
    st.times(timezones=zones),
    st.datetimes(timezones=zones),
    st.timedeltas(),
)


def collections_of(inner):
    lists = st.lists(inner, max_size=3)
    dicts = st.dictionaries(hashables | st.tuples(hashables), inner, max_size=3)
    bounded = lists.map(lambda items: deque(items, 5))
    return lists | lists.map(tuple) | bounded | dicts | dicts.map(OrderedDict)


values = st.recursive(
    hashables | st.binary().map(bytearray) | st.text().map(Counter), collections_of, max_leaves=8
)


def round_trip(value):
    return decode_value(encode_value(value))


def instance_bytes(module, name, *fields):
    return b"o" + encode_value((module, name, *fields))[1:]


@seeded
@given(values)
def test_a_value_keeps_its_types_and_fits_in_a_field(value):
    data = encode_value(value)
    assert data and not data.startswith(b"=")
    assert not set(data) & set(b"\t\n\r")
    assert repr(decode_value(data)) == repr(value)


def test_an_int_of_any_size_is_its_digits():
    assert encode_value(-12) == b"-12"
    assert encode_value(10**5000) == b"1" + b"0" * 5000
    assert round_trip([-(7**9000)]) == [-(7**9000)]


@pytest.mark.parametrize("data", [bytes(range(256)) * 99, b"a\x0cL\n\x0c\x0cJ\t" * 9999], ids=len)
def test_long_bytes(data):
    assert not set(encode_value(data)) & set(b"\t\n\r\x0b")
    assert round_trip([data, data.decode("latin-1")]) == [data, data.decode("latin-1")]


def test_special_floats():
    assert repr(round_trip([math.nan, -math.inf, -0.0])) == "[nan, -inf, -0.0]"


@pytest.mark.parametrize("kind", [set, frozenset])
def test_a_set_is_encoded_in_one_order(kind):
    assert list(kind([0, 8])) != list(kind([8, 0]))
    assert encode_value(kind([0, 8])) == encode_value(kind([8, 0]))
    decoded = round_trip(kind([0, "a", (1,)]))
    assert (type(decoded), decoded) == (kind, {0, "a", (1,)})


def test_namedtuples_enums_and_dataclasses_keep_their_class():
    decoded = round_trip(Visit(Point(1, [2]), Colour.RED))
    assert decoded == Visit(Point(1, [2]), Colour.RED)
    assert type(decoded.where) is Point


class Marked(namedtuple("Marked", "x")):
    seen = False


@pytest.mark.parametrize("value", [Visit(Point(1, 2), Colour.RED), Marked(1)])
def test_attributes_besides_the_fields_are_kept(value):
    vars(value)["seen"] = [True]
    assert (round_trip(value), round_trip(value).seen) == (value, [True])


def test_a_time_zone_keeps_its_rules_or_is_refused():
    noon = datetime(2024, 3, 30, 12, tzinfo=ZoneInfo("Europe/Oslo"))
    assert str(round_trip(noon) + timedelta(days=1)) == "2024-03-31 12:00:00+02:00"
    with pytest.raises(Refusal, match="Europe/Nowhere, which this host does not know"):
        decode_value(encode_value(noon).replace(b"Oslo", b"Nowhere"))

    class Seasonal(tzinfo):
        def utcoffset(self, moment):
            return moment and timedelta(hours=moment.month // 7)

    with pytest.raises(Refusal, match="rules cannot reach a reducer"):
        encode_value(noon.replace(tzinfo=Seasonal()))


def test_decoding_imports_nothing():
    with pytest.raises(Refusal, match="not loaded"):
        decode_value(instance_bytes("tabnanny", "NannyNag"))
    assert "tabnanny" not in sys.modules


def test_decoding_builds_only_record_classes():
    with pytest.raises(Damaged):
        decode_value(instance_bytes("collections", "UserList", [1]))


@pytest.mark.parametrize(
    ("value", "named", "fix"),
    [
        (defaultdict(lambda: 1), "defaultdict", "dict(value)"),
        ([iter(range(3))], "range", "list(value)"),
        (object(), "object", "dataclass"),
        (namedtuple("Unbound", "x")(1), "Unbound", "top level"),
    ],
)
def test_other_types_are_refused_with_a_fix(value, named, fix):
    with pytest.raises(Refusal, match=named) as refusal:
        encode_value(value)
    assert fix in refusal.value.details["next"]


def test_a_cycle_is_refused():
    cycle = []
    cycle += [cycle, cycle]
    with pytest.raises(Refusal, match="contains itself"):
        encode_value(cycle)


@pytest.mark.parametrize(
    "data",
    [b"", b"?", b"1x", b"(2\x0b1", b"1\x0b2", b"S1\x0b[0", b"'\x0c", b"[1\x0b" * 5000],
    ids=lambda data: repr(data[:8]),
)
def test_malformed_bytes_are_damage(data):
    with pytest.raises(Damaged):
        decode_value(data)
