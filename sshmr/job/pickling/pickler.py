"""Pickles functions, classes and data so that any host can load them.

cloudpickle sends bytecode, which binds a job to one version of Python. This pickler keeps its
handling of Python's built-in types, and replaces that of the functions, classes and modules that a
host cannot import. The pickles call `sshmr.worker.unpickling`.
"""

import functools
import marshal
import random
import sys
import threading
import types
import typing
from contextlib import suppress
from contextvars import Context, ContextVar
from importlib import import_module
from importlib.util import MAGIC_NUMBER
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from sshmr.job.pickling import modules
from sshmr.job.pickling.classes import reduce_class, token_of
from sshmr.job.pickling.function_source import behaviour, find_source
from sshmr.job.pickling.reach import CACHED_FUNCTION, value_of
from sshmr.worker.codec import arrays, frames
from sshmr.worker.codec.values import can_ship
from sshmr.worker.errors import Refusal
from sshmr.worker.unpickling import functions, namespaces, randomness
from sshmr.worker.unpickling.classes import make_alias, make_reference, make_union

PROTOCOL = 5
_PYTHON = "{}.{}".format(*sys.version_info), MAGIC_NUMBER
_LOCKS = {type(threading.Lock()): False, type(threading.RLock()): True}  # is it reentrant?
_FUNCTION_ATTRIBUTES = "__name__ __qualname__ __module__ __doc__ __defaults__ __kwdefaults__"
# Objects, by their type's name, that a task takes from its own modules and never gets as a copy.
_TASKS_OWN = {"_Environ": ("os", "environ"), "MPContext": ("mpmath", "mp")}
_TASKS_OWN |= {"RcParams": ("matplotlib", "rcParams"), "Config": ("jax", "config")}
_REDUCERS: dict[type, typing.Callable[[Any], tuple[Any, ...]]] = {
    **dict.fromkeys(_LOCKS, lambda lock: (functions.make_lock, (_LOCKS[type(lock)],))),
    types.CellType: lambda _: (functions.make_cell, ()),
    threading.local: lambda local: (threading.local, (), vars(local) or None),
    random.SystemRandom: lambda _: (random.SystemRandom, (), None),
    functools.cached_property: lambda one: (type(one), (one.func,), {"attrname": one.attrname}),
    types.GenericAlias: lambda hint: (make_alias, (hint.__origin__, hint.__args__)),
    types.UnionType: lambda hint: (make_union, (hint.__args__,)),
    typing.TypeVar: lambda hint: (typing.TypeVar, (hint.__name__,)),
    typing.NewType: lambda hint: (typing.NewType, (hint.__name__, hint.__supertype__)),
}


class Call:
    """Is loaded as the result of the call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    is_for_digest = False  # and so leaves out what differs between two runs of a program

    def __init__(self, file: Any, is_code: bool, buffer_callback: Any = None) -> None:
        super().__init__(file, PROTOCOL, buffer_callback)
        self._is_code = is_code
        self.seen_classes: dict[type, None] = {}
        self.definitions: dict[Any, None] = {}  # the classes and functions that it took apart
        self.met: set[Any] = set()  # the caller's, whether it took them apart or not
        self.generators: list[Any] = []  # the sources of randomness that code has captured
        self.captured: list[tuple[str, Any]] = []  # variables by name, to explain a failure
        self.kinds: set[type] = set()  # of the other objects
        self.names: set[str] = set()  # that its functions mention
        self._modules: dict[str, ModuleType] = {}  # that they hold
        self._namespaces: dict[int, dict[str, object]] = {}

    @property
    def classes(self) -> list[type]:
        """Those whose instances could become a job's values."""
        shippable = filter(can_ship, self.seen_classes)
        return [kind for kind in shippable if not kind.__module__.startswith("sshmr.")]

    def dump_all(self, *things: object) -> None:
        """Pickles the things one after another, and then the calls that complete them."""
        for thing in things:
            self.dump(thing)
        done: set[object] = set()
        while calls := self.further_calls(done):
            self.dump(calls)

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if is_callers(thing):
            self.met.add(thing)
        if issubclass(kind, type):
            return self._reduce_class(thing)
        if issubclass(kind, ModuleType):
            self._modules.setdefault(thing.__name__, thing)
            return self.module_call(thing).__reduce__()
        if kind is FunctionType:
            return self._reduce_function(thing) if is_by_value(thing) else NotImplemented
        if kind is CodeType:
            return self._reduce_code(thing)
        if kind is CACHED_FUNCTION and not _is_importable(thing):
            return functions.make_cached, (thing.__wrapped__, thing.cache_parameters())
        self.kinds.add(kind)
        reduced = _reduce_builtin(thing) or _reduce_numeric(thing) or self.reduce_generator(thing)
        return reduced or NotImplemented

    def _reduce_code(self, code: CodeType) -> tuple[Any, ...]:
        if self.is_for_digest:
            return tuple, (repr(behaviour(code)),)
        # After a round trip, the bytes no longer depend on what else refers to the constants.
        bytecode = marshal.dumps(marshal.loads(marshal.dumps(code)))
        place = code.co_name, code.co_filename, code.co_freevars
        return functions.load_bytecode, (_PYTHON, bytecode, *place, find_source(code, place[1]))

    def _reduce_class(self, kind: type) -> Any:
        self.seen_classes[kind] = None
        if _is_built_in(kind):
            return super().reducer_override(kind)
        if not _is_importable(kind):
            self.definitions[kind] = None
            self.captured += [(f"{kind.__name__}.{n}", v) for n, v in vars(kind).items()]
            return reduce_class(kind, "" if self.is_for_digest else token_of(kind))
        # Private modules come and go: Path is in pathlib._local under Python 3.13 alone.
        public = sys.modules.get(kind.__module__.partition("._")[0])
        if "._" in kind.__module__ and getattr(public, kind.__name__, None) is kind:
            return getattr, (public, kind.__name__)
        return NotImplemented

    def module_call(self, module: Any) -> Call:
        name = module.__name__
        if not modules.is_script(module):
            return Call(import_module, name)
        if self.is_for_digest:
            return Call(namespaces.own_module, name, None, None, False, [])
        path, is_package = vars(module).get("__file__"), "__path__" in vars(module)
        attributes = [] if name == "__main__" else sorted(vars(module))
        return Call(namespaces.own_module, name, None, path, is_package, attributes)

    def _reduce_function(self, function: FunctionType) -> tuple[Any, ...]:
        code, names = function.__code__, function.__globals__
        if overloads := _overloads_of(function):
            arguments, register = (overloads[object],), functions.register_overloads
            return functools.singledispatch, arguments, dict(overloads), None, None, register
        self.definitions[function] = None
        home = sys.modules.get(names.get("__name__", ""))
        self.names |= (found := modules.mentions(code)).names
        global_values = {name: names[name] for name in found.globals if name in names}
        namespace: object
        if home and vars(home) is names:
            namespace = self.module_call(home)
            if not modules.is_script(home):
                global_values = {}
        else:
            namespace = self._namespaces.setdefault(id(names), {"__name__": names.get("__name__")})
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        free_values = {}
        for name, cell in cells.items():
            with suppress(ValueError):  # a variable that has no value yet
                free_values[name] = cell.cell_contents

        in_script = names.get("__name__") == "__main__"
        prefix = "" if in_script else f"{names.get('__name__')}."
        self.captured += [(prefix + name, value) for name, value in global_values.items()]
        self.captured += free_values.items()
        # A lock in an object or a module guards a copy, but these are meant to be shared.
        for name, value in (free_values | global_values if in_script else free_values).items():
            if type(value) in _LOCKS:
                raise TypeError(f"{name} is a lock, which tasks cannot share")

        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES.split()}
        state = global_values, free_values, attributes | vars(function)
        skeleton = code, namespace, cells
        return functions.make_function, skeleton, state, None, None, functions.fill_function

    def further_calls(self, done: set[object]) -> list[Call]:
        """Imports the submodules that the code may reach through their packages, as in os.path."""
        calls = []
        for name, module in list(self._modules.items()):
            for attribute, value in list(vars(module).items()):
                full_name = f"{name}.{attribute}"
                is_submodule = value is sys.modules.get(full_name, self)
                if is_submodule and attribute in self.names and full_name not in done:
                    done.add(full_name)
                    self._modules[full_name] = value
                    calls.append(Call(namespaces.import_submodule, full_name))
        return calls

    def can_pickle(self, thing: object) -> bool:
        try:
            Pickler(SimpleNamespace(write=id), self._is_code).dump(thing)
        except Exception:  # whatever an object's own __reduce__ raises
            return False
        return True

    def reduce_generator(self, thing: Any) -> tuple[Any, ...] | None:
        source = randomness.source_of_randomness(thing) if self._is_code else None
        if source is None or callable(thing):  # a method is pickled by way of its generator
            return None
        for module, generator in randomness.global_generators().items():
            if thing is generator:
                return randomness.global_generator, (module,)
        bits = randomness.bits_of(thing)
        if thing is not source:
            return type(thing), (bits,)
        self.generators.append(source)
        if type(source) is random.Random:
            return None
        if isinstance(source, random.Random):  # whose own pickle would lose the attributes
            state = random.Random.getstate(source), vars(source)
            return random.Random.__new__, (type(source),), state, None, None, randomness.fill_random
        # numpy's own pickles do not load under other versions of it.
        if source is bits:
            return randomness.make_bits, (type(bits), bits.state)
        return type(source), (bits,), source.get_state(legacy=False)


def is_callers(thing: Any) -> bool:
    """Whether it is a module, class or function that is not installed."""
    if not isinstance(thing, (ModuleType, type, FunctionType, CACHED_FUNCTION)):
        return False
    home = thing if isinstance(thing, ModuleType) else sys.modules.get(thing.__module__)
    return modules.is_own(home) or is_by_value(thing)


def is_by_value(thing: Any) -> bool:
    """Whether a host could not import the module, class or function."""
    if isinstance(thing, ModuleType):
        return modules.is_script(thing)
    if isinstance(thing, type):
        return not _is_built_in(thing) and not _is_importable(thing)
    is_extensible = _overloads_of(thing) and modules.is_own(sys.modules.get(thing.__module__))
    return bool(is_extensible) or not _is_importable(thing)


def _overloads_of(function: Any) -> Any:
    """Those of a `singledispatch` function, to which any module may have added."""
    is_wrapper = getattr(function, "__globals__", None) is vars(functools)
    return is_wrapper and vars(function).get("registry")


def _is_built_in(kind: type) -> bool:
    return kind.__module__ == "builtins" and not kind.__flags__ & 1 << 9  # no class statement's


def _is_importable(thing: Any) -> bool:
    """Whether a host finds the function or class under its name."""
    found: Any = sys.modules.get(thing.__module__)
    if found is None or modules.is_script(found):
        return False
    for name in thing.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is thing


def _reduce_builtin(thing: Any) -> tuple[Any, ...] | None:
    """For types that pickle refuses, or whose pickles differ between Pythons."""
    kind = type(thing)
    module, name = _TASKS_OWN.get(kind.__name__, ("", ""))
    if name and thing is getattr(sys.modules.get(module), name, None):
        return getattr, (sys.modules[module], name)
    if kind is typing.ForwardRef:
        # From Python 3.14 on, it lives in a module that earlier ones lack.
        return kind if kind.__module__ == "typing" else make_reference, (thing.__forward_arg__,)
    if kind is ContextVar:
        defaults = Context().run(value_of, thing)
        return functions.make_variable, (thing.name, defaults, value_of(thing))
    return _REDUCERS[kind](thing) if kind in _REDUCERS else None


def _reduce_numeric(thing: Any) -> tuple[Any, ...] | None:
    """The pickles of numpy and pandas do not load under older versions, which hosts may have."""
    library = type(thing).__module__.partition(".")[0]
    with suppress(Refusal):  # a type or dtype that only pickle can carry
        if library == "numpy" and arrays.is_by_columns(thing):
            return getattr, (thing.T, "T")
        if library == "numpy" and arrays.is_plain(thing):
            return arrays.from_buffer, arrays.to_buffer(thing)
        if library == "numpy" and type(thing).__name__ in ("ndarray", "void"):
            return arrays.build, (arrays.take_apart(thing),)
        if library == "pandas" and (parts := frames.take_apart(thing)):
            return frames.build, (parts,)
    return None
