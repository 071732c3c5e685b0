"""Tells the caller's own modules, which travel with a job, from those that hosts import."""

from __future__ import annotations

import dis
import functools
import glob
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

# Code with one of these names may reach any attribute of a module.
_REFLECTION = {"getattr", "hasattr", "vars", "dir", "eval", "__dict__", "getmembers", "attrgetter"}


def is_own(module: ModuleType | None) -> bool:
    names = getattr(module, "__dict__", {})
    if names.get("__name__") == "__main__":
        return True
    path = names.get("__file__") or next(iter(names.get("__path__") or ()), None)
    return isinstance(path, str) and _is_own_path(str(names.get("__name__")), path)


@functools.cache
def _is_own_path(name: str, path: str) -> bool:
    """`path` is a module's file, or the folder of a package without __init__.py."""
    top = name.partition(".")[0]
    if top == "sshmr" or not (path.endswith(".py") or os.path.isdir(path)):
        return False
    place = Path(os.path.abspath(path))
    if {"site-packages", "dist-packages"} & set(place.parts):
        return False
    if place.is_relative_to(sysconfig.get_path("stdlib")):
        return False
    # pip install --target leaves its records beside the packages.
    root = next((p.parent for p in (place, *place.parents) if p.stem == top), place.parent)
    return not glob.glob("*.dist-info", root_dir=root)


def find_own_module(name: str) -> ModuleSpec | None:
    """Finds a module of the caller's that has not been loaded, and runs none of its code."""
    if name.partition(".")[0] in sys.builtin_module_names:
        return None
    folders = None
    if package := name.rpartition(".")[0]:
        parent = find_own_module(package)
        folders = parent.submodule_search_locations if parent else None
        if not folders:
            return None
    if not (spec := PathFinder.find_spec(name.rpartition(".")[2], folders)):
        return None
    path = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return spec if _is_own_path(name, path) else None


class Mentions(NamedTuple):
    """The names in a piece of code and in all that it defines."""

    globals: list[str]
    names: set[str]  # of any kind: globals, attributes, and strings that could be either
    imports: list[str]  # with leading dots where they are relative


@functools.lru_cache(4096)
def mentions(code: CodeType) -> Mentions:
    found = Mentions([], set(code.co_names), [])
    recent: list[Any] = [None, None]  # the arguments of the last two instructions
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if instruction.opname.endswith("_GLOBAL") or instruction.opname == "LOAD_NAME":
            found.globals.append(value)
        elif instruction.opname == "IMPORT_NAME":
            level, members = recent
            module = "." * (level or 0) + value
            joint = "." if value else ""
            found.imports.extend([module, *(module + joint + name for name in members or ())])
        if instruction.opname != "EXTENDED_ARG":
            recent = [recent[1], value]
    for constant in code.co_consts:
        if isinstance(constant, str) and constant.isidentifier():
            found.names.add(constant)
        elif isinstance(constant, CodeType):
            inner = mentions(constant)
            found.globals.extend(inner.globals)
            found.names.update(inner.names)
            found.imports.extend(inner.imports)
    return found


def imported_modules(imports: list[str], package: str | None) -> Iterator[str]:
    """The full name of each module that the imports may load, after those of its packages."""
    for name in imports:
        try:
            parts = resolve_name(name, package).split(".")
        except ImportError:  # the code will fail in the same way if it comes to that line
            continue
        yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


class Reach:
    """What the code seen so far can get at by name."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # all that the code mentions
        self.imports: dict[str, bool] = {}  # and whether each has been followed
        self.modules: dict[str, ModuleType] = {}  # those that the code holds or imports

    def note_code(self, code: CodeType, package: str | None) -> list[str]:
        """Returns the globals that the code uses."""
        found = mentions(code)
        self.names |= found.names
        for name in imported_modules(found.imports, package):
            self.imports.setdefault(name, False)
        return found.globals

    def follow_imports(self) -> list[ModuleType | tuple[str, str, bytes]]:
        """The caller's modules among the new imports: loaded, or as name, path and source."""
        found = []
        while pending := [name for name, followed in self.imports.items() if not followed]:
            self.imports.update(dict.fromkeys(pending, True))
            found += [module for module in map(self._follow, pending) if module]
        return found

    def _follow(self, name: str) -> ModuleType | tuple[str, str, bytes] | None:
        if module := sys.modules.get(name):
            return self.modules.setdefault(name, module) if is_own(module) else None
        if not (spec := find_own_module(name)):
            return None
        source = Path(spec.origin).read_bytes() if spec.origin else b""
        path = spec.origin or os.path.join(name, "__init__.py")
        package = name if spec.submodule_search_locations else name.rpartition(".")[0]
        with suppress(SyntaxError):  # the host reports it, if the import is reached
            self.note_code(compile(source, path, "exec", dont_inherit=True), package)
        return name, path, source

    def attributes(self, module: ModuleType) -> list[tuple[str, Any]]:
        """The names and values in the module that the code may use."""
        is_open = travels(module) and module.__name__ != "__main__"
        everything = is_open and not self.names.isdisjoint(_REFLECTION)
        items = list(vars(module).items())
        return [(n, v) for n, v in items if n in self.names or (everything and n[:2] != "__")]


def travels(module: ModuleType) -> bool:
    """Whether a host could not import it."""
    return is_own(module) or module.__name__ not in sys.modules
