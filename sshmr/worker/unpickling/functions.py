"""Rebuilds a function: from its bytecode under the caller's Python, and otherwise from source."""

from __future__ import annotations
import __future__

import functools
import linecache
import marshal
import sys
import threading
from contextvars import ContextVar
from importlib.util import MAGIC_NUMBER
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Dict, NamedTuple, Sequence, cast

from sshmr.worker.errors import Refusal
from sshmr.worker.unpickling.namespaces import set_globals

Values = Dict[str, object]  # by name
_USE_THE_SAME_PYTHON = "set python in the inventory to a Python {}, or define it in {}"


class FunctionSource(NamedTuple):
    lines: str  # the definition, at its place in the line
    first_line: int
    span: tuple[int, int] | None  # of a lambda within the lines, in bytes
    enclosing_class: str | None  # decides what private names such as __x mean
    lazy_annotations: bool


def compile_function(
    source: FunctionSource, path: str, free_names: Sequence[str], imported: Sequence[str] = ()
) -> CodeType:
    """Compiles the definition inside a function whose parameters are its free variables.

    `imported` names modules, whose methods Python calls with other bytecode.
    """
    import ast

    node: Any
    if source.span:
        text = " " * source.span[0] + source.lines.encode()[slice(*source.span)].decode()
        statement = ast.parse(f"(\n{text})").body[0]
        node, declaration = statement.value, "pass"  # type: ignore[attr-defined]
    else:
        indented = source.lines[0].isspace()
        node = ast.parse(("if 1:\n" if indented else "\n") + source.lines).body[0]
        statement = node = node.body[0] if indented else node
        declaration = "pass" if node.name in free_names else f"global {node.name}"
    ast.increment_lineno(node, source.first_line - 2)
    # The defaults travel as values. A lambda among them would be taken for the function.
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)

    outer = f"def __outer__({', '.join(free_names)}): {declaration}\n"
    if source.enclosing_class:
        outer = f"class {source.enclosing_class}:\n {outer}"
    module = ast.parse(outer + "".join(f"import {name}\n" for name in imported))
    scope: Any = module.body[0]
    (scope.body[0] if source.enclosing_class else scope).body.append(statement)
    flags = __future__.annotations.compiler_flag if source.lazy_annotations else 0
    code: CodeType = compile(module, path, "exec", flags, dont_inherit=True)
    for _ in range(3 if source.enclosing_class else 2):
        code = [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]
    return code


def load_bytecode(
    python: tuple[str, bytes],
    bytecode: bytes,
    name: str,
    path: str,
    free_names: Sequence[str],
    source: FunctionSource | None,
) -> CodeType:
    """`python` is the caller's version and the magic number of its bytecode."""
    version, magic = python
    if source:
        _show_in_tracebacks(source, path)
    if magic == MAGIC_NUMBER:
        return cast(CodeType, marshal.loads(bytecode))
    own = "{}.{}".format(*sys.version_info)
    heading = f"the function {name} from Python {version} cannot run under Python {own}"
    if source is None:
        raise Refusal(
            f"{heading}, because its source was not found",
            cause=f"{path} is no file or notebook cell, or was edited after it was loaded",
            next=_USE_THE_SAME_PYTHON.format(version, "a script, a module or a notebook cell"),
        )
    try:
        return compile_function(source, path, free_names)
    except SyntaxError as error:
        raise Refusal(
            f"{heading}: {error.msg}",
            code=(error.text or "").strip(),
            next=_USE_THE_SAME_PYTHON.format(version, "syntax that every host knows"),
        ) from None


def _show_in_tracebacks(source: FunctionSource, path: str) -> None:
    entry: Any = linecache.cache.get(path, ())
    lines = entry[2] if len(entry) == 4 else []
    own = [line + "\n" for line in source.lines.split("\n")[:-1]]
    start = source.first_line - 1
    lines += ["\n"] * (start + len(own) - len(lines))
    lines[start : start + len(own)] = own
    linecache.cache[path] = 0, None, lines, path  # with no time, it is never checked against a file


def make_cell() -> CellType:
    return CellType()


def make_lock(reentrant: bool) -> object:
    return threading.RLock() if reentrant else threading.Lock()


def make_cached(function: FunctionType, options: dict[str, Any]) -> object:
    return functools.lru_cache(**options)(function)


def fill_cache(cached: Any, entries: list[tuple[Any, Any, Any]]) -> None:
    """A cache takes a value only from its function, so that has other code for a moment."""
    function, echo = cached.__wrapped__, (lambda *_, _value, **__: _value).__code__
    own = function.__code__, function.__kwdefaults__
    function.__code__ = echo.replace(co_freevars=own[0].co_freevars)
    cached.cache_clear()
    for arguments, keywords, value in entries:
        function.__kwdefaults__ = {"_value": value}
        cached(*arguments, **keywords)
    function.__code__, function.__kwdefaults__ = own


def make_variable(name: str, defaults: list[Any], values: list[Any]) -> ContextVar[Any]:
    variable = ContextVar(name, default=defaults[0]) if defaults else ContextVar(name)
    for value in values:
        variable.set(value)
    return variable


def register_overloads(function: Any, overloads: dict[type, Any]) -> None:
    for kind, overload in overloads.items():
        function.register(kind, overload)


def make_function(
    code: CodeType, namespace: ModuleType | Values, cells: dict[str, CellType]
) -> FunctionType:
    names = namespace if isinstance(namespace, dict) else vars(namespace)
    names.setdefault("__builtins__", __builtins__)
    return FunctionType(code, names, closure=tuple(cells[name] for name in code.co_freevars))


def with_closure(function: FunctionType, cells: tuple[CellType, ...]) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__dict__"):
        setattr(copy, name, getattr(function, name))
    return copy


def fill_function(function: FunctionType, state: tuple[Values, Values, Values]) -> None:
    """Comes after `make_function`, since any of these values may refer to the function."""
    global_values, free_values, attributes = state
    set_globals(function.__globals__, global_values)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        if name in free_values:
            cell.cell_contents = free_values[name]
    for name, value in attributes.items():
        setattr(function, name, value)
