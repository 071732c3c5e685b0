"""Digests of functions and items, by which a checkpoint knows them.

A digest covers the code, and every value that the code can reach by name, also in the caller's
modules. It leaves out what differs between two runs of one program or of one notebook cell. It says
nothing of how things travel, so checkpoints outlive changes to that.
"""

from __future__ import annotations

import hashlib
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from sshmr.errors import UsageError
from sshmr.job.pickling import classes, modules, pickler
from sshmr.job.pickling.sources import behaviour
from sshmr.worker.unpickling.randomness import global_generators


def fingerprint(thing: object, digest_of: Callable[[Any], str] | None = None) -> str:
    """`digest_of` stands in for the caller's classes and functions, which many items may use."""
    digest = hashlib.sha256()
    try:
        _Describer(SimpleNamespace(write=digest.update), digest_of).describe(thing)
    except RecursionError:
        raise UsageError(
            "a function or an item is nested too deeply, or has a set that leads back to itself",
            next="give it a flatter form, such as a table of ids",
        ) from None
    return digest.hexdigest()


class _Describer(pickle.Pickler):
    """Writes each object as a list of its parts. What it writes is never loaded."""

    def __init__(self, file: Any, digest_of: Callable[[Any], str] | None) -> None:
        super().__init__(file, 5)
        self._digest_of = digest_of
        self._reach = modules.Reach()
        self._classes: list[type] = []

    def describe(self, thing: object) -> None:
        self.dump(thing)
        done: set[object] = set()
        while reached := {key: value for key, value in self._reachable() if key not in done}:
            done.update(reached)
            self.dump(list(reached.values()))

    def _reachable(self) -> Iterator[tuple[object, object]]:
        self._reach.follow_imports()
        for name, module in sorted(self._reach.modules.items()):
            for attribute, value in (
                self._reach.attributes(module) if modules.travels(module) else ()
            ):
                yield (name, attribute), (name, attribute, value)
        if "__subclasses__" in self._reach.names:
            for kind in self._classes:
                yield kind, classes.own_subclasses(kind)

    def persistent_id(self, thing: Any) -> object:
        if type(thing) is str:  # or it would matter which equal strings are one object
            return thing.encode("utf-8", "surrogatepass")
        if type(thing) in (set, frozenset):  # their order changes with the hash seed
            return type(thing), sorted(thing, key=lambda member: fingerprint(member, _name_of))
        return None

    def reducer_override(self, thing: Any) -> Any:
        return NotImplemented if thing is list else (list, (), None, iter(self._parts(thing)))

    def _parts(self, thing: Any) -> list[object]:
        if isinstance(thing, ModuleType):
            self._reach.modules.setdefault(thing.__name__, thing)
            return [thing.__name__]
        if type(thing) is CodeType:
            return [repr(behaviour(thing))]
        if type(thing) is CellType:
            with suppress(ValueError):  # a variable that has no value yet
                return [thing.cell_contents]
        if is_class := isinstance(thing, type):
            self._classes.append(thing)
        if not is_class and type(thing) is not FunctionType:
            return _object_parts(thing)
        if not pickler.is_own_definition(thing):
            return [_name_of(thing)]
        if self._digest_of:
            return [self._digest_of(thing)]
        if is_class:
            _, skeleton, state, *_ = classes.reduce_class(thing, "")
            return [*skeleton, *state, classes.hints_of(thing), classes.registrations(thing)]
        return self._function_parts(thing)

    def _function_parts(self, function: FunctionType) -> list[object]:
        names, attributes = function.__globals__, vars(function)
        if names.get("__name__") == "functools" and "registry" in attributes:
            return [attributes["registry"]]  # of singledispatch, which also keeps a cache
        used = self._reach.note_code(function.__code__, names.get("__package__"))
        home = sys.modules.get(names.get("__name__", ""))
        is_installed = home and vars(home) is names and not modules.is_own(home)
        values = {name: names[name] for name in used if name in names and not is_installed}
        defaults = function.__defaults__, function.__kwdefaults__
        code = _name_of(function), function.__code__, classes.hints_of(function)
        return [*code, values, function.__closure__, defaults, attributes]


def _name_of(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def _object_parts(thing: Any) -> list[object]:
    kind = type(thing)
    if any(thing is generator for generator in global_generators().values()):
        return [kind]  # each host has its own
    try:
        reducer = cloudpickle.Pickler.dispatch_table.get(kind, lambda _: thing.__reduce_ex__(5))
        reduced = pickler.reduce_portably(thing) or reducer(thing)
    except Exception:  # what cannot be pickled never reaches a task
        return [kind]
    if isinstance(reduced, str):
        return [kind, reduced, *(getattr(thing, n, None) for n in ("__module__", "__wrapped__"))]
    maker, *parts = reduced
    is_ours = str(getattr(maker, "__module__", "")).startswith(("sshmr.", "cloudpickle."))
    parts[2:4] = [list(items or ()) for items in parts[2:4]]
    return [kind, None if is_ours else maker, *parts[:4]]
