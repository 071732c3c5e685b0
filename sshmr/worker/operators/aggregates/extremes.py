"""`min` and `max`."""

from __future__ import annotations

from operator import gt, lt
from typing import Any, Iterator, Sequence

from sshmr.worker.operators.aggregates.base import Aggregate
from sshmr.worker.operators.combining import ENTRY_BYTES, Columns, KeyBytes

_NUMBER_BYTES = 104  # a Decimal


class Min(Aggregate):
    _beats = staticmethod(lt)

    def __init__(self, option: str) -> None:
        super().__init__(option)
        self._best: dict[Any, Any] = {}
        self._keys = KeyBytes(self._best, ENTRY_BYTES + _NUMBER_BYTES)

    def finish(self, states: Iterator[Any]) -> Any:
        return min(states)

    def add(self, keys: Sequence[Any], states: Sequence[Any]) -> None:
        best, beats, first = self._best, self._beats, self._best.setdefault
        for key, number in zip(keys, states):
            if beats(number, first(key, number)):
                best[key] = number

    def fits(self, budget: float) -> bool:
        return self._keys.measure() <= budget

    def drain(self) -> Iterator[Columns]:
        return self._keys.drain()


class Max(Min):
    _beats = staticmethod(gt)

    def finish(self, states: Iterator[Any]) -> Any:
        return max(states)
