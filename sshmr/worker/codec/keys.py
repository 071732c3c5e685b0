"""Python keys as bytes that group and sort as the keys do.

The law: `encode_key(a) == encode_key(b)` exactly when `a == b`. (Aware datetimes go by their
instant, also in the hour that clocks repeat, where Python's own `==` is not transitive.)

A key is a tag and a body, with every byte above LF. The tags order the types: None, numbers,
dates, naive datetimes, aware datetimes, bytes, strings, tuples, frozensets. A tuple's body is its
items, each followed by SEPARATOR. That byte sorts below all others of a key, as does the TAB
that follows a whole key, so what is shorter comes first.

A number is 0.DIGITS times a power of ten, exactly, so int, float and Decimal share one form. The
exponent comes first; a negative number has both parts inverted.
"""

from __future__ import annotations

import math
import re
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any, Callable

from sshmr.worker.codec import arrays, tokens
from sshmr.worker.codec.tokens import MAX_DEPTH, SEPARATOR, escape, escape_text, format_int
from sshmr.worker.codec.values import MALFORMED, encode_value
from sshmr.worker.errors import Damaged, Refusal

_NONE = b"!"
_MINUS_INFINITY, _NEGATIVE, _ZERO, _POSITIVE, _INFINITY = b"#", b"-", b"0", b"1", b"8"
_DATE, _NAIVE, _AWARE = b"D", b"M", b"Z"
_BYTES, _STR, _TUPLE, _FROZENSET = b"b", b"s", b"t", b"u"
_CONTAINERS = _TUPLE + _FROZENSET

_SHORT_EXPONENTS = range(-40, 41)  # these take one byte
_EXPONENT_ZERO = ord("P")
_FAR_BELOW, _FAR_ABOVE = b"!", b"~"
_FAR_BIAS, _FAR_WIDTH = 10**19, 20
_INVERTED_DIGITS = bytes.maketrans(b"0123456789", b"9876543210")
_NEGATIVE_END = b"~"  # above every digit, since -0.5 is greater than -0.55
_MAX_TRAILING_ZEROS = 10**6  # or a few bytes could decode to gigabytes

_FIXES = {
    "list": "use tuple(key)",
    "dict": "use tuple(sorted(key.items()))",
    "set": "use frozenset(key) or tuple(sorted(key))",
    "bytearray": "use bytes(key)",
    "numpy.ndarray": "use tuple(key.tolist())",
}


def encode_key(key: Any, depth: int = 0) -> bytes:
    if encode_atom := _ATOM_ENCODERS.get(type(key)):
        return encode_atom(key)
    if not isinstance(key, (tuple, frozenset)):
        return _encode_rare(key)
    if depth == MAX_DEPTH:
        raise Refusal(f"a key is nested more than {MAX_DEPTH} deep", next="flatten the key")
    items = [encode_key(item, depth + 1) for item in key]
    if isinstance(key, frozenset):
        return _FROZENSET + SEPARATOR.join([*sorted(items), b""])
    return _TUPLE + SEPARATOR.join([*items, b""])


def decode_key(data: bytes) -> Any:
    """Returns an equal key. A number is an int if whole, else a float if exact, else a Decimal."""
    try:
        if data[0] not in _CONTAINERS:
            return _decode_atom(data)
        unread = data.split(SEPARATOR)[::-1]
        key = _decode_container(unread.pop(), unread)
        if unread:
            raise ValueError("too many tokens")
        return key
    except MALFORMED as error:
        raise Damaged(f"a shuffled key is malformed: {data[:80]!r}") from error


def exact_key(key: Any) -> bytes | None:
    """Encodes the key as a value, where `decode_key` would change its types and a value would not.

    numpy's scalars become Python's, so that a reducer's key does not depend on which came first.
    """
    if not (_decodes_unchanged(key) or _decodes_unchanged(key := _without_numpy(key))):
        with suppress(Refusal):
            return encode_value(key)
    return None


def _without_numpy(key: Any) -> Any:
    if type(key) is tuple or type(key) is frozenset:
        return type(key)(map(_without_numpy, key))
    return arrays.to_python(key) if arrays.is_scalar(key) else key


def prefix_finder(count: int) -> Callable[[bytes], bytes]:
    """Returns a function from a key or its line to the bytes of `key[:count]`, if it is a tuple."""
    atom = b"[^%s\v\t][^\v\t]*\v" % _CONTAINERS
    shallow = re.compile(b"%s(?:%s|[%s](?:%s)*\v){%d}" % (_TUPLE, atom, _CONTAINERS, atom, count))

    def by_decoding(line: bytes) -> bytes:
        data = line.partition(b"\t")[0]
        return encode_key(decode_key(data)[:count]) if data[:1] == _TUPLE else data

    return lambda line: found[0] if (found := shallow.match(line)) else by_decoding(line)


def _encode_int(key: int) -> bytes:
    if 0 < key < 10**40:  # the common case, with a short exponent
        digits = b"%d" % key
        return _POSITIVE_HEADS[len(digits)] + digits.rstrip(b"0")
    digits = format_int(abs(key))
    return _encode_number(key < 0, digits, len(digits))


def _encode_float(key: float) -> bytes:
    try:
        numerator, denominator = key.as_integer_ratio()
    except OverflowError:
        return _INFINITY if key > 0 else _MINUS_INFINITY
    except ValueError:
        fix = "skip such records, or use None as their key"
        raise Refusal("NaN cannot be a key, since it does not equal itself", next=fix) from None
    places = denominator.bit_length() - 1  # n / 2**k is n * 5**k / 10**k
    if 1e-20 < key < 1e39:  # the common case, with a short exponent
        digits = b"%d" % (numerator * _POWERS_OF_FIVE[places])
        return _POSITIVE_HEADS[len(digits) - places] + digits.rstrip(b"0")
    digits = format_int(abs(numerator) * 5**places)
    return _encode_number(numerator < 0, digits, len(digits) - places)


def _encode_number(negative: bool, digits: bytes, exponent: int) -> bytes:
    digits = digits.rstrip(b"0")
    if not digits:
        return _ZERO
    if exponent - len(digits) > _MAX_TRAILING_ZEROS:
        raise Refusal(f"a number of {exponent:,} digits cannot be a key", next="use str(key)")
    if negative:
        inverted = digits.translate(_INVERTED_DIGITS)
        return _NEGATIVE + _encode_exponent(-exponent) + inverted + _NEGATIVE_END
    return _POSITIVE + _encode_exponent(exponent) + digits


def _encode_exponent(exponent: int) -> bytes:
    if exponent in _SHORT_EXPONENTS:
        return b"%c" % (_EXPONENT_ZERO + exponent)
    side = _FAR_BELOW if exponent < 0 else _FAR_ABOVE
    return side + b"%0*d" % (_FAR_WIDTH, _FAR_BIAS + exponent)


def _encode_rare(key: Any) -> bytes:
    # The base type's methods, because a subclass such as an enum may override its own.
    if isinstance(key, str):
        return _STR + escape_text(key)
    if isinstance(key, bytes):
        return _BYTES + escape(key)
    if isinstance(key, int):
        return _encode_int(int.__int__(key))
    if isinstance(key, float):
        return _encode_float(float.__float__(key))
    if arrays.is_scalar(key) and not arrays.is_scalar(equal := arrays.to_python(key)):
        return encode_key(equal)
    if isinstance(key, datetime) and type(key).__name__ == "Timestamp":
        if key.nanosecond:  # type: ignore[attr-defined]
            raise Refusal("a key cannot hold nanoseconds", next='use key.floor("us"), or key.value')
        key = key.to_pydatetime()  # type: ignore[attr-defined]
    if type(key) is date:
        return _DATE + key.isoformat().encode()
    if type(key) is datetime:
        if (offset := key.utcoffset()) is None:
            return _NAIVE + key.isoformat("T", "microseconds").encode()
        # The extra day keeps the earliest instant of the easternmost zone positive.
        elapsed = key.replace(tzinfo=None) - datetime.min - offset + timedelta(days=1)
        return _AWARE + b"%018d" % (elapsed // timedelta.resolution)
    if type(key) is Decimal:
        if not key.is_finite():
            return _encode_float(math.nan if key.is_nan() else float(key))
        digits = "".join(map(str, key.as_tuple().digits)).encode()
        return _encode_number(key.is_signed(), digits, key.adjusted() + 1)

    name = tokens.type_name(key)
    fix = _FIXES.get(name, "use a string, a number, bytes, a date, None or a tuple of these")
    raise Refusal(f"a key cannot be of type {name}", next=fix)


def _decode_container(first: bytes, later: list[bytes]) -> Any:
    """Takes the tokens that follow the `first` from the end of `later`. An empty one closes it."""
    items, token = [], first[1:]
    while token:
        is_nested = token[0] in _CONTAINERS
        items.append(_decode_container(token, later) if is_nested else _decode_atom(token))
        token = later.pop()
    return tuple(items) if first[:1] == _TUPLE else frozenset(items)


def _decode_atom(token: bytes) -> Any:
    tag = token[:1]
    if tag == _STR:
        return tokens.unescape_text(token[1:])
    if tag in (_POSITIVE, _NEGATIVE):
        return _decode_number(token)
    if tag == _BYTES:
        return tokens.unescape(token[1:])
    if tag in (_DATE, _NAIVE):
        return (date if tag == _DATE else datetime).fromisoformat(token[1:].decode())
    if tag == _AWARE:
        elapsed = timedelta(days=-1, microseconds=int(token[1:]))
        # UTC, unless the instant is before year 1 or after year 9999 there.
        on_clock = min(max(elapsed, timedelta(0)), datetime.max - datetime.min)
        return (datetime.min + on_clock).replace(tzinfo=timezone(on_clock - elapsed))
    return _CONSTANTS[token]


def _decode_number(token: bytes) -> Any:
    if token[1] - _EXPONENT_ZERO in _SHORT_EXPONENTS:
        exponent, digits = token[1] - _EXPONENT_ZERO, token[2:]
    else:
        exponent, digits = int(token[2 : 2 + _FAR_WIDTH]) - _FAR_BIAS, token[2 + _FAR_WIDTH :]
    sign = b""
    if token[:1] == _NEGATIVE:
        sign, exponent, digits = b"-", -exponent, digits[:-1].translate(_INVERTED_DIGITS)
    zeros = exponent - len(digits)
    if zeros > _MAX_TRAILING_ZEROS:
        raise ValueError("exponent out of range")
    if zeros >= 0:
        return tokens.parse_int(sign + digits) * 10**zeros
    text = b"%s%se%d" % (sign, digits, zeros)
    return nearest if _encode_float(nearest := float(text)) == token else Decimal(text.decode())


def _decodes_unchanged(key: Any) -> bool:
    kind = type(key)
    if kind is str or kind is int or kind is bytes or key is None:
        return True
    if kind is tuple or kind is frozenset:
        return all(map(_decodes_unchanged, key))
    if kind is float:
        return not key.is_integer()
    return kind is date or (kind is datetime and key.tzinfo is None and not key.fold)


_POSITIVE_HEADS = {short: _POSITIVE + _encode_exponent(short) for short in _SHORT_EXPONENTS}
_POWERS_OF_FIVE = [5**places for places in range(128)]
_CONSTANTS = {_NONE: None, _ZERO: 0, _INFINITY: math.inf, _MINUS_INFINITY: -math.inf}
_ATOM_ENCODERS: dict[type, Callable[[Any], bytes]] = {
    str: lambda key: _STR + (key.encode() if key.isprintable() else escape_text(key)),
    int: _encode_int,
    bool: _encode_int,
    float: _encode_float,
    bytes: lambda key: _BYTES + escape(key),
    type(None): lambda key: _NONE,
}
