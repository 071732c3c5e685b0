"""Finds the statements at the script's top level that change the settings of a package.

A spawned process runs the whole top level. A host runs only these, since the rest may be slow,
secret, or the job itself.
"""

import ast
import functools
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from sshmr.job.pickling.function_source import parse
from sshmr.job.pickling.modules import is_guard, is_own

# The rest of the standard library is about this process, or is in `unpickling.settings`.
STANDARD = {"calendar", "codecs", "copyreg", "csv", "json", "mimetypes", "socket", "sqlite3", "ssl"}
_NOT_PACKAGES = {"sshmr", *sys.stdlib_module_names} - STANDARD
_SETTER = r"set(_\w+|\w{4,})?|update|use|rc|configure|(register|add_|enable|disable)\w*|\w+_limit"
_OWNER = r"(\w+(context\(\))?\.)*"
_SETTING = re.compile(rf"{_OWNER}((?!\w*(seed|start_method))({_SETTER})\(|\w+(\[.*\])? \S?= )")


class SettingStatement(NamedTuple):
    package: str
    text: str  # after the imports that it needs
    values: dict[str, object]  # of its other names


def statements_so_far() -> Iterator[SettingStatement]:
    script = vars(sys.modules["__main__"])
    imports: list[tuple[str, str, str]] = []  # a name, its package, and the line that binds it
    frames = (pair for top in sys._current_frames().values() for pair in traceback.walk_stack(top))
    tops = (n for f, n in frames if f.f_globals is script and f.f_code.co_name == "<module>")
    body = _top_level(script.get("__file__") or "")
    for node, condition in _steps(body, min(tops, default=sys.maxsize), "True"):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            home, name = getattr(node, "module", None), alias.name.partition(".")[0]
            package = (home or name).partition(".")[0]
            if package in sys.modules.keys() - _NOT_PACKAGES and not is_own(sys.modules[package]):
                line = f"from {home} " * bool(home) + f"import {ast.unparse(alias)}\n"
                imports.append((alias.asname or name, package, line))
        if _SETTING.match(code := ast.unparse(node)) and not re.match(r"\w+ ", code):
            text, packages = f"if {condition}: {code}", {name: top for name, top, _ in imports}
            if package := packages.get(re.split(r"\W", code)[0], ""):
                names = {one.id for one in ast.walk(parse(text)) if isinstance(one, ast.Name)}
                text = "".join(line for name, _, line in imports if name in names) + text
                others = sorted(names.intersection(script).difference(packages))
                yield SettingStatement(package, text, {name: script[name] for name in others})


@functools.cache
def _top_level(path: str) -> list[ast.stmt]:
    with suppress(SyntaxError, ValueError):  # it is being edited
        return parse("".join(linecache.getlines(path))).body
    return []


def _steps(body: list[ast.stmt], end: int, condition: str) -> Iterator[tuple[ast.stmt, str]]:
    """The statements above the line `end`, each with the condition under which it runs."""
    for node in (node for node in body if node.lineno < end and not is_guard(node)):
        if isinstance(node, ast.If):
            yield from _steps(node.body, end, f"{condition} and ({ast.unparse(node.test)})")
            yield from _steps(node.orelse, end, f"{condition} and not ({ast.unparse(node.test)})")
        elif isinstance(node, ast.Try):
            yield from _steps(node.body, end, condition)
        elif not hasattr(node, "body"):
            yield node, condition
