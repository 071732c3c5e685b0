"""Sends what Python knows of a class or function besides its attributes.

That is its annotations, the abstract classes with which it is registered, and its subclasses. They
follow in calls of their own, since each may lead to further classes.
"""

from __future__ import annotations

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
from sshmr.job.pickling.pickler import Call, Pickler, is_by_value
from sshmr.job.pickling.reach import Reach
from sshmr.worker.unpickling.classes import order_subclasses, set_hints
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
                values |= {
                    n: v for n in ("__defaults__", "__kwdefaults__") if (v := getattr(owner, n))
                }
            calls += [Call(overlay, owner, n, v) for n, v in values.items() if self.can_pickle(v)]
        return calls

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
