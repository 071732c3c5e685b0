"""`count`: how many records each key has."""

from __future__ import annotations

from collections import Counter
from typing import Any, Iterator, Sequence

from sshmr.worker.operators.aggregates.base import Aggregate
from sshmr.worker.operators.combining import Columns, MeasuredDict


class Count(Aggregate):
    needs_numbers = False

    def __init__(self, option: str) -> None:
        super().__init__(option)
        self._counts: Counter[Any] = Counter()
        self._measured = MeasuredDict(self._counts)

    def finish(self, states: Iterator[int]) -> int:
        return sum(states)

    def add(self, keys: Sequence[Any], values: Sequence[Any]) -> None:
        self._counts.update(keys)

    def fits(self, budget: float) -> bool:
        return self._measured.measure() <= budget

    def drain(self) -> Iterator[Columns]:
        return self._measured.drain()
