"""numpy and pandas in the codec, and the codec of whole columns."""

import dataclasses
import io
import pickle
import subprocess
import sys
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sshmr.job import pickling
from sshmr.worker import unpickling
from sshmr.worker.codec import columns
from sshmr.worker.codec.keys import encode_key, exact_key
from sshmr.worker.codec.values import decode_value, encode_value
from sshmr.worker.errors import Damaged, Refusal

rng = np.random.default_rng(0)
ARRAYS = [
    rng.random((3, 4)),
    rng.random((300, 401)).T[::2],
    np.arange(256, dtype="u1").repeat(1001),
    np.arange(6, dtype=">i2"),
    np.array(3.5, "f4"),
    np.empty((0, 3), "c8"),
    np.array([True, False]),
    np.array(["a\n", "é"]),
    np.array(["2026-01-01", "NaT"], "M8[ns]"),
    np.array([(1, [2.0, 3.0])], [("a", "i4"), ("b", "f8", 2)]),
    np.array([[1, "a"], [None, 2.5]], object),
    np.array(["a", "bc"], "T"),
    np.array(["a", None], np.dtypes.StringDType(na_object=None)),
    np.array([["a", np.nan]], np.dtypes.StringDType(na_object=np.nan, coerce=False)),
    np.ones(2, np.dtype("u1,f8", align=True)),
    np.ones(2, [(("title", "a"), "i4"), ("b", "u1"), ("c", "f8")])[["c", "a"]],
    *(np.float32(0.1), np.float64(2), np.int8(-3), np.bool_(True), np.str_(""), np.bytes_(b"a")),
    np.datetime64("2026-01-01"),
    np.array([(1, 2.0)], "i4,f8")[0],
]
FRAME = pd.DataFrame(
    {
        "n": [1, 2],
        "text": ["a\t", None],
        "mixed": [1, "a"],
        "objects": pd.Series(["a", "b"], dtype=object),
        "nullable": pd.array([1, None], "Int32"),
        "truth": pd.array([True, None], "boolean"),
        "string": pd.array(["a", None], "string"),
        "stored": pd.array(["a", None], "string[python]"),
        "kind": pd.Categorical(["b", None], ["b", "a"], ordered=True),
        "when": pd.date_range("2026-03-28", periods=2, freq="2D", tz="Europe/Oslo"),
        "month": pd.period_range("2026-01", periods=2, freq="M"),
        "bin": pd.cut([1, 5], 2),
        "long": pd.to_timedelta([1, None], "s"),
    }
)
FRAMES = [
    FRAME,
    FRAME.set_index(["n", "kind"]),
    FRAME.set_index(pd.date_range("2026", periods=2, name="day")),
    FRAME[["n", "n"]].iloc[:0],
    FRAME[["n", "truth"]].T,
    pd.DataFrame(index=["a"]),
]


def round_trips(value):
    data = encode_value(value)
    assert not set(data) & set(b"\t\n\r")
    yield decode_value(data)
    yield unpickling.load_data(io.BytesIO(pickling.dump_data(value, [])))


@pytest.mark.parametrize("value", ARRAYS, ids=lambda value: f"{value.dtype}{value.shape}")
def test_an_array_or_scalar_keeps_its_type_dtype_and_shape(value):
    for back in round_trips(value):
        assert (type(back), back.dtype, back.shape) == (type(value), value.dtype, value.shape)
        assert repr(back.tolist()) == repr(value.tolist())
        assert not isinstance(back, np.ndarray) or back.flags.writeable


@pytest.mark.parametrize("frame", FRAMES, ids=range(len(FRAMES)))
def test_a_frame_and_its_columns_come_back_equal(frame):
    for back in round_trips(frame):
        pd.testing.assert_frame_equal(back, frame, check_index_type=True)
    for _, column in frame.items():
        pd.testing.assert_series_equal(decode_value(encode_value(column)), column)


OFFSETS = [
    pd.offsets.CustomBusinessDay(holidays=["2026-01-01"]),
    pd.offsets.CustomBusinessDay(calendar=np.busdaycalendar("1110000", ["2025-12-30"])),
    pd.offsets.CustomBusinessHour(start="10:00", weekmask="Sun Mon"),
    pd.DateOffset(months=1, days=2),
    pd.DateOffset(2),
    pd.offsets.MonthEnd(-1),
    pd.offsets.QuarterEnd(startingMonth=2),
    pd.offsets.Hour(3),
    pd.offsets.Week(weekday=2),
]


@pytest.mark.parametrize("offset", OFFSETS, ids=repr)
def test_an_index_keeps_its_frequency(offset):
    index = pd.date_range("2025-12-29", periods=5, freq=offset, tz="Europe/Oslo")
    for back, back_offset in round_trips((index, offset)):
        pd.testing.assert_index_equal(back, index)
        assert back.freq == back_offset == offset
        assert list(back.shift(3)) == list(index.shift(3))


def test_a_frequency_travels_without_the_name_that_pandas_changes():
    monthly = pd.date_range("2026", periods=2, freq="ME")
    for value in (monthly, monthly.to_period(), monthly.to_period()[0]):
        assert b"'MonthEnd" in encode_value(value).split(b"\x0b")


ARROW = [
    pa.array([1.0, float("nan"), None]),
    pa.array([1, None], pa.time64("ns")),
    pa.array([Decimal("1.50")], pa.decimal128(5, 2)),
    pa.array([[{"a": 1}], None]),
    pa.array(["a", None]),
    pa.array(["a", "b", "a"]).dictionary_encode()[1:],
    pa.array([1], pa.timestamp("ns", "Europe/Oslo")),
]


@pytest.mark.parametrize("array", ARROW, ids=lambda array: str(array.type))
def test_an_arrow_column_keeps_its_type_and_its_bits(array):
    column = pd.Series(pd.arrays.ArrowExtensionArray(array))
    for back in round_trips(column):
        assert back.dtype == column.dtype
        assert pa.array(back).to_string() == array.to_string()


@dataclasses.dataclass
class Path(list):
    name: str


class Shift(pd.offsets.BusinessDay):
    pass


def test_what_could_not_be_decoded_is_refused():
    backwards = pd.date_range("2025-12-29", periods=5, freq=pd.DateOffset(months=1))[::-1]
    for value in (backwards, Shift(), Path("a"), pd.Series([0], dtype="Sparse[int]")):
        with pytest.raises(Refusal):
            encode_value(value)


def test_pandas_scalars_keep_their_precision_and_zones():
    moment = pd.Timestamp("2026-10-25 00:30:00.000000001", tz="UTC")
    zones = ["Europe/Oslo", timezone(timedelta(hours=2)), None]
    values = [*map(moment.tz_convert, zones), pd.NaT, pd.NA, pd.Timedelta(1), pd.Period("2026Q1")]
    assert repr(decode_value(encode_value(values))) == repr(values)


def test_scalars_are_the_keys_that_they_equal():
    equals = [
        (np.int64(3), 3),
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.float32(0.5), 0.5),
        (np.float64(2), 2.0),
        (np.bool_(True), True),
        ((np.str_("a"), np.int8(1)), ("a", 1)),
        (np.datetime64("2026-01-02"), date(2026, 1, 2)),
        (np.datetime64("2026-01-02T03", "ns"), datetime(2026, 1, 2, 3)),
    ]
    for scalar, plain in equals:
        assert (encode_key(scalar), exact_key(scalar)) == (encode_key(plain), exact_key(plain))
    assert encode_key(pd.Timestamp(2026, 1, 2)) == encode_key(datetime(2026, 1, 2))
    for key in (
        np.float32("nan"),
        np.datetime64("NaT"),
        np.datetime64(1, "ns"),
        np.ones(1),
        pd.NaT,
    ):
        with pytest.raises(Refusal):
            encode_key(key)


@pytest.mark.parametrize("data", [b"A|O 1 AAAAAAAAAAA=", b"A<f8 9 AAAA", b"A<f8 9 ", b"B<f8 1 x"])
def test_bytes_never_become_pointers_or_unset_memory(data, monkeypatch):
    monkeypatch.delattr(pickle, "loads")
    with pytest.raises(Damaged):
        decode_value(data)


def test_numpy_is_not_imported_for_other_values():
    source = """import sys
from sshmr.worker.task import pipeline
from sshmr.worker.codec.values import decode_value, encode_value
decode_value(encode_value({1: [2.5, {3}]}))
assert not {"numpy", "pandas"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", source], check=True)


TEXT = st.text(st.sampled_from("a'1s\n\x0b\x0c é\ud83d"), max_size=2) | st.text("as'", max_size=2)
ATOMS = [st.integers(), st.floats(allow_nan=False), TEXT, st.text("as'"), st.binary(max_size=1)]
ATOMS.append(st.decimals(-99, 99, places=2))
ATOMS.append(st.one_of(*ATOMS, st.none(), st.booleans(), st.just(())))
SHAPES = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(lambda parts: st.tuples(*parts))
        | inner.map(lambda item: st.lists(item, max_size=2).map(tuple))
    ),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(SHAPES.flatmap(lambda item: st.lists(item, min_size=columns.FEW + 1, max_size=11)))
def test_a_column_has_the_bytes_of_its_items(items):
    for values in (items, [[item] for item in items]):
        tokens = columns.encode_values(values)
        assert tokens == list(map(encode_value, values))
        assert repr(columns.decode_values(tokens)) == repr(values)
    tokens = columns.encode_keys(items)
    assert tokens == list(map(encode_key, items))
