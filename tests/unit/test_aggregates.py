"""Each aggregate against exact arithmetic, however its values are batched and combined."""

from collections import defaultdict
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sshmr.worker.codec import exact
from sshmr.worker.errors import Refusal
from sshmr.worker.operators.aggregates import Max, Mean, Min, Sum

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
FOLDS = {Sum: sum, Min: min, Max: max, Mean: lambda numbers: sum(numbers) / len(numbers)}


def written(places):
    return st.integers(-(10**30), 10**30).map(lambda n: f"{Decimal(f'{n}e-{places}'):f}".encode())


TEXT = [*map(written, (0, 2, 3)), written(0) | written(1) | st.sampled_from([b"1e3", b" +.5\r"])]
OBJECTS = [st.integers(), st.floats(-1e300, 1e300), st.integers(0, 9) | st.floats(0, 1)]


@seeded
@given(st.sampled_from(list(FOLDS)), st.sampled_from([TEXT, OBJECTS]), st.data())
def test_the_result_is_exact_or_rounded_once(kind, columns, data):
    batch = st.sampled_from(columns).flatmap(
        lambda value: st.lists(st.tuples(st.sampled_from("ab"), value), min_size=1, max_size=6)
    )
    numbers, states, aggregate = defaultdict(list), defaultdict(list), kind("--aggregate")

    def drain():
        for keys, some in aggregate.drain():
            for key, state in zip(keys, some, strict=True):
                states[key].append(state)

    for pairs in data.draw(st.lists(batch, max_size=5)):
        aggregate.add(*zip(*pairs, strict=True))
        for key, value in pairs:
            numbers[key].append(Fraction(value.decode().strip() if columns is TEXT else value))
        if not aggregate.fits(data.draw(st.sampled_from([1, 900, 1 << 20]))):
            drain()
    drain()
    for key, terms in numbers.items():
        result, expected = aggregate.finish(iter(states[key])), FOLDS[kind](terms)
        assert Fraction(result) == (float(expected) if type(result) is float else expected)
        assert type(result) is not float or columns is OBJECTS or kind is Mean


@seeded
@given(st.lists(st.text("01.-+e_ n", max_size=4).map(str.encode), min_size=1, max_size=3))
def test_a_column_is_read_as_its_fields_are(fields):
    try:
        expected = [exact.number("key", field, "") for field in fields]
    except Refusal:
        assert exact.fixed_point(fields) is None
        with pytest.raises(Refusal):
            exact.numbers(fields, fields, "")
    else:
        assert exact.numbers(fields, fields, "") == expected
        if scaled := exact.fixed_point(fields):
            assert exact.from_fixed_point(*scaled) == expected
