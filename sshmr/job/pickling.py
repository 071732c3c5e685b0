"""Puts the library's functions and in-memory data into files that a job can ship and read."""

from __future__ import annotations

import itertools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import cloudpickle

from sshmr.errors import UsageError
from sshmr.worker.codec.values import can_ship
from sshmr.worker.jobapi import Step
from sshmr.worker.spec import PICKLED_STEPS

PROTOCOL = 4
BATCH_BYTES = 2 << 20
BATCHES = 256  # enough to share among the cores, even where each item is slow


def _functions(steps: Sequence[Step]) -> list[Any]:
    return [field for step in steps for field in step if callable(field)]


def _is_users_own(module: ModuleType | None) -> bool:
    path = getattr(module, "__file__", None) or ""
    installed = "-packages" in path or path.startswith(sysconfig.get_path("stdlib"))
    return bool(path) and not installed


@contextmanager
def pickling(steps: Sequence[Step]) -> Iterator[None]:
    """Hosts lack the user's own modules, so what those define travels by value."""
    names = {getattr(getattr(f, "func", f), "__module__", "") for f in _functions(steps)}
    names -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    modules = [sys.modules[name] for name in names if _is_users_own(sys.modules.get(name))]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Adds to `classes` those whose instances could become a job's values."""

    def __init__(self, file: BinaryIO, classes: list[type]) -> None:
        super().__init__(file, PROTOCOL)
        self._classes = classes

    def reducer_override(self, thing: object) -> Any:
        if isinstance(thing, type) and can_ship(thing) and thing not in self._classes:
            self._classes.append(thing)
        return super().reducer_override(thing)

    def send(self, thing: object, what: str) -> None:
        try:
            self.dump(thing)
        except Exception as error:  # whatever an object's own __reduce__ raises
            raise UsageError(
                f"{what} cannot be sent to a worker: {error}",
                next="open files, sockets and locks inside the function that uses them",
            ) from None


def _stamps() -> bytes:
    """Loading ignores this tail. It makes an edit to any of the user's modules a change of code."""
    modules = [module for module in list(sys.modules.values()) if _is_users_own(module)]
    paths = {path for module in modules if os.path.isfile(path := module.__file__ or "")}
    ours = os.path.dirname(os.path.dirname(__file__)) + os.sep
    return ascii(
        [(p, os.stat(p).st_mtime_ns) for p in sorted(paths) if not p.startswith(ours)]
    ).encode()


def store_steps(folder: Path, steps: Sequence[Step], classes: list[type]) -> dict[str, Any]:
    """Returns the options of a job that runs these steps. `classes` starts with the data's."""
    with open(script := folder / PICKLED_STEPS, "xb") as file:
        pickler = _Pickler(file, classes)
        pickler.send(list(steps), "a function")
        pickler.send(tuple(classes), "a class")
        file.write(_stamps())
    return {
        "script": script,
        "python_version": sys.version_info[:2] if _functions(steps) or classes else None,
        "python_path": [os.path.abspath(path) for path in sys.path],
    }


def support_files() -> list[str]:
    """What a host needs to load the pickles."""
    return [os.path.dirname(cloudpickle.__file__)]


def store_data(folder: Path, data: Mapping[Any, Any] | Iterable[Any], classes: list[type]) -> None:
    """Writes the pairs as files of pickles, at least one."""
    pairs = iter(data.items() if isinstance(data, Mapping) else enumerate(data))
    folder.mkdir()
    for number in itertools.count():
        most = len(data) // BATCHES + 1 if isinstance(data, Sized) else 2 ** min(number // 32, 20)
        with open(folder / f"{number:08}", "xb") as batch:
            for pair in itertools.islice(pairs, most):
                _Pickler(batch, classes).send(pair, "an item of the input")
                if batch.tell() > BATCH_BYTES:
                    break
            if not batch.tell():
                return
