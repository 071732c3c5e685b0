"""`distinct`: how many different values each key has."""

from __future__ import annotations

from itertools import groupby
from typing import Any, Iterator, Sequence

from sshmr.worker.codec.columns import encode_keys
from sshmr.worker.operators.aggregates.base import Aggregate


class Distinct(Aggregate):
    needs_numbers = False

    def states(self, keys: Sequence[Any], values: Sequence[Any]) -> list[bytes]:
        return encode_keys(values)  # values are the same if they would be one key

    def combine(self, states: list[bytes]) -> list[bytes]:
        return list(dict.fromkeys(states))

    def finish(self, states: Iterator[bytes]) -> int:
        return sum(1 for _ in groupby(states))
