"""Encodes many keys or values at once, and decodes many values.

The bytes are those of `keys` and `values`. Where all the items of a list have one common type, a
few calls handle the whole list, with no Python code per item. Tuples of one length are handled as
one list per position.
"""

from __future__ import annotations

from contextlib import suppress
from decimal import Decimal
from itertools import chain, repeat
from typing import Any, Sequence

from sshmr.worker.codec.keys import encode_key
from sshmr.worker.codec.tokens import CONTROLS, SEPARATOR
from sshmr.worker.codec.values import MALFORMED, decode_value, encode_value
from sshmr.worker.errors import Damaged

FEW = 8  # no quicker at once than one by one
WIDEST = 32  # positions of a tuple
DEEPEST = 3


def _common_type(items: Sequence[Any]) -> type | None:
    """Returns the type that all the items have, unless they are few."""
    return type(items[0]) if len(items) > FEW and len(set(map(type, items))) == 1 else None


def positions_of(rows: Sequence[Any], depth: int = 0) -> list[Sequence[Any]] | None:
    """Tuples or lists of one length, as one list per position."""
    width = len(rows[0])
    if depth == DEEPEST or not 0 < width <= WIDEST or len(set(map(len, rows))) > 1:
        return None
    flat = list(chain.from_iterable(rows))
    return [flat[position::width] for position in range(width)]


def _tagged(tag: bytes, items: Sequence[Any]) -> list[bytes] | None:
    """Each string or bytes behind the tag, if none of them needs an escape."""
    if isinstance(items[0], str):
        joined = ("\n" + tag.decode()).join(items).encode("utf-8", "surrogatepass")
    else:
        joined = (b"\n" + tag).join(items)
    controls = len(joined) - len(joined.translate(None, CONTROLS))
    return (tag + joined).split(b"\n") if controls == len(items) - 1 else None


def encode_values(values: Sequence[Any], depth: int = 0) -> list[bytes]:
    kind = _common_type(values)
    tokens = None
    if kind is int:
        with suppress(ValueError):  # past Python's limit on digits
            tokens = (b"%d " * len(values) % tuple(values)).split()
    elif kind is float:
        tokens = (b"f%r " * len(values) % tuple(values)).split()
    elif kind is Decimal:
        tokens = ("m1\v'%s\n" * len(values) % tuple(values)).encode().split(b"\n")[:-1]
    elif kind is str or kind is bytes:
        tokens = _tagged(b"'" if kind is str else b"b", values)
    elif (kind is tuple or kind is list) and (positions := positions_of(values, depth)):
        head = b"%c%d" % (b"(" if kind is tuple else b"[", len(positions))
        parts = [encode_values(position, depth + 1) for position in positions]
        tokens = list(map(SEPARATOR.join, zip(repeat(head), *parts)))
    return tokens or list(map(encode_value, values))


def decode_values(tokens: Sequence[bytes]) -> list[Any]:
    if len(tokens) > FEW and len(tokens[0]) < 1000:
        with suppress(Damaged, *MALFORMED):  # the tokens differ in kind
            if (values := _decode_alike(tokens)) is not None:
                return values
    return list(map(decode_value, tokens))


def _decode_alike(tokens: Sequence[bytes]) -> list[Any] | None:
    tag, rows = tokens[0][:1], len(tokens)
    if tag.isdigit() or tag == b"-":
        return list(map(int, tokens))
    if tag in (b"(", b"[", b"m"):
        return _decode_flat(tokens)
    joined = b"\n".join(tokens)
    bodies = joined[1:].replace(b"\n" + tag, b"\n")
    all_have_the_tag = len(joined) - len(bodies) == rows
    if not (tag in (b"f", b"'", b"b") and all_have_the_tag) or 0x0C in joined or 0x0B in joined:
        return None
    if tag == b"'":
        return bodies.decode("utf-8", "surrogatepass").split("\n")
    return bodies.split(b"\n") if tag == b"b" else list(map(float, bodies.split(b"\n")))


def _decode_flat(tokens: Sequence[bytes]) -> list[Any] | None:
    """Decodes tuples, lists or Decimals of one length. A nested one raises Damaged."""
    flat = SEPARATOR.join(tokens).split(SEPARATOR)
    head, step = flat[0], int(flat[0][1:]) + 1
    if step == 1 or len(flat) != len(tokens) * step or set(flat[::step]) != {head}:
        return None
    positions = [decode_values(flat[start::step]) for start in range(1, step)]
    if head[:1] == b"m":
        return list(map(Decimal, *positions))
    return list(map(tuple if head[:1] == b"(" else list, zip(*positions)))


def encode_keys(keys: Sequence[Any], depth: int = 0) -> list[bytes]:
    kind = _common_type(keys)
    tokens = None
    if kind is str or kind is bytes:
        tokens = _tagged(b"s" if kind is str else b"b", keys)
    elif kind is int or kind is float:
        distinct = set(keys)
        tokens = list(map(dict(zip(distinct, map(encode_key, distinct))).__getitem__, keys))
    elif kind is tuple and (positions := positions_of(keys, depth)):
        first, *parts = [encode_keys(position, depth + 1) for position in positions]
        tokens = list(map(SEPARATOR.join, zip(map(b"t".__add__, first), *parts, repeat(b""))))
    return tokens or list(map(encode_key, keys))
