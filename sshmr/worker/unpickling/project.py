"""Imports the caller's own modules, and lays the caller's values over them.

A host that sees the caller's very files, as this machine does, uses them in place. Any other
unpacks a copy, in which each file has its old path under one new root. `paths` leads there.
"""

from __future__ import annotations

import functools
import hashlib
import os
import pickle
import sys
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module, machinery
from importlib.util import spec_from_file_location
from types import SimpleNamespace
from typing import Any, Iterable

from sshmr.worker.errors import Refusal
from sshmr.worker.inputs.listing import Identities
from sshmr.worker.packages.imports import CachingLoader
from sshmr.worker.runtime.workspace import remove_tree
from sshmr.worker.unpickling import patching
from sshmr.worker.unpickling.paths import CallersFiles, LeftBehind, ProjectLayout, read_at
from sshmr.worker.unpickling.randomness import global_generators, source_of_randomness

MACHINE = f"{sys.platform} {os.uname().machine}"
_NO_PROJECT = ProjectLayout({}, {}, {}, [], "", [], False, "", [])
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_AT_START = frozenset(sys.modules) | {"__main__"}  # the package imports this before any job's code


def stamps(paths: Iterable[str]) -> dict[str, str]:
    """A folder's stamp stays when its contents change."""
    found, identities = {}, functools.lru_cache(Identities)
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            if os.path.isdir(path):
                status = os.stat_result((*status[:6], 0, 0, 0, 0))
            found[path] = f"{identities().of(os.path.realpath(path), status)} {status.st_mtime_ns}"
    return found


class Importer:
    """Finds the modules of the job that this process has loaded last."""

    layout = _NO_PROJECT
    root = ""  # of the copy, and empty where the files are used in place
    kept: dict[int, tuple[Any, Any]]  # by id: a caller's value, and its equal here

    def leave(self, modules: Iterable[str] = ()) -> None:
        """Forgets the last job's modules, and the host's namesakes of the next one's."""
        if tops := {name.partition(".")[0] for name in (*self.layout.modules, *modules)}:
            for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
                del sys.modules[name]
        self.layout, self.root, self.kept = _NO_PROJECT._replace(modules={}), "", {}
        patching.files = None

    def enter(self, layout: ProjectLayout, archive: str, left_behind: LeftBehind) -> None:
        """Finds the caller's files, and imports the modules that the caller has loaded."""
        self.leave(layout.modules)
        self.layout, sys.argv[:] = layout, layout.argv
        others = {path for path, _ in layout.stamps.items() - stamps(layout.stamps).items()}
        # On this machine, which is sent no archive, `_check` refuses a module that was edited.
        if others and (os.path.exists(archive) or not all(map(os.path.isfile, others))):
            self.root = _unpacked(os.path.realpath(archive), left_behind)
            sys.path += filter(os.path.isdir, (self.root + path for path in layout.search_path))
        patching.install()
        patching.files = CallersFiles(layout, self.root, left_behind)
        for name, is_needed in layout.imports.items():
            with suppress(() if is_needed else ModuleNotFoundError):  # type: ignore[arg-type]
                import_module(name)
        for generator in global_generators().values():
            generator.seed()  # a top level or an earlier job may have given all slots one seed

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self.layout.modules:
            return None
        file, folders = self.layout.modules[name]
        spec: Any = machinery.ModuleSpec(name, None)
        if file:
            self._check(name, file)
            spec = spec_from_file_location(name, self.root + file)
            if self.root and file.endswith(".py"):
                spec.loader, spec.origin = CachingLoader(name, spec.origin), file
                spec.loader.folder = self.root
        spec.submodule_search_locations = [self.root + folder for folder in folders] or None
        return spec

    def _check(self, name: str, file: str) -> None:
        fits = "." + os.path.basename(file).partition(".")[2] in machinery.EXTENSION_SUFFIXES
        if file.endswith(".so") and not (fits and self.layout.machine == MACHINE):
            raise Refusal(
                f"the module {name} is compiled for another Python or platform than the host's",
                file=file,
                next="set python in the inventory, or leave out hosts of another kind",
            )
        stamp = self.layout.stamps.get(file)
        if stamp and not self.root and stamps([file]) != {file: stamp}:
            raise Refusal(f"{file} has changed since the job began", next="start the job anew")

    def own_version(self, value: Any) -> Any:
        """The `persistent_load` of a job's code: what stands for the caller's value here."""
        return self.kept.get(id(value), (value, value))[1]


def _find_no_spec(name: str, path: object = None, target: object = None) -> None:
    """The last finder, which tells a module that stayed with the caller from a missing package."""
    for folder in importer.layout.search_path if patching.files and not path else ():
        if patching.files and f"{name}.py" in patching.files.left_behind.get(folder, ()):
            raise Refusal(
                f"your module {name} did not travel to the hosts, since the code does not use it",
                next=f"write `import {name}` in the function",
            )


sys.meta_path.insert(0, importer := Importer())
sys.meta_path.append(SimpleNamespace(find_spec=_find_no_spec))


def overlay(owner: Any, name: str, value: Any) -> None:
    """Sets an attribute of a module, class or function, unless it is equal already.

    Then it stays, since other objects here may hold it, as a default holds a sentinel.
    """
    own = getattr(owner, name) if name.startswith("__") else vars(owner).get(name, importer)
    is_twin = id(value) not in importer.kept and type(own) is type(value)
    if is_twin and type(own) is ContextVar:
        with suppress(LookupError):
            own.set(value.get())
    if is_twin and (type(own) is ContextVar or _digest(own) == _digest(value)):
        importer.kept[id(value)] = importer.kept[id(own)] = value, own
    elif own is not value:
        setattr(owner, name, value)


class _Comparer(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if source_of_randomness(thing):
            raise TypeError("only the caller's generators are seeded for each task")
        return NotImplemented


def _digest(value: object) -> object:
    """Equal to no other where the value cannot be compared."""
    digest = hashlib.sha256()
    pickler = _Comparer(SimpleNamespace(write=digest.update), 5)
    pickler.fast = True  # or it would matter which equal parts are one object
    with suppress(Exception):
        pickler.dump(value)
        return digest.digest()
    return object()


def _unpacked(archive: str, folders: Iterable[str]) -> str:
    """Several slots may do this at once. The first to finish makes the copy."""
    root = os.path.join(os.path.dirname(os.path.dirname(archive)), "project")
    if os.path.exists(archive) and not os.path.exists(root):
        import zipfile

        os.mkdir(draft := f"{root}-{os.urandom(4).hex()}")
        with zipfile.ZipFile(archive) as members:
            for member in members.infolist()[::-1]:  # a folder after its contents
                if not member.comment:
                    os.symlink(members.read(member), f"{draft}/{member.filename}")
                    continue
                path, changed = members.extract(member, draft), int(member.comment)
                os.chmod(path, member.external_attr >> 16 & 0o100 | 0o600)
                os.utime(path, ns=(changed, changed))
        with suppress(OSError):
            os.rename(draft, root)
        remove_tree(draft)
    for folder in folders:
        os.makedirs(root + folder, exist_ok=True)
    return root


class LoadedFiles:
    """The code and data that a job has read in this process, on which its checkpoint depends."""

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
