"""Finds the code and data that a task has read, on which the results in a checkpoint depend."""

from __future__ import annotations

import os
import sys

from sshmr.worker.unpickling.paths import read_at
from sshmr.worker.unpickling.project import importer

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_AT_START = frozenset(sys.modules) | {"__main__"}  # the package imports this before any job's code


class LoadedFiles:
    """One job's account in one process."""

    def __init__(self, *shipped: str) -> None:
        """Files under the `shipped` prefixes came with the job, and are in its key."""
        self._shipped = tuple(map(os.path.realpath, shipped))
        self._modules = _AT_START
        self._told: set[str] = set()
        for path in read_at.keys() - self._module_files():  # of the jobs before
            del read_at[path]
        self._modules = _AT_START

    def take_new(self) -> dict[str, bool]:
        """The files since the last call, by the caller's names, and whether each is as loaded."""
        new = (self._module_files() | read_at.keys()) - self._told
        self._told |= new
        return {
            name: path not in read_at or read_at[path] == os.stat(path).st_mtime_ns
            for path, name in sorted((path, path.replace(importer.root, "", 1)) for path in new)
            if ("-packages" in name or not name.startswith(_STANDARD_LIBRARY))
            and not os.path.realpath(name).startswith(self._shipped)
            and os.path.exists(path)
        }

    def _module_files(self) -> set[str]:
        names = frozenset(sys.modules) - self._modules
        self._modules |= names
        modules = (sys.modules.get(name) for name in names if not name.startswith("sshmr."))
        files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
        return {os.path.abspath(file) for file in files if isinstance(file, str)}
