"""pandas' objects as values: taken apart into numpy arrays and plain data, and built again."""

from __future__ import annotations

from datetime import timezone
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
        return "index", _data_of(value), value.name, _frequency(pandas, value)
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        return _take_array_apart(pandas, value)
    if value is pandas.NaT or value is pandas.NA:
        return "missing", value is pandas.NaT
    if kind is pandas.Timestamp:
        return "timestamp", value.to_datetime64(), _zone(value.tz)
    if kind is pandas.Timedelta:
        return "timedelta", value.to_timedelta64()
    if kind is pandas.Period:
        return "period", value.ordinal, value.freq
    if kind is pandas.Interval:
        return "interval", value.left, value.right, value.closed
    if isinstance(value, pandas.offsets.BaseOffset):
        return "offset", kind.__name__, value.n, value.normalize, _offset_options(pandas, value)
    return None


def _frequency(pandas: Any, index: Any) -> Any:
    """Returns the index's offset. Its name would lose holidays, and differs between versions."""
    if type(index) not in (pandas.DatetimeIndex, pandas.TimedeltaIndex) or index.freq is None:
        return None
    try:
        return type(index)(type(index)(index, freq=None), freq=index.freq).freq
    except ValueError:  # as for every other month's end, where months differ in length
        message = f"an index does not follow its own frequency, {index.freq}"
        raise Refusal(message, next="set index.freq = None") from None


def _offset_options(pandas: Any, offset: Any) -> dict[str, object]:
    """Returns the options that are not defaults, which another version of pandas may not know."""
    kind = type(offset)
    if kind is not getattr(pandas.offsets, kind.__name__, None):
        raise Refusal(f"a frequency cannot be a {kind.__name__}", next="use one of pandas.offsets")
    defaults = kind().kwds
    options = {name: value for name, value in offset.kwds.items() if value != defaults.get(name)}
    if calendar := options.get("calendar"):
        options["calendar"] = calendar.weekmask, calendar.holidays
    return options


def _data_of(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, library("numpy").dtype) else column.array


def _zone(zone: Any) -> Any:
    """A zone's name, or its fixed offset."""
    if zone is None:
        return None
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if name is None and zone.utcoffset(None) is None:
        fix = 'use tz_convert with the name of a zone, such as "Europe/Oslo"'
        raise Refusal(f"the rules of the time zone {zone} cannot reach a reducer", next=fix)
    return name or zone.utcoffset(None)


def _take_array_apart(pandas: Any, array: Any) -> tuple[Any, ...]:
    dtype = array.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        return "categories", array.codes, array.categories, bool(array.ordered)
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return "instants", pandas.DatetimeIndex(array).tz_convert(None).to_numpy(), _zone(dtype.tz)
    if isinstance(dtype, pandas.PeriodDtype):
        return "periods", array.asi8, dtype.freq
    if isinstance(dtype, pandas.IntervalDtype):
        return "intervals", array.left, array.right, array.closed
    if type(array).__name__ in ("IntegerArray", "FloatingArray", "BooleanArray"):
        return "masked", array.to_numpy(dtype.numpy_dtype, na_value=0), array.isna()
    if isinstance(dtype, pandas.StringDtype):
        is_usual = dtype.name == "str" or dtype.storage == pandas.StringDtype().storage
        name = dtype.name if is_usual else f"string[{dtype.storage}]"
        return "objects", array.to_numpy(object, na_value=None).tolist(), name
    if type(dtype).__name__ == "ArrowDtype":
        arrow = library("pyarrow")
        table, sink = arrow.table({"": array.__arrow_array__()}), arrow.BufferOutputStream()
        with arrow.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        return "arrow", sink.getvalue().to_pybytes()
    raise Refusal(f"a column cannot have the dtype {dtype}", next="convert it with astype()")


def build(parts: Sequence[Any]) -> Any:
    return _BUILDERS[parts[0]](library("pandas"), *parts[1:])


def _frame(pandas: Any, index: Any, names: Any, attrs: dict[Any, Any], *columns: Any) -> Any:
    numbered = {n: pandas.Series(c, dtype=c.dtype, copy=False) for n, c in enumerate(columns)}
    frame = pandas.DataFrame(numbered, index=pandas.RangeIndex(len(index)), copy=False)
    frame.index, frame.columns, frame.attrs = index, names, attrs
    return frame


def _series(pandas: Any, index: Any, name: Any, attrs: dict[Any, Any], data: Any) -> Any:
    series = pandas.Series(data, index, data.dtype, name, copy=False)
    series.attrs = attrs
    return series


def _index(pandas: Any, data: Any, name: Any, frequency: Any) -> Any:
    index = pandas.Index(data, data.dtype, name=name, tupleize_cols=False)
    return type(index)(index, freq=frequency) if frequency else index


def _in_zone(instants: Any, zone: Any) -> Any:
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


def _offset(pandas: Any, name: str, n: int, normalize: bool, options: dict[str, Any]) -> Any:
    if not issubclass(kind := vars(pandas.offsets)[name], pandas.offsets.BaseOffset):
        raise TypeError("not an offset")
    if "calendar" in options:
        options["calendar"] = library("numpy").busdaycalendar(*options["calendar"])
    return kind(n, normalize, **options)


def _arrow(pandas: Any, stream: bytes) -> Any:
    arrow = library("pyarrow")
    if int(arrow.__version__.partition(".")[0]) < 15:  # they unpickle what a stream tells them to
        raise Refusal("an Arrow column needs pyarrow 15 or later where it arrives")
    column = arrow.ipc.open_stream(stream).read_all().column(0)
    column.validate(full=True)
    return pandas.arrays.ArrowExtensionArray(column)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "frame": _frame,
    "series": _series,
    "index": _index,
    "range": lambda pandas, *parts: pandas.RangeIndex(*parts[:3], name=parts[3]),
    "levels": lambda pandas, levels, codes, names: pandas.MultiIndex(levels, codes, names=names),
    "missing": lambda pandas, is_time: pandas.NaT if is_time else pandas.NA,
    "timestamp": lambda pandas, instant, zone: _in_zone(pandas.Timestamp(instant), zone),
    "timedelta": lambda pandas, length: pandas.Timedelta(length),
    "period": lambda pandas, ordinal, frequency: pandas.Period(ordinal=ordinal, freq=frequency),
    "interval": lambda pandas, *ends: pandas.Interval(*ends),
    "categories": lambda pandas, *coded: pandas.Categorical.from_codes(*coded),
    "instants": lambda pandas, utc, zone: _in_zone(pandas.DatetimeIndex(utc), zone).array,
    "periods": lambda pandas, data, freq: pandas.arrays.PeriodArray(data, pandas.PeriodDtype(freq)),
    "intervals": lambda pandas, *ends: pandas.arrays.IntervalArray.from_arrays(*ends),
    "masked": _masked,
    "objects": _objects,
    "offset": _offset,
    "arrow": _arrow,
}
