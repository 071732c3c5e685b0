"""Imports the caller's own modules, and lays the caller's values over them.

A host that sees the caller's very files, as this machine does, uses them in place. Any other
unpacks a copy, in which each file has its old path under one new root.
"""

from __future__ import annotations

import functools
import hashlib
import os
import pickle
import sys
from contextlib import suppress
from importlib import import_module, machinery
from importlib.util import spec_from_file_location
from types import SimpleNamespace
from typing import Any, Iterable, NamedTuple

from sshmr.worker.errors import Refusal
from sshmr.worker.inputs.identity import Identities
from sshmr.worker.packages.imports import CachingLoader
from sshmr.worker.runtime.workspace import remove_tree
from sshmr.worker.unpickling.randomness import global_generators, source_of_randomness

MAX_BYTES, MAX_FILES = 256 << 20, 10_000


class ProjectLayout(NamedTuple):
    """All its paths are the caller's."""

    modules: dict[str, tuple[str | None, list[str]]]  # each one's file, and a package's folders
    imports: dict[str, bool]  # those that the caller has loaded, and whether the job needs each
    stamps: dict[str, str]  # of some files, by which a host tells whether it sees the very same
    search_path: list[str]
    held: dict[str, str]  # the paths among the values, each with the file or folder that it needs
    too_large: list[str]  # what was left out for that reason
    machine: str


_NO_PROJECT = ProjectLayout({}, {}, {}, [], {}, [], "")


def stamps(paths: Iterable[str]) -> dict[str, str]:
    found, identities = {}, functools.lru_cache(Identities)
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            found[path] = f"{identities().of(os.path.realpath(path), status)} {status.st_mtime_ns}"
    return found


def machine() -> str:
    return f"{sys.platform} {os.uname().machine}"


class Importer:
    """Finds the modules of the job that this process has loaded last."""

    layout = _NO_PROJECT
    root = ""  # of the copy, and empty where the files are used in place
    kept: dict[int, tuple[Any, Any]]  # by id: a caller's value, and its equal here

    def enter(self, layout: ProjectLayout = _NO_PROJECT, archive: str = "") -> None:
        """Forgets the modules of the job before, and imports these."""
        tops = {name.partition(".")[0] for name in (*self.layout.modules, *layout.modules)}
        for name in (
            [name for name in sys.modules if name.partition(".")[0] in tops] if tops else ()
        ):
            del sys.modules[name]
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        self.layout, self.root, self.kept = layout._replace(modules={**layout.modules}), "", {}
        if stamps(layout.stamps) != layout.stamps:
            self.root = _unpacked(os.path.realpath(archive)) if os.path.exists(archive) else ""
            self._check_size()
            sys.path += filter(os.path.isdir, (self.root + path for path in layout.search_path))
            if layout.held and self.root:
                _refuse_writes()
        for name, is_needed in layout.imports.items():
            with suppress(() if is_needed else ModuleNotFoundError):  # type: ignore[arg-type]
                import_module(name)
        for generator in global_generators().values() if layout.imports else ():
            generator.seed()  # a top level may have given all slots one seed

    def _check_size(self) -> None:
        for path in self.layout.too_large:
            if (self.root and os.path.exists(self.root + path)) or not os.path.exists(path):
                raise Refusal(
                    f"the job's code uses {path}, and the folders that it uses have more than "
                    f"{MAX_BYTES >> 20} MiB or {MAX_FILES:,} files",
                    next="name what the tasks need with file=, and only that will travel",
                )

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self.layout.modules:
            return None
        file, folders = self.layout.modules[name]
        spec: Any = machinery.ModuleSpec(name, None)
        if file:
            self._check(name, file)
            spec = spec_from_file_location(name, self.root + file)
            if self.root and file.endswith(".py"):
                spec.loader = CachingLoader(name, spec.origin)
                spec.loader.folder = self.root
        spec.submodule_search_locations = [self.root + folder for folder in folders] or None
        return spec

    def _check(self, name: str, file: str) -> None:
        fits = os.path.basename(file).partition(".")[2] in (
            suffix[1:] for suffix in machinery.EXTENSION_SUFFIXES
        )
        if file.endswith(".so") and not (fits and self.layout.machine == machine()):
            raise Refusal(
                f"the module {name} is compiled for another Python or platform than the host's",
                file=file,
                next="set python in the inventory, or leave out hosts of another kind",
            )
        stamp = self.layout.stamps.get(file)
        if stamp and not self.root and stamps([file]) != {file: stamp}:
            raise Refusal(f"{file} has changed since the job began", next="start the job anew")

    def localize(self, value: Any) -> Any:
        """The `persistent_load` of a job's code: what stands for the caller's value here."""
        if id(value) in self.kept:
            return self.kept[id(value)][1]
        target = isinstance(value, (str, os.PathLike)) and self.layout.held.get(str(value))
        if self.root and target and os.path.exists(self.root + target):
            return type(value)(self.root + str(value))
        return value


importer = Importer()


def overlay(owner: Any, name: str, value: Any) -> None:
    """Sets an attribute of a module, class or function, unless it is equal already.

    Then it stays, since other objects here may hold it, as a default holds a sentinel.
    """
    own = getattr(owner, name) if name.startswith("__") else vars(owner).get(name, importer)
    if (
        id(value) not in importer.kept
        and type(own) is type(value)
        and _digest(own) == _digest(value)
    ):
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


def _unpacked(archive: str) -> str:
    """Several slots may do this at once. The first to finish makes the copy."""
    root = os.path.join(os.path.dirname(os.path.dirname(archive)), "project")
    if not os.path.exists(root):
        import zipfile

        os.mkdir(draft := f"{root}-{os.urandom(4).hex()}")
        with zipfile.ZipFile(archive) as members:
            for member in members.infolist():
                os.chmod(members.extract(member, draft), member.external_attr >> 16 & 0o100 | 0o600)
        with suppress(OSError):
            os.rename(draft, root)
        remove_tree(draft)
    return root


@functools.lru_cache(None)
def _refuse_writes() -> None:
    """What a task wrote into the copy would be lost with it, and meanwhile seen by other jobs."""

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and importer.root and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            path = str(arguments[0])
            if path.startswith(importer.root) and "__pycache__" not in path:
                raise PermissionError(
                    f"this host has only a copy of {path[len(importer.root) :]}, which is "
                    "discarded: return the contents, or write to a path outside the project"
                )

    sys.addaudithook(check)
