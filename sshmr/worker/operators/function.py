"""A Python function as a mapper, combiner or reducer."""

from __future__ import annotations

import reprlib
from itertools import chain, starmap
from operator import length_hint
from typing import Any, Callable, Iterable, Iterator

from sshmr.worker import jobapi
from sshmr.worker.errors import Failure, Refusal
from sshmr.worker.operators.batches import IMMUTABLE, check_pair, is_pair, snapshot
from sshmr.worker.operators.groups import GroupedBlock, group_text, join_groups, read_once
from sshmr.worker.operators.records import CurrentKey, Pair, Pairs, Records, Text, as_pairs
from sshmr.worker.runtime.context import Context
from sshmr.worker.tracebacks import user_failure

_GENERATOR_FLAG = 0x20  # inspect.CO_GENERATOR, from a module that is slow to import


class FunctionOperator:
    yields_pairs = True

    def __init__(self, context: Context, role: str, function: jobapi.Function) -> None:
        self.context = context
        self.role = role  # "mapper", "combiner" or "reducer"
        self.code = getattr(function, "__code__", None)

        def returning(key: Any, value: Any) -> Any:
            result = function(key, value)
            return result if type(result) is list else _series(role, key, result)

        yields = getattr(self.code, "co_flags", 0) & _GENERATOR_FLAG
        self._call: Callable[[Any, Any], Any] = function if yields else returning

    def map(self, records: Records) -> Pairs:
        pairs, _, _, role = as_pairs(records)
        if role:  # whose pairs nothing has checked yet
            pairs = (p if type(p) is tuple and len(p) == 2 else check_pair(role, p) for p in pairs)
        return self._call_on_each(pairs)

    def reduce_text(self, text: Text) -> Pairs:
        return self.reduce(group_text(text))

    def reduce(self, blocks: Iterator[GroupedBlock]) -> Pairs:
        groups = join_groups(self.context, blocks, current := CurrentKey())
        pairs = self._call_on_each((key, read_once(values)) for key, values in groups)
        return pairs._replace(current_key=current)

    def _call_on_each(self, arguments: Iterable[Pair]) -> Pairs:
        """Returns all that the function yields, with no Python frame before the consumer."""
        end = iter([()])  # is taken once the arguments have run out

        def check_end() -> Iterator[Iterable[Pair]]:
            # The iterators in C take a function's own StopIteration for the end of the input.
            if length_hint(end):
                raise Failure(f"the {self.role} raised StopIteration", hint="next() found no item")
            yield from ()

        calls = starmap(self._call, chain(arguments, chain.from_iterable(end)))
        return Pairs(chain.from_iterable(chain(calls, check_end())), unchecked=self.role)

    def combine(self, groups: Iterable[tuple[Any, Iterable[Any]]]) -> tuple[list[Any], list[Any]]:
        """Calls the function on each group, and returns the keys and values that it yields."""
        keys, results = [], []
        try:
            for key, values in groups:
                for pair in self._call(key, read_once(values)):
                    if type(pair) is not tuple or len(pair) != 2:
                        check_pair(self.role, pair)
                    same, value = pair
                    if same is not key and same != key:
                        raise changed_key(same)
                    keys.append(key)
                    results.append(value if type(value) in IMMUTABLE else snapshot(value))
        except Exception as error:
            raise user_failure(error, {}, self.role) from None
        return keys, results


def changed_key(new: object) -> Refusal:
    change = f"{reprlib.repr(new)} was not in its input"
    fix = "a combiner may run any number of times, so it must keep keys as they are"
    return Refusal("the combiner changed a key", key=change, next=fix)


def _series(role: str, key: Any, result: Any) -> Any:
    """Returns a function's result as a series of pairs. A bare pair or value is refused."""
    if result is None:
        return ()
    if isinstance(result, dict):
        raise Refusal(f"the {role} returned a dict", next="return its .items()")
    is_two = type(result) is tuple and len(result) == 2
    is_one_pair = is_two and (result[0] is key or not all(map(is_pair, result)))
    if is_one_pair or isinstance(result, (int, float, str, bytes)):
        fix = "write `yield key, value`, or return a list of such pairs, or None"
        raise Refusal(f"the {role} returned {reprlib.repr(result)}", next=fix)
    return result
