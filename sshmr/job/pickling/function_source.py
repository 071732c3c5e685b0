"""Finds the source of a function, so that a host with another Python can compile it."""

import __future__

import ast
import functools
import linecache
import symtable
import sys
import threading
import warnings
from collections import defaultdict
from contextlib import suppress
from types import CodeType
from typing import Any

from sshmr.worker.unpickling.functions import FunctionSource, compile_function

Definition = ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef
_CALLING_FLAGS = 0x2AC  # *args, **kwargs, generator and coroutine
_Definitions = dict[int, list[tuple[Definition, str | None]]]  # by line, with their classes

_parsing = threading.Lock()


def parse(source: str | bytes) -> ast.Module:
    """As `ast.parse`, which in Python 3.11 fails now and then if two threads are in it."""
    with _parsing:
        return ast.parse(source)


def behaviour(code: CodeType) -> tuple[Any, ...]:
    """What decides what the code does, without where it was defined."""
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    names = code.co_names, code.co_varnames, code.co_freevars
    handlers = getattr(code, "co_exceptiontable", b"")
    constants = tuple(map(_constant, code.co_consts))
    return code.co_code, handlers, code.co_flags & _CALLING_FLAGS, counts, names, constants


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return behaviour(value)
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if isinstance(value, str):
        return repr(value.rpartition("<locals>.")[2])  # an inner function's or class's name
    return repr(value)


@functools.lru_cache(4096)
def find_source(code: CodeType, path: str) -> FunctionSource | None:
    """Only source that compiles to this very code counts.

    That tells the lambdas of one line apart, and never takes a file's later edits for the function.
    The code's path is an argument because equal code may come from two files.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python gave them when it first compiled the code
        lines, definitions, modules = _parse(_text_of(code))
        for node, enclosing_class in definitions.get(code.co_firstlineno, ()):
            source = _cut_out(lines, node, enclosing_class, code)
            # pytest compiles its own version of each assert statement.
            is_test = "@pytest_ar" in code.co_names and getattr(node, "name", 0) == code.co_name
            # A notebook compiles each statement alone, and so sees no imports.
            for imported in (modules, ()):
                with suppress(SyntaxError):
                    found = compile_function(source, path, code.co_freevars, imported)
                    if behaviour(found) == behaviour(code) or is_test:
                        return source
    return None


def _text_of(code: CodeType) -> str:
    if code.co_filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    lines = linecache.getlines(code.co_filename)
    if not lines and hasattr(linecache, "_getlines_from_code"):  # the prompt, from Python 3.13 on
        lines = linecache._getlines_from_code(code)
    return "".join(lines)


@functools.lru_cache(64)
def _parse(text: str) -> tuple[list[str], _Definitions, list[str]]:
    """The lines, the definitions and the names that are imported."""
    try:
        tree = parse(text)
    except (SyntaxError, ValueError):
        return [], {}, []
    definitions = defaultdict(list)
    pending: list[tuple[ast.AST, str | None]] = [(tree, None)]
    while pending:
        node, enclosing_class = pending.pop()
        if isinstance(node, Definition):
            first = [*getattr(node, "decorator_list", ()), node][0]
            definitions[first.lineno].append((node, enclosing_class))
        inner = node.name if isinstance(node, ast.ClassDef) else enclosing_class
        pending += [(child, inner) for child in ast.iter_child_nodes(node)]
    symbols = symtable.symtable(text, "", "exec").get_symbols()
    imported = [symbol.get_name() for symbol in symbols if symbol.is_imported()]
    return [line + "\n" for line in text.split("\n")], definitions, imported


def _cut_out(
    lines: list[str], node: Definition, enclosing_class: str | None, code: CodeType
) -> FunctionSource:
    """Keeps nothing else of its lines, on which a password may stand."""
    own = [line.encode() for line in lines[node.lineno - 1 : node.end_lineno]]
    own[-1] = own[-1][: node.end_col_offset]
    text = b"".join(own)
    span = (node.col_offset, len(text)) if isinstance(node, ast.Lambda) else None
    text = b" " * node.col_offset + text[node.col_offset :] if span else text
    lazy = bool(code.co_flags & __future__.annotations.compiler_flag)
    return FunctionSource(text.decode() + "\n", node.lineno, span, enclosing_class, lazy)
