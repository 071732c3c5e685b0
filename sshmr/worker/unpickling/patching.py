"""Patches the libraries that a job's code calls, so that they find the caller's files.

The functions that take a path are replaced with ones that ask `CallersFiles` where it leads.
Compiled code that opens a file by itself is not led there, and so fails to find it. The commonest
such packages have an entry in `_OPENERS`, and a subprocess is lent the files that it names.
"""

from __future__ import annotations

import functools
import glob
import io
import os
import pathlib
import re
import sys
import threading
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Callable, Dict

from sshmr.worker.unpickling.paths import CallersFiles, words_of

_OPENERS = {
    "sqlite3.dbapi2": "connect",
    "sqlite3": "connect",
    "ctypes": "_dlopen",
    "pyarrow.util": "_stringify_path",
    "polars._utils.various": "normalize_filepath",
    "h5py._hl.files": "make_fid",
    "cv2": "imread",
}
_IN_OS = "stat lstat readlink access chdir listdir scandir mkdir open listxattr getxattr"
_BUILT_IN = open, *(getattr(os, name) for name in _IN_OS.split() if hasattr(os, name))
# The first modules mean the host's own files, and the others only search for code.
_PLAIN = re.compile(r"worker\.(inputs|runtime|task\.output_files|task\.environment)")
_SEARCHERS = re.compile(r"importlib.(_bootstrap_)?(external|metadata)|pkg_resources|pkgutil")
# These act for whoever calls them.
_AGENTS = re.compile(r"(os|posixpath|pathlib|collections|string|subprocess|omegaconf|decouple)\b")
_asking = threading.local()
files: CallersFiles | None = None  # of the job that this process has loaded last


class ImportHook:
    """Adapts a module once it is imported, since most jobs never import it."""

    def __init__(self, name: str, adapt: Callable[[ModuleType], object]) -> None:
        self._name, self._adapt = name, adapt
        sys.meta_path.insert(0, self)
        if name in sys.modules:
            adapt(sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                self._adapt(sys.modules[name])

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


def _unled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it with the file functions as they were."""
    _asking.now = True
    try:
        return function(*arguments)
    finally:
        del _asking.now


def _asked_by_job() -> CallersFiles | None:
    """The files, if the job's own code has called the patch. A package needs the real answer."""
    frame = sys._getframe(2)
    while frame.f_back and _AGENTS.match(str(frame.f_globals.get("__name__"))):
        frame = frame.f_back
    if not files or vars(_asking) or not files.concerns("."):
        return None
    spec = frame.f_globals.get("__spec__")  # which a script lacks
    return files if not spec or spec.name in files.modules else None


def _getcwd(original: Callable[[], str]) -> str:
    return _unled(asked.current_folder) if (asked := _asked_by_job()) else original()


class _Variables(Dict[bytes, bytes]):
    """The contents of `os.environ`."""

    def __missing__(self, name: bytes) -> bytes:
        if name != b"mapreduce_job_id" and (asked := _asked_by_job()):
            asked.check_variable(os.fsdecode(name))
        raise KeyError(name)


class _FileFunction:
    """An object, since a class that keeps a built-in function expects it not to be bound."""

    def __init__(self, original: Any) -> None:
        functools.update_wrapper(self, original)
        self._original, self._name = original, original.__name__

    def __reduce__(self) -> str:
        return str(self._name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not arguments and (self._name.endswith("dir") or options.keys() & {"file", "path"}):
            arguments = (options.pop("file" if "file" in options else "path", "."),)
        given = arguments[0] if arguments and options.get("dir_fd") is None else None
        path = os.fsdecode(given) if isinstance(given, (str, bytes, os.PathLike)) else ""
        if not (files and files.concerns(path)) or vars(_asking):
            return self._original(*arguments, **options)
        frame = sys._getframe(1)
        callers = [str(one.f_globals.get("__name__")) for one in (frame, frame.f_back or frame)]
        if any(map(_PLAIN.search, callers)):
            return self._original(*arguments, **options)
        is_guarded = not _SEARCHERS.search(callers[0])
        typed = os.fsencode if isinstance(given, bytes) else os.fspath
        mode = arguments[1] if arguments[1:] else options.get("mode", options.get("flags"))
        if self._name not in ("listdir", "scandir"):
            is_of_link = self._name in ("lstat", "readlink") or options.get("follow_symlinks") == 0
            link = is_of_link and _unled(files.to_link, path)
            place = link or _unled(self._lead, files, path, mode, is_guarded)
            arguments = given if place == path else typed(place), *arguments[1:]
        elif (entries := _unled(files.to_list, path, is_guarded)) is not None:
            if self._name == "listdir":
                return list(map(typed, entries))
            return _unled(_Entries, typed(path), {typed(n): typed(at) for n, at in entries.items()})
        return self._original(*arguments, **options)

    def _lead(self, files: CallersFiles, path: str, mode: Any, is_guarded: bool) -> str:
        is_raw = self._name == "open" and isinstance(mode, int)
        writes = mode & 3 if is_raw else re.fullmatch("[rbt]*[wax+][bt+]*", str(mode))
        if writes or self._name == "mkdir":
            return files.to_write(path) if is_guarded else path
        is_plain = self._name in ("lstat", "readlink")  # or realpath would leave the project
        own = path if is_plain else files.in_task(path, self._name == "chdir")
        place = files.to_read(own, is_guarded)
        # An import may read only the bytecode, but it stats the source.
        if self._name not in ("stat", "lstat", "access") if is_guarded else path.endswith(".py"):
            files.note_read(place)
        if self._original not in _BUILT_IN and os.path.isdir(place):
            files.to_list(path, is_guarded)  # as the package is about to
        return path if is_raw and os.path.isdir(place) else place  # rmtree would empty the folder


class _Entry:
    """An `os.DirEntry` under the path by which its folder was listed."""

    def __init__(self, entry: os.DirEntry[Any], folder: Any) -> None:
        self._entry, self.path = entry, os.path.join(folder, entry.name)

    def __fspath__(self) -> Any:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)


class _Entries(io.RawIOBase):
    """What `os.scandir` returns. The base class makes it an iterator that can be closed."""

    def __init__(self, path: Any, places: dict[Any, Any]) -> None:
        found = (e for at in {*places.values()} for e in os.scandir(at) if places.get(e.name) == at)
        self._left = iter([_Entry(entry, path) for entry in found])

    def __next__(self) -> Any:
        return next(self._left)


@functools.lru_cache(None)
def install() -> None:
    """Also replaces the functions where a module or a class of `pathlib` has kept them."""
    replacements: dict[int, Any] = {id(function): _FileFunction(function) for function in _BUILT_IN}
    replacements[id(os.getcwd)] = functools.partial(_getcwd, os.getcwd)
    os.environ._data = os.environb._data = _Variables(os.environ._data)  # type: ignore[attr-defined]
    for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        able |= {replacements[id(function)] for function in able if id(function) in replacements}
    owners: list[Any] = [module for module in sys.modules.values() if type(module) is ModuleType]
    owners += (k for m in (pathlib, glob) for k in vars(m).values() if isinstance(k, type))
    for owner in owners:
        for name, value in list(vars(owner).items()):
            function = value.__func__ if type(value) is staticmethod else value
            if new := replacements.get(id(function)):
                setattr(owner, name, new)
    for module, name in _OPENERS.items():
        ImportHook(module, functools.partial(_replace, name))
    ImportHook("subprocess", _adapt_subprocess)
    os.system = sys.modules["posix"].system = functools.partial(_system, os.system)  # type: ignore[attr-defined]


def _system(original: Callable[[str], int], command: str) -> int:
    _prepare_command(_asked_by_job(), [command], None, None)
    return original(_lead_word(command))


def _prepare_command(asked: CallersFiles | None, words: Any, folder: Any, variables: Any) -> None:
    if asked and os.path.isdir(folder := folder or "."):
        _unled(asked.check_command, " ".join(map(os.fsdecode, words)), folder)
        if "PATH" in (variables := os.environ if variables is None else variables):
            places = (_unled(asked.to_read, one, False) for one in variables["PATH"].split(":"))
            variables["PATH"] = ":".join(places)


def _replace(name: str, module: ModuleType) -> None:
    if hasattr(module, name):
        setattr(module, name, _FileFunction(getattr(module, name)))


def _adapt_subprocess(subprocess: ModuleType) -> None:
    start = subprocess.Popen._execute_child

    def start_led(process: Any, words: Any, *others: Any) -> Any:
        words = [words] if isinstance(words, (str, bytes, os.PathLike)) else words
        folder = others[4] and _lead_word(others[4])
        variables = others[5] and dict(others[5])
        _prepare_command(_asked_by_job(), words, folder, variables)
        words = list(map(_lead_word, words))
        return start(process, words, *others[:4], folder, variables, *others[6:])

    subprocess.Popen._execute_child = start_led


def _lead_word(word: Any) -> Any:
    """Leads the absolute paths in a command. Any other word may be no path at all, and so stays."""
    text, lead = os.fsdecode(word), _FileFunction(os.fspath)
    for path in words_of(text) if files and files.concerns(".") else ():
        _unled(files.lend, path)  # type: ignore[union-attr]
    if os.path.isabs(text) and os.path.exists(text):
        return lead(text)
    return re.sub(r"(?<![\w./])/[^\s'\";|&<>)]+", lambda path: lead(path[0]), text)
