"""Gives each task its own random numbers.

Every task starts with a copy of the same generators, and so would draw the same numbers. Each is
therefore seeded anew from its own next number and the task's label, which keeps a seeded job
repeatable.

Code may also copy a generator and never draw from it, as scikit-learn's `clone` does. Every copy
then has the state that the caller gave it. Any way to copy one reads its state, so a captured
generator whose state is read before the first draw goes back to the caller's. If the task draws
from it after that, the numbers would repeat in other tasks, and `check_generators` refuses them.
"""

from __future__ import annotations

import functools
import hashlib
import pickle
import random
import sys
from contextlib import suppress
from typing import Any, Iterable

from sshmr.worker.errors import Refusal


def source_of_randomness(thing: object) -> Any:
    """The Random, RandomState or BitGenerator behind a generator or one of its methods, if any."""
    if type(thing).__name__ in ("method", "builtin_function_or_method"):
        thing = getattr(thing, "__self__", None)
    kind = type(thing)
    if issubclass(kind, random.Random):
        return None if issubclass(kind, random.SystemRandom) else thing
    if numpy := sys.modules.get("numpy.random"):
        if issubclass(kind, numpy.Generator):
            return bits_of(thing)
        if issubclass(kind, (numpy.RandomState, numpy.BitGenerator)):
            return thing
    return None


def bits_of(generator: Any) -> Any:
    """The Random or BitGenerator that makes its numbers."""
    return getattr(generator, "_bit_generator", generator)


def global_generators() -> dict[str, Any]:
    """The generators behind functions such as random.random, by their modules."""
    modules = {name: sys.modules.get(name) for name in ("random", "numpy.random")}
    return {name: module.shuffle.__self__ for name, module in modules.items() if module}


def global_generator(module: str) -> Any:
    __import__(module)
    return global_generators()[module]


def draw(source: Any) -> int:
    if isinstance(source, random.Random):
        return source.getrandbits(128)
    return int.from_bytes(bits_of(source).random_raw(4).astype(">u8").tobytes(), "big")


def fill_random(generator: random.Random, state: tuple[Any, dict[str, object]]) -> None:
    random.Random.setstate(generator, state[0])
    vars(generator).update(state[1])


def state_of(source: Any) -> bytes:
    """Pickled, since the arrays in a state do not compare."""
    return pickle.dumps(source.state if _is_bit_generator(source) else source.__getstate__())


def make_bits(kind: type, state: Any) -> Any:
    """A BitGenerator on which `_Stream` can watch for reads of the state."""
    bits = _watchable(kind)()
    bits.state = state
    return bits


@functools.lru_cache(None)
def _watchable(kind: Any) -> Any:
    def read_state(bits: Any) -> Any:
        vars(bits).get("getstate", object)()
        return kind.state.__get__(bits)

    def reduce(bits: Any) -> Any:  # a copy is an ordinary one, which other processes can load
        (plain := kind()).__setstate__(bits.__getstate__())
        return plain.__reduce__()

    state = property(read_state, kind.state.__set__)
    return type(kind.__name__, (kind,), {"state": state, "__reduce__": reduce})


class _Stream:
    """One generator of the job's code."""

    def __init__(self, source: Any, earlier_jobs: int | None) -> None:
        """Without `earlier_jobs` it is a job file's, and always has the task's own numbers."""
        self._source, self._bits = source, bits_of(source)
        self._callers = None if earlier_jobs is None else self._state()
        self._number = draw(source) + (earlier_jobs or 0)
        self._is_callers = False

    def reseed(self, label: str) -> None:
        source, bits = self._source, self._bits
        seed = int.from_bytes(hashlib.sha256(ascii((self._number, label)).encode()).digest(), "big")
        if isinstance(bits, random.Random):
            bits.seed(seed)
        else:
            bits.__init__(seed)  # in place, since Generators and bound methods refer to it
        if source is not bits:
            source.__init__(bits)  # a RandomState keeps half of each pair of normal numbers
        if self._callers:
            self._seeded, self._is_callers = self._state(), False
            bits.getstate = self._on_read

    def repeats_numbers(self) -> bool:
        return self._is_callers and self._state() != self._callers

    def _on_read(self) -> Any:
        """Stands in for the generator's `getstate`, until its first call."""
        if self._state() == self._seeded and self._callers:
            state, self._is_callers = pickle.loads(self._callers), True
            if _is_bit_generator(self._source):
                self._source.state = state
            else:
                self._source.__setstate__(state)
        return pickle.loads(self._state())

    def _state(self) -> bytes:
        vars(self._bits).pop("getstate", None)
        return state_of(self._source)


def _is_bit_generator(source: Any) -> bool:
    return hasattr(source, "random_raw")


streams: dict[int, _Stream] = {}  # by the id of their bits


def track_generators(things: Iterable[object], earlier_jobs: Iterable[int] = ()) -> None:
    """Has `reseed` cover the generators among these things.

    For those that the caller has captured, `earlier_jobs` counts the jobs that had the same state.
    """
    counts = iter(earlier_jobs)
    for source in filter(None, map(source_of_randomness, things)):
        count = next(counts, None)
        if id(bits_of(source)) not in streams:
            streams[id(bits_of(source))] = _Stream(source, count)


def seed_global(module: str, seed: int) -> None:
    """For a caller that has seeded the generator behind functions such as random.random."""
    with suppress(ImportError):  # then the job does not use it
        (generator := global_generator(module)).seed(seed)
        track_generators([generator])


def reseed(label: str) -> None:
    for stream in streams.values():
        stream.reseed(label)


def check_generators() -> None:
    """For the end of the work that `reseed` began."""
    if streams and any(stream.repeats_numbers() for stream in streams.values()):
        raise Refusal(
            "the function copies a captured random generator and then draws from it, "
            "so its numbers would repeat for other items",
            next="give what is copied a seed of its own, such as random_state=0",
        )
