"""Sends what Python knows of a class or function besides its attributes.

That is its annotations, the abstract classes with which it is registered, and its subclasses. They
follow in calls of their own, since each may lead to further classes.
"""

import gc
import graphlib
import inspect
import sys
from abc import ABCMeta
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from sshmr.job.pickling import classes
from sshmr.job.pickling.items import Freezer
from sshmr.job.pickling.pickler import Call, Pickler, is_by_value, is_callers
from sshmr.job.pickling.reach import ATOMS, CACHED_FUNCTION, Reach, holds_secret
from sshmr.worker.unpickling.classes import order_subclasses, set_hints
from sshmr.worker.unpickling.functions import fill_cache
from sshmr.worker.unpickling.project import overlay


class CompletePickler(Pickler):
    def overlays(self, reach: Reach) -> list[Call]:
        """Gives the caller's modules and their definitions the values that they have here.

        A host keeps those that cannot be pickled. Each value comes before its other names.
        """
        self.names |= reach.names
        names = [owner.__name__ for owner in reach.attributes if isinstance(owner, ModuleType)]
        loaded = [sys.modules[name] for name in sorted(names, key=list(sys.modules).index)]
        inner = (o for o in reach.attributes if not (isinstance(o, ModuleType) or is_by_value(o)))
        calls = []
        for owner in [*loaded, *sorted(inner, key=lambda o: (o.__module__, o.__qualname__))]:
            values = {n: v for n, v in vars(owner).items() if n in reach.attributes[owner]}
            if type(owner) is FunctionType:
                defaults = {n: getattr(owner, n) for n in ("__defaults__", "__kwdefaults__")}
                values |= {name: value for name, value in defaults.items() if value}
            calls += [Call(overlay, owner, n, v) for n, v in values.items() if self.can_pickle(v)]
        return calls

    def caches(self, reach: Reach, with_atoms: bool = True) -> Iterator[Call]:
        """Gives the caller's cached functions their results, which it may have changed since."""
        found = (one for one in reach.seen.values() if type(one) is CACHED_FUNCTION)
        own = (one for one in found if type(one.__wrapped__) is FunctionType and is_callers(one))
        for cached in sorted(own, key=lambda one: (one.__module__, one.__qualname__)):
            entries = [e for e in _entries(cached) if with_atoms or type(e[2]) not in ATOMS]
            if entries and self.can_pickle(entries) and not holds_secret(cached.__name__, entries):
                yield Call(fill_cache, cached, entries)

    def further_calls(self, done: set[object]) -> list[Call]:
        calls = super().further_calls(done)
        for thing in [thing for thing in self.definitions if thing not in done]:
            done.add(thing)
            calls += self._completions(thing)
        if "__subclasses__" in self.names:
            calls += self._subclasses(done)
        return calls

    def _completions(self, thing: Any) -> Iterator[Call]:
        hints, named = classes.hints_of(thing)
        if hints:
            home = sys.modules.get(thing.__module__) if named else None
            texts = {name: inspect.formatannotation(hint) for name, hint in hints.items()}
            frozen = self._freeze_each(hints), self._freeze_each(named)
            yield Call(set_hints, thing, texts, *frozen, home and self.module_call(home))
        for pair in classes.registrations(thing) if isinstance(thing, type) else ():
            if self.can_pickle(pair):
                yield Call(ABCMeta.register, *pair)

    def _freeze_each(self, values: dict[str, object]) -> dict[str, tuple[Any, ...]]:
        """One by one, since a hint may name a package or a part of `typing` that a host lacks."""
        frozen, freeze = {}, Freezer().freeze
        for name, value in values.items():
            with suppress(Exception):  # whatever an object's own __reduce__ raises
                hint = freeze(value)
                others = [thing for thing in hint.definitions if thing not in self.met]
                if not others or (self.names & classes.HINT_READERS and self.can_pickle(others)):
                    frozen[name] = tuple(hint)
        return frozen

    def _subclasses(self, done: set[object]) -> Iterator[Call]:
        order: graphlib.TopologicalSorter[type] = graphlib.TopologicalSorter()
        for kind in self.seen_classes:
            subclasses = classes.own_subclasses(kind)
            for index, subclass in enumerate(subclasses):
                order.add(subclass, *subclasses[index - 1 : index])
        if (in_order := tuple(order.static_order())) and in_order not in done:
            done.add(in_order)
            yield Call(order_subclasses, in_order)


def _entries(cached: Any) -> Iterator[tuple[Any, Any, Any]]:
    """The arguments, keywords and result of each call in an `lru_cache`, which hides them."""
    parts = gc.get_referents(cached)
    keys = [part for part in parts if type(part) is dict and part is not vars(cached)][-1]
    mark = [part for part in parts if type(part) is object][-1]  # which precedes the keywords
    for key in [key if type(key) is tuple else (key,) for key in keys]:
        count = next((n for n, part in enumerate(key) if part is mark), len(key))
        pairs = key[count + 1 :]
        if cached.cache_parameters()["typed"]:  # the type of each value follows
            count, pairs = count if pairs else count // 2, pairs[: (len(pairs) - count) // 3 * 2]
        keywords = dict(zip(pairs[::2], pairs[1::2], strict=True))
        yield key[:count], keywords, cached(*key[:count], **keywords)
