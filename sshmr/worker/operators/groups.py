"""Cuts sorted records into groups: each key with an iterator over its values."""

from __future__ import annotations

import sys
from bisect import bisect_left, bisect_right
from collections import deque
from itertools import chain, compress, count, islice, repeat
from operator import length_hint, ne
from types import CodeType
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence, Tuple

from sshmr.worker.codec import columns
from sshmr.worker.codec.keys import decode_key, prefix_finder
from sshmr.worker.codec.values import decode_value
from sshmr.worker.errors import Damaged, Refusal
from sshmr.worker.operators.records import CurrentKey, Text, decode_all, split_block, text_keys
from sshmr.worker.runtime.context import Context

Groups = Iterator[Tuple[Any, Iterator[Any]]]


class GroupedBlock(NamedTuple):
    """A block of records, by key. Its first and last groups may go on in its neighbours."""

    encoded_keys: list[bytes]
    keys: list[Any]
    edges: list[int]  # where each group starts in `values`, and where the last one ends
    values: list[Any]


def _edges(keys: Sequence[bytes]) -> list[int]:
    return [0, *compress(count(1), map(ne, keys, islice(keys, 1, None))), len(keys)]


def _prefix_edges(keys: Sequence[bytes], prefix_of: Callable[[bytes], bytes]) -> list[int]:
    """Finds where each prefix starts by searching, so that no Python runs per record."""
    edges = [0]
    while (start := edges[-1]) < len(keys):
        prefix = prefix_of(keys[start])
        end = bisect_left(keys, prefix + b"\xff", start)  # no item starts with that byte
        if prefix_of(keys[end - 1]) != prefix:  # a key that is too short, or no tuple
            end = bisect_right(keys, keys[start], start)
        edges.append(end)
    return edges


def group_text(text: Text) -> Iterator[GroupedBlock]:
    for block in filter(None, text.blocks):
        keys, values = split_block(block, text.key_fields)
        edges = _edges(keys)
        keys = list(map(keys.__getitem__, edges[:-1]))
        decoded = text_keys(keys, text.key_fields)
        yield GroupedBlock(columns.encode_keys(keys), decoded, edges, decode_all(values))


def group_pairs(blocks: Iterable[bytes], key_fields: int | None = None) -> Iterator[GroupedBlock]:
    """Decodes and groups pairs. Items of a tuple past `key_fields` only order the values."""
    prefix_of = prefix_finder(key_fields or 1)
    for block in blocks:
        tokens, values = split_block(block)
        *starts, _ = edges = _prefix_edges(tokens, prefix_of) if key_fields else _edges(tokens)
        encoded = list(map(tokens.__getitem__, starts))
        keys = list(map(decode_key, encoded))
        if any(map(bytes.__contains__, values, repeat(9))):  # a third field holds an exact key
            fields = [value.split(b"\t") for value in values]
            values = [field[0] for field in fields]
            firsts = map(fields.__getitem__, starts)
            keys = [decode_value(f[1]) if len(f) > 1 else key for key, f in zip(keys, firsts)]
        if key_fields:
            encoded = list(map(prefix_of, encoded))
            keys = [key[:key_fields] if isinstance(key, tuple) else key for key in keys]
        yield GroupedBlock(encoded, keys, edges, columns.decode_values(values))


def join_groups(context: Context, blocks: Iterator[GroupedBlock], current: CurrentKey) -> Groups:
    """Yields each key with its values, streamed across blocks. Those left unread are skipped."""
    ahead: list[tuple[GroupedBlock | None, int]] = [(next(blocks, None), 0)]  # and the next group

    def continued(encoded: bytes, values: list[Any]) -> Iterator[Iterator[Any]]:
        yield context.watch(values)
        for block in blocks:
            if same := block.encoded_keys[0] == encoded:
                yield context.watch(block.values[: block.edges[1]])
            if len(block.keys) > same:
                ahead.append((block, same))
                return
        ahead.append((None, 0))

    while ahead:
        block, first = ahead.pop()
        if block is None:
            return
        encoded, keys, edges, values = block
        for index in range(first, len(keys) - 1):
            current.encoded = encoded[index]
            yield keys[index], context.watch(values[edges[index] : edges[index + 1]])
        current.encoded = encoded[-1]
        slices = continued(encoded[-1], values[edges[-2] :])
        yield keys[-1], chain.from_iterable(slices)
        deque(slices, maxlen=0)
    # A reducer with a broad `except` has swallowed the error that ended `continued`.
    raise Damaged("a partition could not be read to its end")


class Values(chain):  # type: ignore[type-arg]
    """A key's values as a function gets them. A second pass would silently find none.

    As a `chain` it hands out values with no Python code. Only the start of a loop is checked.
    """

    __slots__ = ("reader", "unread")
    reader: CodeType | None  # the code that last began a loop
    unread: Iterator[Iterable[Any]]  # is empty once a reader has met the end

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        earlier, self.reader = self.reader, sys._getframe(1).f_code
        if earlier is None:
            return self
        # Code that takes the values in slices finds their end only by asking once more.
        if not {"iter", "islice"}.isdisjoint(self.reader.co_names) and (
            earlier is self.reader or length_hint(self.unread)
        ):
            return self
        return chain.from_iterable(self._later_pass())

    def __contains__(self, wanted: object) -> bool:
        found = any(value is wanted or value == wanted for value in self)
        deque(self.unread, maxlen=0)  # a second search would miss what this one passed
        return found

    def _later_pass(self) -> Iterator[Iterator[Any]]:
        """Checks at the first value, since two loops may be set up before either runs."""
        if not length_hint(self.unread):
            caller = sys._getframe(1)
            raise Refusal(
                "a key's values can be read once, and a function read them again",
                code=f"{caller.f_code.co_filename}, line {caller.f_lineno}",
                next="start with `values = list(values)`, or compute all that you need in one loop",
            )
        yield map(next, repeat(self))


def read_once(values: Iterable[Any]) -> Values:
    unread = iter((values, ()))
    guarded: Any = Values.from_iterable(unread)
    guarded.unread, guarded.reader = unread, None
    return guarded  # type: ignore[no-any-return]
