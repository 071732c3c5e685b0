"""`min` and `max`."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

from sshmr.worker.operators.aggregates.running import RunningAggregate


class Min(RunningAggregate):
    def update(self, results: dict[Any, Any], keys: Sequence[Any], numbers: Sequence[Any]) -> None:
        for key, number in zip(keys, numbers):
            if number < results.setdefault(key, number):
                results[key] = number

    def combine(self, states: list[Any]) -> list[Any]:
        return [min(states)]

    def finish(self, states: Iterator[Any]) -> Any:
        return min(states)


class Max(RunningAggregate):
    def update(self, results: dict[Any, Any], keys: Sequence[Any], numbers: Sequence[Any]) -> None:
        for key, number in zip(keys, numbers):
            if number > results.setdefault(key, number):
                results[key] = number

    def combine(self, states: list[Any]) -> list[Any]:
        return [max(states)]

    def finish(self, states: Iterator[Any]) -> Any:
        return max(states)
