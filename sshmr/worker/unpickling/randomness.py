"""Gives each task its own random numbers.

Every task starts with a copy of the same generators, and so would draw the same numbers. Each is
therefore seeded anew from its own next number and the task's label, which keeps a seeded job
repeatable.
"""

from __future__ import annotations

import hashlib
import random
import sys
from typing import Any, Iterable

_seeds: dict[int, tuple[Any, int]] = {}  # by id: a generator, and a number that it drew


def source_of_randomness(thing: object) -> Any:
    """The Random or numpy BitGenerator behind a generator or one of its methods, if any."""
    if type(thing).__name__ in ("method", "builtin_function_or_method"):
        thing = getattr(thing, "__self__", None)
    kind = type(thing)
    if issubclass(kind, random.Random):
        return None if issubclass(kind, random.SystemRandom) else thing
    if numpy := sys.modules.get("numpy.random"):
        if issubclass(kind, (numpy.Generator, numpy.RandomState)):
            return thing._bit_generator  # type: ignore[attr-defined]
        if issubclass(kind, numpy.BitGenerator):
            return thing
    return None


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
    return int.from_bytes(source.random_raw(4).astype(">u8").tobytes(), "big")


def track_generators(things: Iterable[object]) -> None:
    """Has `reseed` cover the generators among these things."""
    for source in filter(None, map(source_of_randomness, things)):
        if id(source) not in _seeds:
            _seeds[id(source)] = source, draw(source)


def forget_generators() -> None:
    _seeds.clear()


def reseed(label: str) -> None:
    for source, drawn in _seeds.values():
        seed = int.from_bytes(hashlib.sha256(ascii((drawn, label)).encode()).digest(), "big")
        if isinstance(source, random.Random):
            source.seed(seed)
        else:
            source.__init__(seed)  # in place, since Generators and bound methods refer to it
