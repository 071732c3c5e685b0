"""Stands in for the caller's script, which travels by value, and gives items its definitions."""

from __future__ import annotations

import builtins
import os
import pickle
import sys
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module
from types import ModuleType
from typing import Any, Sequence

from sshmr.worker.errors import Refusal
from sshmr.worker.unpickling.project import importer

_definitions: ContextVar[Sequence[Any]] = ContextVar("definitions")


class Registry:
    """What the pickles of one job share, so that each module and class exists once."""

    def __init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}
        self.classes: dict[str, type] = {}
        self.filled: set[type] = set()
        self.loading_code = False

    def start_job(self) -> None:
        for name in self.modules.keys() - {"__main__"}:
            sys.modules.pop(name, None)
        self.modules, self.classes, self.filled = {}, {}, set()
        self.loading_code = True


registry = Registry()


def own_module(
    name: str, parent: ModuleType | None, path: str | None, is_package: bool, names: Sequence[str]
) -> ModuleType:
    """An empty module, which later gets the attributes that the job's code uses.

    `names` is all that the original has, so that the use of any other one is an error.
    """
    if name in registry.modules:
        return registry.modules[name]

    def left_behind(attribute: str) -> Any:
        if attribute not in names or attribute.startswith("__"):
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        raise Refusal(
            f"{name}.{attribute} did not travel with the job: "
            "it cannot be pickled, or the job's code does not name it",
            next="name it in the function, and open files and connections where they are used",
        )

    module = registry.modules[name] = sys.modules[name] = ModuleType(name)
    package, _, last = name.rpartition(".")
    vars(module).update(
        __builtins__=builtins,
        __file__=path,
        __package__=name if is_package else package,
        __getattr__=left_behind,
        __dir__=lambda: [*{*names, *vars(module)}],
    )
    if is_package:  # only in the pickles of earlier releases, as is a parent
        module.__path__ = [os.path.join(folder, *name.split(".")) for folder in sys.path]
    if parent:
        vars(parent).setdefault(last, module)
    return module


def set_globals(namespace: ModuleType | dict[str, object], values: dict[str, object]) -> None:
    """Data may have been pickled long before the code, so it replaces no value of the code's."""
    names = namespace if isinstance(namespace, dict) else vars(namespace)
    for name, value in values.items():
        if registry.loading_code or name not in names:
            names[name] = value


def add_source(name: str, path: str, source: bytes) -> None:
    """Makes a module importable. Only the pickles of earlier releases call this."""
    os.makedirs(folder := os.path.join(os.environ["TMPDIR"], name), exist_ok=True)
    with open(copy := os.path.join(folder, os.path.basename(path)), "wb") as file:
        file.write(source)
    importer.layout.modules[name] = copy, [folder] * path.endswith("__init__.py")


def import_submodule(name: str) -> None:
    """The caller had imported it, and so the job's code may reach it through its package."""
    with suppress(ImportError):  # the code may mean something else by the name
        import_module(name)


def thaw(chunks: Sequence[bytes], buffers: Sequence[bytes], definitions: Sequence[Any]) -> Any:
    """Loads a copy of its own from the parts of a `sshmr.job.pickling.items.Frozen`."""
    _definitions.set(definitions)
    own = (bytearray(one) if type(one) is bytes else one for one in buffers)
    return pickle.loads(b"".join(chunks), buffers=own)


def definition(index: int) -> Any:
    """A class, function or module to which the pickle refers."""
    return _definitions.get()[index]
