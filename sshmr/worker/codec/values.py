"""Python values as bytes without TAB or LF, with their types kept.

A value is a list of tokens joined by SEPARATOR. An int is its digits, and any other atom is a tag
and a body. Everything else is a tag with a count, followed by that many values.

The bytes come from other hosts, so decoding builds data and nothing more: it never imports a
module or calls a function that the bytes name.
"""

from __future__ import annotations

import sys
from binascii import a2b_base64, b2a_base64
from collections import Counter, OrderedDict, defaultdict, deque
from contextvars import ContextVar
from datetime import date, datetime, time, timezone
from functools import lru_cache
from importlib import import_module
from itertools import chain, islice
from typing import Any, Callable, Container, Iterable, Iterator, Sequence

from sshmr.worker.codec import arrays, frames, tokens
from sshmr.worker.codec.tokens import MAX_DEPTH, SEPARATOR, escape_text, type_name, unescape_text
from sshmr.worker.errors import Damaged, Refusal

# The classes that came with the library's functions and data. They go by position, since they are
# in no module of the host's and several may share a name.
shipped_classes: ContextVar[Sequence[type]] = ContextVar("shipped_classes", default=())

LONG_BYTES = 4096
DECODED = -1  # in a pair with a value, it stands for a token that was too long to hold
# What decoding raises on bytes that encoding did not make.
MALFORMED = ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError
# A dataclass with such a base has contents besides its fields.
_BUILT_IN_STATE = dict, list, tuple, set, frozenset, str, bytes, int, float
_FACTORIES = (None, int, float, str, list, set, dict, Counter, deque, bool, tuple)
_PATHS = ("PosixPath", "PurePosixPath", "PureWindowsPath")


def can_ship(kind: type) -> bool:
    marks = "__members__", "_fields", "__dataclass_fields__", "__traceback__"
    return any(hasattr(kind, mark) for mark in marks)


def decode_value(data: bytes) -> Any:
    return decode_tokens(iter(data.split(SEPARATOR)), data)


def decode_tokens(unread: Iterator[bytes], shown: bytes) -> Any:
    try:
        (value,) = _decode_all(unread, 1)
        if next(unread, None) is not None:
            raise ValueError("too many tokens")
    except MALFORMED as error:
        raise Damaged(f"a shuffled value is malformed: {shown[:80]!r}") from error
    return value


def encode_value(value: Any, depth: int = 0) -> bytes:
    if encode_atom := _ATOM_ENCODERS.get(kind := type(value)):
        return encode_atom(value)
    if depth == MAX_DEPTH:
        raise Refusal(
            f"a value contains itself, or is nested more than {MAX_DEPTH} deep",
            next="yield a flatter copy of it",
        )
    tag = _COLLECTION_TAGS.get(kind)
    parts = value
    if tag is None:
        if arrays.is_by_columns(value):
            return b"t1" + SEPARATOR + arrays.encode(value.T)
        if arrays.is_plain(value):
            return arrays.encode(value)
        tag, parts = _take_apart(value)
    encoded = []
    for part in parts:
        encode_atom = _ATOM_ENCODERS.get(type(part))
        encoded.append(encode_atom(part) if encode_atom else encode_value(part, depth + 1))
    if kind is set or kind is frozenset:
        encoded.sort()  # their own order changes with the hash seed
    encoded.insert(0, b"%c%d" % (tag, len(encoded)))
    return SEPARATOR.join(encoded)


def _decode_all(unread: Iterator[bytes], count: int) -> list[Any]:
    values: list[Any] = []
    for token in islice(unread, count):
        if decode_atom := _ATOM_DECODERS.get(token[0]):
            values.append(decode_atom(token))
        else:
            values.append(_BUILDERS[token[0]](_decode_all(unread, int(token[1:]))))
    if len(values) < count:
        raise ValueError("too few tokens")
    return values


def _take_apart(value: Any) -> tuple[bytes, Iterable[Any]]:
    """A tag, and the parts from which its builder makes the value again."""
    kind = type(value)
    if kind in _MAPPING_TAGS:
        return _MAPPING_TAGS[kind], chain.from_iterable(value.items())
    if kind is defaultdict and value.default_factory in _FACTORIES:
        return b"D", (_FACTORIES.index(value.default_factory), dict(value))
    if (name := type_name(value)) in _PARTS_BY_NAME:
        tag, parts_of = _PARTS_BY_NAME[name]
        return tag, parts_of(value)
    if name.startswith("pathlib.") and kind.__name__ in _PATHS:
        return b"H", (_PATHS.index(kind.__name__), str(value))
    if name.startswith("pandas.") and (pieces := frames.take_apart(value)):
        return b"P", pieces
    fields = _fields_of(value)
    if fields is None:
        raise Refusal(f"a value cannot be of type {name}", next=advice_on_type(value))
    shipped = shipped_classes.get()
    home = shipped.index(kind) if kind in shipped else kind.__module__
    if _find_class(home, kind.__qualname__) is not kind:
        raise Refusal(
            f"a value is of type {name}, which a reducer could not find by that name",
            next="define the class at the top level of a module, under its own name",
        )
    return b"o", (home, kind.__qualname__, *fields)


def advice_on_type(value: Any) -> str:
    for base in (dict, list, tuple, set, str, bytes, int, float):
        if isinstance(value, base):
            return f"yield {base.__name__}(value)"
    if hasattr(type(value), "tolist"):
        return "yield value.tolist()"
    if hasattr(type(value), "keys") and hasattr(type(value), "items"):
        return "yield dict(value.items())"  # list() would keep only the keys
    if hasattr(type(value), "__iter__") and not hasattr(type(value), "columns"):
        return "yield list(value)"
    return "yield numbers, strings, tuples, lists, dicts or a dataclass of these"


def _builder(module: str, name: str) -> Callable[[list[Any]], Any]:
    """Calls a class of the standard library, which is imported only once a value needs it."""
    return lambda parts: getattr(import_module(module), name)(*parts)


def _take_time_apart(value: Any) -> tuple[Any, ...]:
    kind = type(value).__name__
    if kind == "date":
        return (kind, value.isoformat())
    clock, zone = value.replace(tzinfo=None).isoformat(), value.tzinfo
    if type_name(zone) == "zoneinfo.ZoneInfo" and zone.key:
        return (kind, clock, value.fold, None, zone.key)
    # A pytz zone keeps its offset through arithmetic, as a fixed one does.
    if zone and zone.utcoffset(None) is None and not type_name(zone).startswith("pytz."):
        raise Refusal(
            f"a {kind}'s time zone is a {type_name(zone)}, whose rules cannot reach a reducer",
            next="use zoneinfo.ZoneInfo, or yield value.astimezone(datetime.timezone.utc)",
        )
    return (kind, clock, value.fold, value.utcoffset(), value.tzname())


def _build_time(parts: list[Any]) -> Any:
    if parts[0] == "date":
        return date.fromisoformat(parts[1])
    kind, clock, fold, offset, zone_name = parts
    naive = time.fromisoformat(clock) if kind == "time" else datetime.fromisoformat(clock)
    return naive.replace(tzinfo=_build_zone(offset, zone_name), fold=fold)


def _build_zone(offset: Any, name: str | None) -> Any:
    if offset is not None:
        zone = timezone(offset)
        return zone if name is None or name == zone.tzname(None) else timezone(offset, name)
    if name is None:
        return None
    try:
        from zoneinfo import ZoneInfo

        return ZoneInfo(name)
    except (ImportError, KeyError):
        raise Refusal(
            f"a value is in the time zone {name}, which this host does not know",
            next="install tzdata there, or yield value.astimezone(datetime.timezone.utc)",
        ) from None


def _fields_of(value: Any) -> Iterable[Any] | None:
    """The contents of an enum member, namedtuple, dataclass or exception; else None."""
    kind: Any = type(value)
    if hasattr(kind, "__members__"):
        return (value.name,) if getattr(value, "name", None) in kind.__members__ else None
    if isinstance(value, BaseException):
        return _fields_of_exception(value)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return [*value, *_other_attributes(value, ())]
    if hasattr(kind, "__dataclass_fields__") and not isinstance(value, _BUILT_IN_STATE):
        names = _dataclass_fields(kind)
        return [*(getattr(value, name) for name in names), *_other_attributes(value, names)]
    return None


def _fields_of_exception(error: BaseException) -> tuple[Any, Any] | None:
    """Its arguments and attributes, unless it has a state that those do not give."""
    kind, base = type(error), _built_in_base(type(error))
    if any(getattr(one, "__slots__", ()) for one in kind.__mro__):
        return None
    _, arguments, *state = base.__reduce__(error)
    try:
        _build_exception(kind, arguments, {})
    except TypeError:  # a class of an extension module
        return None
    return arguments, (state or [{}])[0]


def _built_in_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


def _build_exception(kind: type, arguments: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = (base := _built_in_base(kind)).__new__(kind, *arguments)
    base.__init__(error, *arguments)
    for name, value in state.items():
        if name in vars(base) and not name.startswith("_"):  # as ImportError's `name` is
            base.__setattr__(error, name, value)
        else:
            vars(error)[name] = value
    return error


def _other_attributes(value: Any, fields: Container[str]) -> Iterator[Any]:
    """Names and values of what was set on an instance besides its fields, less Python's own."""
    for name, attribute in getattr(value, "__dict__", {}).items():
        if name not in fields and not name.startswith("__"):
            yield from (name, attribute)


def _build_instance(parts: list[Any]) -> Any:
    """Fills in an instance without calling its constructor."""
    module, name, *fields = parts
    kind = _find_class(module, name)
    if kind is None:
        raise Refusal(
            f"a value is of type {module}.{name}, which is not loaded where it arrived",
            next="import or define the class at the top level of the job, and of its caller",
        )
    if hasattr(kind, "__members__"):
        return kind.__members__[fields[0]]
    if issubclass(kind, BaseException):
        return _build_exception(kind, *fields)
    is_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    names = kind._fields if is_tuple else _dataclass_fields(kind)
    fields, others = fields[: len(names)], fields[len(names) :]
    if len(fields) < len(names) or len(others) % 2:
        raise ValueError("wrong number of fields")
    if is_tuple:
        instance = tuple.__new__(kind, fields)
    else:
        instance = object.__new__(kind)
        for name, field in zip(names, fields):
            object.__setattr__(instance, name, field)
    if others:
        vars(instance).update(_pair_up(others))
    return instance


@lru_cache(maxsize=256)
def _dataclass_fields(kind: Any) -> list[str]:
    from dataclasses import fields

    return [field.name for field in fields(kind)]


def _find_class(module: str | int, name: str) -> Any:
    if isinstance(module, int):
        return shipped_classes.get()[module]
    found: Any = sys.modules.get(module)
    for part in str.split(name, "."):
        # Not getattr: a module's __getattr__ may import.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _encode_bytes(data: bytes) -> bytes:
    """Escapes the bytes, or uses base64 for long binary data, which has too many to escape."""
    if len(data) > LONG_BYTES and len(set(data[:LONG_BYTES]).intersection(tokens.CONTROLS)) > 3:
        return b"x" + b2a_base64(data, newline=False)
    return b"b" + tokens.escape(data)


def _pair_up(parts: list[Any]) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2]))


_ATOM_ENCODERS: dict[type, Callable[[Any], bytes]] = {
    int: tokens.format_int,
    str: lambda text: b"'" + (text.encode() if text.isprintable() else escape_text(text)),
    float: lambda number: b"f%r" % number,
    bytes: _encode_bytes,
    bytearray: lambda data: b"a" + tokens.escape(bytes(data)),
    bool: lambda truth: b"T" if truth else b"F",
    type(None): lambda _: b"N",
}
_ATOM_DECODERS: dict[int, Callable[[bytes], Any]] = {
    **dict.fromkeys(b"-0123456789", tokens.parse_int),
    ord("'"): lambda token: unescape_text(token[1:]),
    ord("f"): lambda token: float(token[1:]),
    ord("b"): lambda token: tokens.unescape(token[1:]),
    ord("x"): lambda token: a2b_base64(memoryview(token)[1:]),
    ord("a"): lambda token: bytearray(tokens.unescape(token[1:])),
    ord("T"): lambda _: True,
    ord("F"): lambda _: False,
    ord("N"): lambda _: None,
    DECODED: lambda pair: pair[1],
    **dict.fromkeys(arrays.TAGS, arrays.decode),
}
_COLLECTION_TAGS: dict[type, bytes] = {tuple: b"(", list: b"[", set: b"S", frozenset: b"Z"}
_MAPPING_TAGS: dict[type, bytes] = {dict: b"{", Counter: b"C", OrderedDict: b"O"}
# By name, so that jobs which use none of these types never import their modules.
_PARTS_BY_NAME: dict[str, tuple[bytes, Callable[[Any], Iterable[Any]]]] = {
    "collections.deque": (b"Q", lambda queue: (queue.maxlen, *queue)),
    "complex": (b"j", lambda number: (number.real, number.imag)),
    "range": (b"r", lambda span: (span.start, span.stop, span.step)),
    "decimal.Decimal": (b"m", lambda number: (str(number),)),
    "uuid.UUID": (b"U", lambda uuid: (uuid.hex,)),
    "fractions.Fraction": (b"/", lambda number: (number.numerator, number.denominator)),
    "datetime.timedelta": (b"p", lambda span: (span.days, span.seconds, span.microseconds)),
    **{f"datetime.{kind}": (b"@", _take_time_apart) for kind in ("date", "time", "datetime")},
    **{f"numpy.{kind}": (b"R", arrays.take_apart) for kind in ("ndarray", "void")},
}
_BUILDERS: dict[int, Callable[[list[Any]], Any]] = {
    ord("("): tuple,
    ord("["): list,
    ord("S"): set,
    ord("Z"): frozenset,
    ord("{"): _pair_up,
    ord("C"): lambda parts: Counter(_pair_up(parts)),
    ord("O"): lambda parts: OrderedDict(_pair_up(parts)),
    ord("Q"): lambda parts: deque(parts[1:], parts[0]),
    ord("j"): lambda parts: complex(*parts),
    ord("t"): lambda parts: parts[0].T,
    ord("r"): lambda parts: range(*parts),
    ord("D"): lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1]),
    ord("U"): _builder("uuid", "UUID"),
    ord("H"): lambda parts: _builder("pathlib", _PATHS[parts[0]])(parts[1:]),
    ord("m"): _builder("decimal", "Decimal"),
    ord("/"): _builder("fractions", "Fraction"),
    ord("p"): _builder("datetime", "timedelta"),
    ord("@"): _build_time,
    ord("o"): _build_instance,
    ord("R"): arrays.build,
    ord("P"): frames.build,
}
