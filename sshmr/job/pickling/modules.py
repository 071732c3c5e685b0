"""Tells three kinds of module apart, and finds what a piece of code names.

A *script* travels by value. The caller's other modules are *imported* on the hosts from a copy of
their files. Whatever is installed, the hosts must have.
"""

import ast
import dis
import functools
import glob
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple
from zipimport import zipimporter

from sshmr.errors import UsageError
from sshmr.job.pickling.function_source import behaviour, parse

_IMPORTERS = {"import_module", "__import__", "find_spec", "run_module"}
_IMPORTERS |= {"resolve_name", "iter_modules", "walk_packages"}
_TAKE_NAMES = {"IMPORT_NAME", "CALL_KW", "CALL_FUNCTION_KW"}  # in a tuple, which is no text
_PADDING = {"EXTENDED_ARG", "PUSH_NULL", "PRECALL"}
_SETTER = r"set(_\w+|\w{4,})?|update|insert|append|configure|(register|add_|enable|init_|use_)\w*"
_OWNER = r"(\w|\.|\[[^][]*\]|(context|registry)\(\))*?"
# A statement that sets something. It captures the first name, and a call's first argument.
_SETTING = re.compile(rf"(?=(\w+)){_OWNER}(\b({_SETTER})\((?P<first>\w*)|(\.\w+|\[.*\]) \S?= )")
# What `unpickling.settings` and the seeds carry, and what changes only speed or messages.
_HARMLESS = re.compile(
    r"seterr|set_printoptions|set_config|set_default_dtype|jax_enable_x64|mp\.(dps|prec)|seed"
    r"|context\(\)\.precision|rcParams(\.update|\[.*\] = )|set_cmap|^sns\.|^seaborn\."
    r"|threads|start_method|benchmark|verbos|logg|display\b|chained_assignment|progress",
    re.IGNORECASE,
)


def is_own(module: ModuleType | None) -> bool:
    names = getattr(module, "__dict__", {})
    path = names.get("__file__") or next(iter(names.get("__path__") or ()), None)
    name = str(names.get("__name__"))
    return name == "__main__" or (isinstance(path, str) and is_own_path(name, path))


def is_script(module: ModuleType) -> bool:
    """Whether importing it on a host would not give this module, or would start the job again."""
    if module.__name__ == "__main__" or module.__name__ not in sys.modules:
        return True
    spec, is_test = vars(module).get("__spec__"), "@pytest_ar" in vars(module)
    has_no_file = not spec or isinstance(spec.loader, zipimporter)
    return is_own(module) and (has_no_file or is_test or getattr(spec, "_initializing", False))


def is_imported(module: ModuleType | None) -> bool:
    return module is not None and is_own(module) and not is_script(module)


@functools.cache
def is_own_path(name: str, path: str) -> bool:
    """`path` is a module's file, or the folder of a package without __init__.py."""
    top = name.partition(".")[0]
    if top == "sshmr" or not (path.endswith((".py", ".so")) or os.path.isdir(path)):
        return False
    place = Path(os.path.abspath(path))
    is_installed = {"site-packages", "dist-packages"} & set(place.parts)
    if is_installed or place.is_relative_to(sysconfig.get_path("stdlib")):
        return False
    # pip install --target leaves its records beside the packages.
    root = next((p.parent for p in (place, *place.parents) if p.stem == top), place.parent)
    return not glob.glob("*.dist-info", root_dir=root)


def find_own_module(name: str) -> ModuleSpec | None:
    """Finds a module that hosts would import from the caller's files, and runs none of its code."""
    if name in sys.modules:
        return sys.modules[name].__spec__ if is_imported(sys.modules[name]) else None
    package, _, last = name.rpartition(".")
    if not package:
        spec = find_spec(name)
    else:
        folders = getattr(find_own_module(package), "submodule_search_locations", None)
        spec = PathFinder.find_spec(last, list(folders)) if folders else None
    path = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    return spec if path and path != script_path() and is_own_path(name, path) else None


def package_of(thing: object) -> str:
    """Empty unless the thing is a module, class or function."""
    home = thing.__module__ if isinstance(thing, type | FunctionType) else ""
    return str(thing.__name__ if isinstance(thing, ModuleType) else home).partition(".")[0]


def script_path() -> str:
    """In a notebook or at the prompt, a name in the current folder."""
    return os.path.abspath(getattr(sys.modules["__main__"], "__file__", None) or "-")


def with_effects() -> Iterator[str]:
    """The script's modules whose top level changes something else, such as a package's settings."""
    script, folder = vars(sys.modules["__main__"]), os.path.dirname(script_path()) + os.sep
    for name, module in list(sys.modules.items()):
        path = str(getattr(module, "__dict__", {}).get("__file__"))
        is_the_scripts = path.startswith(folder) or name.partition(".")[0] in script
        if is_the_scripts and is_imported(module) and read_module(path).effects:
            yield name


def refuse_lost_settings(packages: set[str]) -> None:
    """A spawned process would run the script's top level, and make these. A task does not."""
    script = vars(sys.modules["__main__"])
    for node in read_module(script_path()).effects if packages else ():
        if (found := _SETTING.match(text := ast.unparse(node))) and not _HARMLESS.search(text):
            package = package_of(script.get(found[1]))
            # A call such as nx.set_node_attributes(graph) changes an object, which travels.
            if package in packages - {package_of(type(script.get(found["first"])))}:
                raise UsageError(
                    f"line {node.lineno} of the script changes {package}, which tasks would miss",
                    next="move it to a module that the script imports, or under its __main__ test",
                )


class Mentions(NamedTuple):
    """The names in a piece of code and in all that it defines."""

    globals: list[str]
    names: set[str]  # of any kind: globals, attributes, and strings that could be either
    strings: set[str]
    imports: list[str]  # with leading dots where relative, and "*" for one by a computed name


@functools.lru_cache(4096)
def mentions(code: CodeType) -> Mentions:
    found = Mentions([], set(code.co_names), set(), [])
    steps: list[Any] = [s for s in dis.get_instructions(code) if s.opname not in _PADDING]
    for index, step in enumerate(steps):
        value = step.argval
        if step.opname.endswith("_GLOBAL") or step.opname == "LOAD_NAME":
            found.globals.append(value)
        if step.opname == "IMPORT_NAME":
            level, members = (before.argval for before in steps[index - 2 : index])
            module = "." * (level or 0) + value
            joint = "." if value else ""
            found.imports.extend([module, *(module + joint + name for name in members or ())])
        elif step.opname == "LOAD_CONST" and steps[index + 1].opname not in _TAKE_NAMES:
            parts = value if isinstance(value, tuple | frozenset) else [value]
            found.strings.update(part for part in parts if type(part) is str)
        elif step.opname.startswith("LOAD") and type(value) is str and value in _IMPORTERS:
            argument, call = [*steps[index + 1 : index + 3], step][:2]
            is_literal = argument.opname == "LOAD_CONST" and call.opname.startswith("CALL")
            found.imports.append(str(argument.argval) if is_literal else "*")
    for constant in code.co_consts:
        if isinstance(constant, str) and constant.isidentifier():
            found.names.add(constant)
        elif isinstance(constant, CodeType):
            inner = mentions(constant)
            found.globals.extend(inner.globals)
            found.names.update(inner.names)
            found.strings.update(inner.strings)
            found.imports.extend(inner.imports)
    return found


def imported_modules(imports: list[str], package: str | None) -> Iterator[str]:
    """The full name of each module that the imports may load, after those of its packages."""
    for name in imports:
        with suppress(ImportError):  # the code will fail in the same way if it comes to that line
            parts = resolve_name(name, package).split(".")
            yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


class ModuleSource(NamedTuple):
    mentions: Mentions
    effects: list[ast.stmt]  # the calls and stores by which its top level may change other things
    behaviours: set[str]  # of its functions


def read_module(path: str | None) -> ModuleSource:
    with suppress(OSError, SyntaxError, ValueError):  # the host reports it, if it imports the file
        if path and not path.endswith(".so"):
            return _read_source(Path(path).read_bytes())
    return _read_source(b"")


@functools.lru_cache(4096)
def _read_source(source: bytes) -> ModuleSource:
    code = compile(tree := parse(source), "", "exec", dont_inherit=True)
    return ModuleSource(mentions(code), _effects(tree), set(_behaviours(code)))


def _behaviours(code: CodeType) -> Iterator[str]:
    for inner in (one for one in code.co_consts if isinstance(one, CodeType)):
        yield from (repr(behaviour(inner)), *_behaviours(inner))


def refuse_edited(function: FunctionType) -> None:
    """A host would import the file as it is now, and not the function that the caller has."""
    path, spec = function.__code__.co_filename, function.__globals__.get("__spec__")
    is_from_file = spec and type(spec.loader) is SourceFileLoader and spec.origin == path
    if is_from_file and repr(behaviour(function.__code__)) not in read_module(path).behaviours:
        message = f"{function.__name__} in {path} has been edited since it was imported"
        raise UsageError(message, next="reload the module, or start Python again")


def _effects(node: ast.AST) -> list[ast.stmt]:
    is_guard = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
    if is_guard or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return []
    if isinstance(node, ast.Expr | ast.Assign | ast.AugAssign | ast.AnnAssign):
        parts = (part for part in ast.walk(node) if isinstance(part, ast.Attribute | ast.Subscript))
        is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        return [node] if is_call or any(type(part.ctx) is ast.Store for part in parts) else []
    return [effect for child in ast.iter_child_nodes(node) for effect in _effects(child)]
