"""Stands in for the caller's own modules, which the host does not have."""

from __future__ import annotations

import builtins
import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Sequence

from sshmr.worker.errors import Refusal


class Registry:
    """What the pickles of one job share, so that each module and class exists once."""

    def __init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}
        self.classes: dict[str, type] = {}
        self.filled: set[type] = set()
        self.sources: dict[str, tuple[str, bytes]] = {}  # the path and content of each module
        self.loading_code = False

    def start_job(self) -> None:
        for name in (self.modules.keys() | self.sources.keys()) - {"__main__"}:
            sys.modules.pop(name, None)
        for table in (self.modules, self.classes, self.filled, self.sources):
            table.clear()
        self.loading_code = True

    # The next three methods make this an importer of `sources`.

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        origin = self.sources[name][0]
        is_package = os.path.basename(origin) == "__init__.py"
        spec = ModuleSpec(name, self, origin=origin, is_package=is_package)  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path, source = self.sources[module.__name__]
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))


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
        __package__=name if is_package else package,
        __getattr__=left_behind,
        __dir__=lambda: [*{*names, *vars(module)}],
    )
    # Where the module was also shipped as a file, its data files are beside that copy.
    copies = [os.path.join(folder, *name.split(".")) for folder in sys.path]
    if is_package:
        module.__path__ = list(filter(os.path.isdir, copies))
    if path:
        suffix = "/__init__.py" if is_package else ".py"
        module.__file__ = next((c + suffix for c in copies if os.path.isfile(c + suffix)), path)
    if parent:
        vars(parent).setdefault(last, module)
    return module


def set_globals(namespace: ModuleType | dict[str, Any], values: dict[str, Any]) -> None:
    """Data may have been pickled long before the code, so it replaces no value of the code's."""
    names = namespace if isinstance(namespace, dict) else vars(namespace)
    for name, value in values.items():
        if registry.loading_code or name not in names:
            names[name] = value


def add_source(name: str, path: str, source: bytes) -> None:
    """Makes a module importable that the job's code imports, and the caller had not loaded."""
    registry.sources[name] = path, source
    if registry not in sys.meta_path:
        sys.meta_path.insert(0, registry)


def import_submodule(name: str) -> None:
    """The caller had imported it, and so the job's code may reach it through its package."""
    with suppress(ImportError):  # the code may mean something else by the name
        import_module(name)
