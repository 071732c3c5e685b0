"""Finds the files of code that a task has loaded, on which the results in a checkpoint depend."""

from __future__ import annotations

import functools
import os
import sys
from importlib.machinery import SourceFileLoader
from typing import Any

from sshmr.worker.unpickling.project import importer

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_AT_START = frozenset(sys.modules) | {"__main__"}  # the package imports this before any job's code
_read_at: dict[str, int] = {}  # for each source, its time of change when it was last loaded


@functools.lru_cache(None)
def _watch_loads() -> None:
    """Also sees what `importlib` loads from a path, and never enters in `sys.modules`."""
    get_code = SourceFileLoader.get_code

    def noting(loader: SourceFileLoader, name: str) -> Any:
        _read_at[os.path.abspath(loader.path)] = _changed_at(loader.path)
        return get_code(loader, name)

    SourceFileLoader.get_code = noting  # type: ignore[method-assign,assignment]


def _changed_at(path: str) -> int:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else 0


class LoadedFiles:
    """One job's account in one process."""

    def __init__(self, *shipped: str) -> None:
        """Files under the `shipped` prefixes came with the job, and are in its key."""
        _watch_loads()
        self._shipped = tuple(map(os.path.realpath, shipped))
        self._modules = _AT_START
        self._told: set[str] = set()
        for path in _read_at.keys() - self._module_files():  # of the jobs before
            del _read_at[path]
        self._modules = _AT_START

    def take_new(self) -> dict[str, bool]:
        """The files since the last call, by the caller's names, and whether each is as loaded."""
        new = (self._module_files() | _read_at.keys()) - self._told
        self._told |= new
        return {
            name: path not in _read_at or _read_at[path] == _changed_at(path)
            for path, name in sorted((path, path.replace(importer.root, "", 1)) for path in new)
            if ("-packages" in name or not name.startswith(_STANDARD_LIBRARY))
            and not os.path.realpath(name).startswith(self._shipped)
        }

    def _module_files(self) -> set[str]:
        names = frozenset(sys.modules) - self._modules
        self._modules |= names
        modules = (sys.modules.get(name) for name in names if not name.startswith("sshmr."))
        files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
        return {os.path.abspath(file) for file in files if isinstance(file, str)}
