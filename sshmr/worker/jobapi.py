"""The names that a job's own code uses, on the coordinator and on hosts alike."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable, Generic, Iterable, NamedTuple, Optional, Tuple, TypeVar, Union
from weakref import WeakKeyDictionary

T = TypeVar("T")
Function = Callable[[Any, Any], Optional[Iterable[Tuple[Any, Any]]]]
Part = Union[Function, str, None]

PARTS = ("mapper", "reducer", "combiner")
AGGREGATES = ("count", "sum", "min", "max", "mean", "distinct")
MAX_REDUCERS = 10_000

counters: dict[str, int] = {}
# A process that holds any of these stays for the slot's next task.
once_results: WeakKeyDictionary[Once[Any], Any] = WeakKeyDictionary()
_once_lock = threading.RLock()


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


class Once(Generic[T]):
    """The result is kept apart from this object, so that it never travels in a pickle."""

    def __init__(self, function: Callable[[], T]) -> None:
        functools.update_wrapper(self, function, ("__module__", "__name__", "__doc__"), ())
        self._function = function

    def __call__(self) -> T:
        if self not in once_results:
            with _once_lock:
                if self not in once_results:
                    once_results[self] = self._function()
        result: T = once_results[self]
        return result


def once(function: Callable[[], T]) -> Callable[[], T]:
    """Makes a function without arguments run once per slot, and not once per task.

    The slot then keeps the job's code loaded, with its variables, until the job ends.
    """
    if not callable(function):
        raise TypeError("sshmr.once decorates a function, as in @sshmr.once")
    code, defaults = getattr(function, "__code__", None), getattr(function, "__defaults__", None)
    is_method = hasattr(function, "__self__")
    if code and code.co_argcount - is_method > len(defaults or ()):
        raise TypeError(f"sshmr.once takes a function without arguments, unlike {code.co_name}")
    return Once(function)
