"""What an aggregate has to define."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Sequence

from sshmr.worker.codec import exact
from sshmr.worker.operators.combining import Columns, CombiningBuffer


class Aggregate:
    """Values become states, which tasks combine and the shuffle carries, and then one result.

    A subclass needs only `combine` and `finish`. One object serves one task.
    """

    needs_numbers = True

    def __init__(self, option: str) -> None:
        self.option = option  # as messages name it
        self.buffer = CombiningBuffer(self._combine_groups)

    def states(self, keys: Sequence[Any], values: Sequence[Any]) -> Sequence[Any]:
        """By default each value's number: an int, a Decimal or a float."""
        return exact.numbers(keys, values, self.option)

    def combine(self, states: list[Any]) -> Sequence[Any]:
        """Fewer states that give the same result. It may run any number of times."""
        raise NotImplementedError

    def finish(self, states: Iterator[Any]) -> Any:
        """The result for one key. Its states may not fit in memory, and equal ones are adjacent."""
        raise NotImplementedError

    # The next three methods hold a task's states until the shuffle.

    def add(self, keys: Sequence[Any], values: Sequence[Any]) -> None:
        self.buffer.add(keys, self.states(keys, values))

    def fits(self, budget: float) -> bool:
        return self.buffer.fits(budget)

    def drain(self) -> Iterator[Columns]:
        return self.buffer.drain()

    def _combine_groups(self, groups: Iterable[tuple[Any, Any]]) -> Columns:
        keys: list[Any] = []
        states: list[Any] = []
        for key, group in groups:
            fewer = self.combine(group)
            keys += [key] * len(fewer)
            states += fewer
        return keys, states
