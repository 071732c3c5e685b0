"""pandas' objects as values: taken apart into numpy arrays and plain data, and built again."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from sshmr.worker.codec.arrays import library
from sshmr.worker.errors import Refusal


def take_apart(value: Any) -> tuple[Any, ...] | None:
    """The name of a builder and its arguments, which may be pandas' objects again."""
    pandas = library("pandas")
    kind = type(value)
    if kind is pandas.DataFrame:
        columns = [_data_of(column) for _, column in value.items()]
        return "frame", value.index, value.columns, value.attrs, *columns
    if kind is pandas.Series:
        return "series", value.index, value.name, value.attrs, _data_of(value)
    if kind is pandas.RangeIndex:
        return "range", value.start, value.stop, value.step, value.name
    if kind is pandas.MultiIndex:
        return "levels", list(value.levels), list(value.codes), list(value.names)
    if isinstance(value, pandas.Index):
        regular = kind in (pandas.DatetimeIndex, pandas.TimedeltaIndex) and value.freq is not None
        return "index", _data_of(value), value.name, value.freqstr if regular else None
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        return _take_array_apart(pandas, value)
    if value is pandas.NaT or value is pandas.NA:
        return "missing", value is pandas.NaT
    if kind is pandas.Timestamp:
        return "timestamp", value.to_datetime64(), _zone(value.tz)
    if kind is pandas.Timedelta:
        return "timedelta", value.to_timedelta64()
    if kind is pandas.Period:
        return "period", value.ordinal, value.freqstr
    if kind is pandas.Interval:
        return "interval", value.left, value.right, value.closed
    return None


def _data_of(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, library("numpy").dtype) else column.array


def _zone(zone: Any) -> Any:
    """A zone's name, or its fixed offset."""
    if zone is None:
        return None
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if name is None and zone.utcoffset(None) is None:
        raise Refusal(
            f"the rules of the time zone {zone} cannot reach a reducer",
            next='use tz_convert with the name of a zone, such as "Europe/Oslo"',
        )
    return name or zone.utcoffset(None)


def _take_array_apart(pandas: Any, array: Any) -> tuple[Any, ...]:
    dtype = array.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        return "categories", array.codes, array.categories, bool(array.ordered)
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return "instants", pandas.DatetimeIndex(array).tz_convert(None).to_numpy(), _zone(dtype.tz)
    if isinstance(dtype, pandas.PeriodDtype):
        return "periods", array.asi8, dtype.name
    if isinstance(dtype, pandas.IntervalDtype):
        return "intervals", array.left, array.right, array.closed
    if type(array).__name__ in ("IntegerArray", "FloatingArray", "BooleanArray"):
        return "masked", array.to_numpy(dtype.numpy_dtype, na_value=0), array.isna()
    if isinstance(dtype, pandas.StringDtype) or type(dtype).__name__ == "ArrowDtype":
        return "objects", array.to_numpy(object, na_value=None).tolist(), dtype.name
    raise Refusal(f"a column cannot have the dtype {dtype}", next="convert it with astype()")


def build(parts: Sequence[Any]) -> Any:
    return _BUILDERS[parts[0]](library("pandas"), *parts[1:])


def _frame(pandas: Any, index: Any, names: Any, attrs: dict[Any, Any], *columns: Any) -> Any:
    numbered = {n: pandas.Series(data, dtype=data.dtype) for n, data in enumerate(columns)}
    frame = pandas.DataFrame(numbered, index=pandas.RangeIndex(len(index)), copy=False)
    frame.index, frame.columns, frame.attrs = index, names, attrs
    return frame


def _series(pandas: Any, index: Any, name: Any, attrs: dict[Any, Any], data: Any) -> Any:
    series = pandas.Series(data, index, data.dtype, name)
    series.attrs = attrs
    return series


def _index(pandas: Any, data: Any, name: Any, frequency: str | None) -> Any:
    index = pandas.Index(data, data.dtype, name=name, tupleize_cols=False)
    return type(index)(index, freq=frequency) if frequency else index


def _in_zone(instants: Any, zone: Any) -> Any:
    from datetime import timezone

    if zone is None:
        return instants
    return instants.tz_localize("UTC").tz_convert(zone if isinstance(zone, str) else timezone(zone))


def _masked(pandas: Any, values: Any, missing: Any) -> Any:
    name = {"b": "BooleanArray", "f": "FloatingArray"}.get(values.dtype.kind, "IntegerArray")
    return getattr(pandas.arrays, name)(values, missing)


def _objects(pandas: Any, values: list[Any], dtype: str) -> Any:
    if dtype == "str" and int(pandas.__version__.partition(".")[0]) < 3:
        return library("numpy").array(values, object)  # which is how it held strings
    return pandas.array(values, dtype)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "frame": _frame,
    "series": _series,
    "index": _index,
    "range": lambda pandas, start, stop, step, name: pandas.RangeIndex(
        start, stop, step, name=name
    ),
    "levels": lambda pandas, levels, codes, names: pandas.MultiIndex(levels, codes, names=names),
    "missing": lambda pandas, is_time: pandas.NaT if is_time else pandas.NA,
    "timestamp": lambda pandas, instant, zone: _in_zone(pandas.Timestamp(instant), zone),
    "timedelta": lambda pandas, length: pandas.Timedelta(length),
    "period": lambda pandas, ordinal, frequency: pandas.Period(ordinal=ordinal, freq=frequency),
    "interval": lambda pandas, *ends: pandas.Interval(*ends),
    "categories": lambda pandas, *coded: pandas.Categorical.from_codes(*coded),
    "instants": lambda pandas, utc, zone: _in_zone(pandas.DatetimeIndex(utc), zone).array,
    "periods": lambda pandas, ordinals, dtype: pandas.arrays.PeriodArray(ordinals, dtype=dtype),
    "intervals": lambda pandas, *ends: pandas.arrays.IntervalArray.from_arrays(*ends),
    "masked": _masked,
    "objects": _objects,
}
