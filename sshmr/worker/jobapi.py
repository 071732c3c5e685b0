"""The names that a job's own code uses, on the coordinator and on hosts alike."""

from __future__ import annotations

from typing import Any, Callable, Iterable, NamedTuple, Optional, Tuple, Union

Function = Callable[[Any, Any], Optional[Iterable[Tuple[Any, Any]]]]
Part = Union[Function, str, None]

PARTS = ("mapper", "reducer", "combiner")

counters: dict[str, int] = {}
once_results: dict[object, Any] = {}  # a process that holds any stays for the slot's next task


class Step(NamedTuple):
    """One map, shuffle and reduce. Each part is a function, a shell command, or left out.

    The other fields mean what the options of `sshmr run` with the same names mean.
    """

    mapper: Part = None
    reducer: Part = None
    combiner: Part = None
    reducers: int | None = None
    aggregate: str | None = None
    key_fields: int | None = None
    partition_fields: int | None = None
    total_order: bool = False


def count(name: str, n: int = 1) -> None:
    """Adds to a counter of the job. Attempts that fail or lose are not counted."""
    if not (isinstance(name, str) and isinstance(n, int)):
        raise TypeError("sshmr.count takes a string and a whole number")
    counters[name] = counters.get(name, 0) + n
