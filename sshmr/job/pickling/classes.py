"""Takes the caller's classes apart, into what `sshmr.worker.unpickling.classes` rebuilds."""

import abc
import dataclasses
import enum
import functools
import inspect
import re
import sys
from collections import Counter, namedtuple
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, ref

from sshmr.job.pickling.modules import is_own
from sshmr.worker.unpickling import classes

# Python makes these for each class, or they describe its source.
_IMPLIED = {"__dict__", "__weakref__", "_abc_impl", "__orig_bases__", "__parameters__"}
_IMPLIED |= {"__slotnames__", "__firstlineno__", "__static_attributes__", "__type_params__"}
_IMPLIED |= {"__annotate_func__", "__annotations_cache__", "__classdictcell__", "__extra_items__"}
_DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare")
# Only for code with one of these names does a class travel that nothing but a hint refers to.
HINT_READERS = {"__annotations__", "get_annotations", "get_type_hints", "signature", "fields"}
_AS_STRINGS = 4  # annotationlib.Format.STRING

_tokens: WeakKeyDictionary[type, str] = WeakKeyDictionary()
_namesakes: Counter[str] = Counter()


def token_of(kind: type) -> str:
    """Unique in this process, and the same in each run of a program."""
    if kind not in _tokens:
        name = f"{kind.__module__}.{kind.__qualname__}"
        _namesakes[name] += 1
        _tokens[kind] = f"{name} {_namesakes[name]}"
    return _tokens[kind]


def class_of(token: str) -> type | None:
    return next((kind for kind, known in list(_tokens.items()) if known == token), None)


def reduce_class(kind: Any, token: str) -> tuple[Any, ...]:
    attributes = {n: v for n, v in vars(kind).items() if not _is_generated(n, v)}
    attributes["__qualname__"] = kind.__qualname__
    state = classes.ClassState(attributes, {}, {}, None)
    skeleton: tuple[Any, ...]
    if issubclass(kind, enum.Enum):
        makers = getattr(kind, "__new_member__", None), kind._member_type_.__new__
        if any(inspect.isfunction(new) and new.__module__ != "enum" for new in makers):
            raise TypeError(f"the enum {kind.__name__} has a __new__, so it must be in a module")
        members = kind.__members__
        values = {name: member._value_ for name, member in members.items()}
        skeleton = classes.make_enum, (token, kind.__name__, kind.__bases__, values)
        for name, value in list(attributes.items()):
            if name in members or _is_enum_machinery(name, value):
                del attributes[name]
        boundary = vars(kind).get("_boundary_")
        if boundary != getattr(kind.__bases__[-1], "_boundary_", None):
            attributes["_boundary_"] = boundary
        for name, member in members.items():
            own = {n: v for n, v in vars(member).items() if not _is_enum_machinery(n, v)}
            state.member_attributes[name] = own
    elif kind.__bases__ == (tuple,) and "_field_defaults" in attributes:
        defaults = list(kind._field_defaults.values())
        skeleton = classes.make_namedtuple, (token, kind.__name__, kind._fields, defaults)
        for name in vars(namedtuple("Plain", kind._fields, rename=True)):
            is_override = getattr(attributes.get(name), "__globals__", {}).get("__name__")
            if name not in ("__module__", "__doc__") and is_override != kind.__module__:
                attributes.pop(name, None)
    else:
        bases = vars(kind).get("__orig_bases__", kind.__bases__)
        skeleton = classes.make_class, (token, type(kind), kind.__name__, bases)
        if "__dataclass_fields__" in attributes:
            state = _dataclass_state(kind, attributes)
    return *skeleton, state, None, None, classes.fill_class


def hints_of(thing: Any) -> tuple[dict[str, object], dict[str, object]]:
    """The annotations of a class or function, and the types and modules that their text names."""
    try:
        hints = inspect.get_annotations(thing)
    except NameError:  # from Python 3.14 on, they are evaluated only now
        hints = inspect.get_annotations(thing, format=_AS_STRINGS)  # type: ignore[call-arg]
    names = getattr(sys.modules.get(thing.__module__), "__dict__", {})
    text = repr([hint for hint in hints.values() if not isinstance(hint, type)])
    named = {word: names.get(word) for word in re.findall(r"\w+", text)}
    return hints, {
        word: value
        for word, value in named.items()
        if isinstance(value, type | ModuleType) or type(value).__module__ in ("typing", "types")
    }


def registrations(kind: type) -> list[tuple[type, type]]:
    """The calls of `ABC.register` in which it took either part."""
    pairs = [(base(), registered()) for base, registered in _registered(abc.get_cache_token())]
    return sorted(((b, r) for b, r in pairs if b and r and (b is kind or r is kind)), key=repr)


@functools.lru_cache(1)
def _registered(token: object) -> list[tuple[ref[type], ref[type]]]:
    """Python has no list of them, so this asks each class. `token` changes with every new one."""
    found, waiting = set[type](), [object]
    while waiting:
        waiting += (new := set(type.__subclasses__(waiting.pop())) - found)
        found |= new
    bases = [kind for kind in found if isinstance(kind, abc.ABCMeta) and "_abc_impl" in vars(kind)]
    return [(ref(base), kind) for base in bases for kind in abc._get_dump(base)[0]]  # type: ignore[attr-defined]


def own_subclasses(kind: type) -> list[type]:
    """None for a class such as `ABC` or `Exception`, from which unrelated ones derive."""
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return []
    subclasses: list[type] = type.__subclasses__(kind)
    return [sub for sub in subclasses if is_own(sys.modules.get(sub.__module__))]


def _is_generated(name: str, value: object) -> bool:
    """Whether it is implied, a slot, or a method that `typing` gives a Protocol."""
    function = value.__func__ if isinstance(value, classmethod) else value
    is_from_typing = inspect.isfunction(function) and function.__module__ == "typing"
    return name in _IMPLIED or is_from_typing or inspect.ismemberdescriptor(value)


def _is_enum_machinery(name: str, value: object) -> bool:
    if name in ("_missing_", "__module__", "__qualname__", "__doc__"):
        return False
    if name.startswith("__"):
        is_method = inspect.isfunction(value) and value.__module__ != "enum"
        return not is_method or name in ("__new__", "__new_member__")
    return name.startswith("_") and name.endswith("_")


def _dataclass_state(kind: Any, attributes: dict[str, object]) -> classes.ClassState:
    fields = {}
    real = {field.name for field in dataclasses.fields(kind)}
    for name, field in kind.__dataclass_fields__.items():
        if name in real or "InitVar" in str(field.type):  # any other is a ClassVar
            options = {option: getattr(field, option) for option in _FIELD_OPTIONS}
            options = {o: v for o, v in options.items() if v is not dataclasses.MISSING}
            options["metadata"] = dict(field.metadata)
            if field.kw_only is True:
                options["kw_only"] = True
            fields[name] = field.type if name in real else dataclasses.InitVar, options
    others = {name: value for name, value in attributes.items() if name not in fields}
    kept = {n: v for n, v in others.items() if not _is_dataclass_machinery(n, v)}
    if getattr(kept.get("__setstate__"), "__module__", None) == "dataclasses":
        kept["__setstate__"] = classes.set_fields
        del kept["__getstate__"]
    options = {name: getattr(kind.__dataclass_params__, name) for name in _DATACLASS_OPTIONS}
    return classes.ClassState(kept, {}, fields, options)


def _is_dataclass_machinery(name: str, value: Any) -> bool:
    is_named_so = name.startswith("__dataclass_") or name in ("__annotations__", "__replace__")
    if is_named_so or type(value).__module__ == "dataclasses":
        return True
    if not (name.startswith("__") and inspect.isfunction(value)):
        return False
    code = inspect.unwrap(value).__code__
    if hasattr(code, "co_qualname"):
        return bool(code.co_qualname.startswith("__create_fn__"))
    return bool(code.co_filename == "<string>" and code.co_flags & inspect.CO_NESTED)
