"""What is done to a whole batch of pairs gives what it would give for each pair alone."""

from collections import Counter
from datetime import datetime, timezone
from decimal import Decimal
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sshmr.worker.codec import columns
from sshmr.worker.codec.keys import decode_key, encode_key, exact_key
from sshmr.worker.codec.values import encode_value
from sshmr.worker.jobapi import Step
from sshmr.worker.operators.aggregates import AggregateReduction
from sshmr.worker.operators.function import FunctionOperator
from sshmr.worker.operators.groups import group_pairs
from sshmr.worker.operators.records import Pairs, as_pairs, split_block
from sshmr.worker.operators.reductions import Reduction, TextReduction, encode_pairs
from sshmr.worker.operators.rendering import tsv_lines
from sshmr.worker.shuffle.runs import leading_fields
from sshmr.worker.shuffle.sorting import batch_of

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
CONTEXT = SimpleNamespace(steps=0, watch=iter)
TWICE = datetime(2025, 11, 2, 1, 30, tzinfo=ZoneInfo("America/New_York"))
ALIKE = [1, True, 1.0, Decimal("1.0"), Decimal(1), "1", 0.0, -0.0, 0.5, None]
ALIKE += [TWICE, TWICE.replace(fold=1), TWICE.astimezone(timezone.utc)]

ATOMS = [st.integers(), st.floats(allow_nan=False), st.text("a\t\\é", max_size=2)]
ATOMS += [st.sampled_from([0.0, -0.0, 2.0, 2.5]), st.binary(max_size=2), st.sampled_from(ALIKE)]
ATOM = st.sampled_from(ATOMS)
SHAPE = ATOM | st.lists(ATOM, max_size=3).map(lambda atoms: st.tuples(*atoms))
SHAPE |= st.tuples(SHAPE, SHAPE).map(lambda two: st.one_of(*two) | st.tuples(*two))
COLUMN = SHAPE.flatmap(lambda item: st.lists(item, min_size=columns.FEW + 1, max_size=12))


def line_of(key, value):
    return b"\t".join(filter(None, [encode_key(key), encode_value(value), exact_key(key)])) + b"\n"


def shuffled(reduction, pairs, budget=1 << 20):
    lines = Counter()
    reduction.write(Pairs(iter(pairs)), lambda some, counts: lines.update(counts or some), budget)
    return lines


@seeded
@given(COLUMN)
def test_keys_are_encoded_and_decoded_as_one_by_one(keys):
    lines = encode_pairs(keys, range(len(keys)))
    assert lines == list(map(line_of, keys, range(len(keys))))
    firsts = {line.partition(b"\t")[0]: line for line in sorted(lines, reverse=True)}
    [block] = group_pairs([b"".join(sorted(lines))])
    alone = [next(group_pairs([firsts[key]])).keys[0] for key in sorted(firsts)]
    assert repr(block.keys) == repr(alone)


def test_a_common_number_has_the_bytes_of_any_equal_one():
    for real in (scale * 10.0**power for power in range(-45, 45) for scale in (1, 1.1, 9.9, -1.1)):
        assert encode_key(real) == encode_key(Decimal(real))
    for number in (10**power + step for power in range(43) for step in (-1, 0, 20)):
        assert encode_key(number) == encode_key(Decimal(number))
        assert decode_key(encode_key(number)) == number


@seeded
@given(COLUMN, COLUMN, st.booleans())
def test_columns_print_as_their_rows_do(keys, values, verbatim):
    keys, values = keys[: len(values)], values[: len(keys)]
    # A first row of another shape sends all of them down the general path.
    general = tsv_lines([(0,) * 9, *keys], [(0,) * 9, *values], verbatim).partition(b"\n")[2]
    assert tsv_lines(keys, values, verbatim) == general


@seeded
@given(st.integers(1, 3), st.lists(st.lists(st.sampled_from([b"", b"a"]), min_size=4), min_size=1))
def test_lines_with_equally_many_fields_split_as_each_does(fields, rows):
    lines = [b"\t".join(row[: fields + 1]) + b"\n" for row in rows]
    keys = list(map(leading_fields(fields), lines))
    assert split_block(b"".join(lines), fields) == (keys, [row[fields] for row in rows])


@seeded
@given(COLUMN, st.sampled_from([1, 1 << 20]))
def test_counting_the_ones_changes_no_line(keys, budget):
    pairs = [(key, value) for value in (1, 1, True, 2, 1) for key in keys]
    lines = shuffled(Reduction(CONTEXT, Step(), None, None), pairs, budget)
    assert lines == Counter(line_of(*pair) for pair in pairs)


@pytest.mark.parametrize("wrap", [lambda key: key, lambda key: ("a", (key,))], ids=["bare", "deep"])
@pytest.mark.parametrize("value", [1, 2])
def test_combining_joins_only_the_keys_that_the_shuffle_joins(wrap, value):
    total = FunctionOperator(
        CONTEXT, "combiner", lambda key, values: [(key, sum(map(int, values)))]
    )
    pairs = [(wrap(key), value) for key in ALIKE * 30]

    def totals(reduction):
        lines = shuffled(reduction, pairs)
        results = as_pairs(reduction.read(iter([batch_of(sorted(lines), lines)])))
        return {encode_key(key): result for key, result in results.pairs}

    for kind in Reduction, TextReduction:
        step = Step(key_fields=len(tsv_lines([wrap(0)], [0], False).split(b"\t")) - 1)
        step = step if kind is TextReduction else Step()
        assert totals(kind(CONTEXT, step, total, total)) == totals(kind(CONTEXT, step, None, total))
    summed = AggregateReduction(CONTEXT, Step(aggregate="sum"), False, "python")
    assert totals(summed) == totals(Reduction(CONTEXT, Step(), None, total))
