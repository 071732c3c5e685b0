"""Rebuilds the caller's classes.

What namedtuple, Enum and dataclass generate differs between Pythons, so the host's own versions of
them generate it again. A `token` identifies a class in all the pickles of a job.
"""

from __future__ import annotations

import functools
import types
import typing
from collections import namedtuple
from contextlib import suppress
from typing import Any, Sequence

from sshmr.worker.errors import Refusal
from sshmr.worker.unpickling.namespaces import registry, thaw

_HOOK = "__init_subclass__"
_FrozenHints = typing.Dict[str, typing.Tuple[Any, ...]]  # by name, what `thaw` takes


def make_class(token: str, metaclass: type, name: str, bases: tuple[Any, ...]) -> type:
    """An empty class. The caller's metaclass and `__init_subclass__` do not run a second time."""
    if token in registry.classes:
        return registry.classes[token]
    own = set(registry.classes.values())
    ancestors = {kind for base in types.resolve_bases(bases) for kind in base.__mro__}
    hooks = {kind: vars(kind)[_HOOK] for kind in ancestors & own if _HOOK in vars(kind)}
    create: Any = metaclass
    if metaclass in own:
        installed = next(kind for kind in metaclass.__mro__ if kind not in own)
        create = functools.partial(installed.__new__, metaclass)
    for kind in hooks:
        delattr(kind, _HOOK)
    registry.classes[token] = types.new_class(name, bases, {"metaclass": create})
    for kind, hook in hooks.items():
        setattr(kind, _HOOK, hook)
    return registry.classes[token]


def make_namedtuple(token: str, name: str, fields: Sequence[str], defaults: Sequence[Any]) -> type:
    if token not in registry.classes:
        registry.classes[token] = namedtuple(name, fields, rename=True, defaults=defaults)
    return registry.classes[token]


def make_enum(token: str, name: str, bases: tuple[type, ...], members: dict[str, object]) -> type:
    def declare(namespace: dict[str, object]) -> None:
        for member, value in members.items():  # one by one, as an enum's namespace requires
            namespace[member] = value

    if token not in registry.classes:
        registry.classes[token] = types.new_class(name, bases, exec_body=declare)
    return registry.classes[token]


class ClassState(typing.NamedTuple):
    attributes: dict[str, object]
    member_attributes: dict[str, dict[str, object]]  # of an enum
    fields: dict[str, tuple[Any, dict[str, Any]]]  # of a dataclass: the type and the options
    dataclass_options: dict[str, bool] | None


def fill_class(kind: Any, state: ClassState) -> None:
    if kind in registry.filled:
        return
    registry.filled.add(kind)
    for name, value in state.attributes.items():
        setattr(kind, name, value)
    for member, attributes in state.member_attributes.items():
        vars(kind[member]).update(attributes)
    if state.dataclass_options is not None:
        from dataclasses import dataclass, field

        kind.__annotations__ = {name: hint for name, (hint, _) in state.fields.items()}
        for name, (_, options) in state.fields.items():
            setattr(kind, name, field(**options))
        dataclass(**state.dataclass_options)(kind)


def set_hints(
    thing: Any, texts: dict[str, str], hints: _FrozenHints, named: _FrozenHints, home: Any
) -> None:
    """A hint that this host cannot load stays as its text. `named` is what such texts name."""
    thing.__annotations__ = {**texts, **_thaw_possible(hints)}
    for name, value in _thaw_possible(named).items():
        vars(home).setdefault(name, value)


def _thaw_possible(frozen: _FrozenHints) -> dict[str, object]:
    values = {}
    for name, parts in frozen.items():
        with suppress(ImportError, AttributeError, TypeError, Refusal):
            values[name] = thaw(*parts)
    return values


def order_subclasses(kinds: Sequence[type]) -> None:
    for kind in kinds:
        kind.__bases__ = kind.__bases__  # which makes it the last of their `__subclasses__`


def set_fields(instance: Any, values: Sequence[Any]) -> None:
    """The `__setstate__` of a frozen dataclass with slots."""
    from dataclasses import fields

    for field, value in zip(fields(instance), values):
        object.__setattr__(instance, field.name, value)


def make_alias(origin: Any, arguments: tuple[Any, ...]) -> Any:
    """A hint such as list[int], which Python 3.8 lacks."""
    return types.GenericAlias(origin, arguments) if hasattr(types, "GenericAlias") else origin


def make_reference(text: str) -> Any:
    return typing.ForwardRef(text)


def make_union(arguments: tuple[Any, ...]) -> Any:
    """A hint such as int | None, which Pythons before 3.10 lack."""
    return typing.Union[arguments]
