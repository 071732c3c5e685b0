"""Sorted lines as groups, and the guard against reading a key's values twice."""

import heapq
import statistics
from itertools import groupby, islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sshmr.worker.codec.keys import encode_key, prefix_finder
from sshmr.worker.errors import Refusal
from sshmr.worker.operators.groups import group_pairs, join_groups, read_once
from sshmr.worker.operators.records import CurrentKey, split_block
from sshmr.worker.operators.reductions import encode_pairs
from sshmr.worker.shuffle.runs import leading_fields

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
ATOM = st.sampled_from(["", "a", "ab", "t", 1, 10, None, ()])
KEY = ATOM | st.lists(ATOM | st.tuples(ATOM), max_size=3).map(tuple)


class Unwatched:
    watch = staticmethod(iter)


@seeded
@given(st.lists(KEY, max_size=40), st.integers(1, 12), st.sampled_from([None, 1, 2]), st.booleans())
def test_groups_are_whole_wherever_blocks_end(keys, size, fields, read_all):
    pairs = sorted(zip(keys, range(10, 99), strict=False), key=lambda p: (encode_key(p[0]), p[1]))
    lines = encode_pairs([key for key, _ in pairs], [value for _, value in pairs])
    blocks = [b"".join(lines[start : start + size]) for start in range(0, len(lines), size)]
    groups = join_groups(Unwatched, group_pairs(blocks, fields), CurrentKey())
    expected = groupby(pairs, lambda p: p[0][:fields] if isinstance(p[0], tuple) else p[0])
    limit = None if read_all else 1
    assert [(key, list(islice(values, limit))) for key, values in groups] == [
        (key, [value for _, value in members][:limit]) for key, members in expected
    ]
    for (key, _), line in zip(pairs, lines, strict=True):
        prefix = key[: fields or 1] if isinstance(key, tuple) else key
        assert prefix_finder(fields or 1)(line) == encode_key(prefix)


@seeded
@given(st.lists(st.text("a\t", max_size=4), min_size=1, max_size=4), st.integers(1, 3))
def test_a_block_splits_as_its_lines_do(texts, fields):
    lines = [text.encode() + b"\n" for text in texts]
    keys = list(map(leading_fields(fields), lines))
    values = [line[len(key) + 1 : -1] for key, line in zip(keys, lines, strict=True)]
    assert split_block(b"".join(lines), fields) == (keys, values)


def set_up_early(v):
    plain, squares = (x for x in v), (x * x for x in v)
    return sum(plain), sum(squares)


def in_slices(v):
    total = 0
    while some := list(islice(v, 2)):
        total += sum(some)
    return total


def after_a_break(v):
    for first in v:  # noqa: B007
        break
    return first + sum(v)


@pytest.mark.parametrize(
    "twice",
    [
        lambda v: (sum(v), sum(x * x for x in v)),
        lambda v: [sum(x**power for x in v) for power in (1, 2)],
        lambda v: (max(v), heapq.nlargest(2, v)),
        lambda v: (next(v), list(v), list(v)),
        lambda v: (1 in v, 1 in v),
        set_up_early,
    ],
)
def test_a_second_pass_is_an_error(twice):
    for values in ([1], [1, 2, 3]):
        with pytest.raises(Refusal, match="can be read once"):
            twice(read_once(values))


@pytest.mark.parametrize(
    "once",
    [
        lambda v: next(v) + sum(v),
        lambda v: next(v) + next(v, 0) + sum(v),
        lambda v: next(iter(v)) + sum(v),
        lambda v: sum(heapq.nsmallest(5, v)),
        lambda v: statistics.mean(v),
        lambda v: list(zip(v, v, strict=False)),
        in_slices,
        after_a_break,
    ],
)
def test_one_pass_may_be_taken_in_parts(once):
    for values in ([1], [1, 2], [1, 2, 3]):
        assert once(read_once(values)) == once(iter(values))
