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
from typing import Any

import cloudpickle

from sshmr.errors import UsageError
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


def _dumps(thing: object, what: str) -> bytes:
    try:
        data: bytes = cloudpickle.dumps(thing, PROTOCOL)
    except Exception as error:  # whatever an object's own __reduce__ raises
        raise UsageError(
            f"{what} cannot be sent to a worker: {error}",
            next="open files, sockets and locks inside the function that uses them",
        ) from None
    return data


def _stamps() -> bytes:
    """Loading ignores this tail. It makes an edit to any of the user's modules a change of code."""
    modules = [module for module in list(sys.modules.values()) if _is_users_own(module)]
    paths = {path for module in modules if os.path.isfile(path := module.__file__ or "")}
    ours = os.path.dirname(__file__) + os.sep
    return ascii(
        [(p, os.stat(p).st_mtime_ns) for p in sorted(paths) if not p.startswith(ours)]
    ).encode()


def store_steps(folder: Path, steps: Sequence[Step]) -> dict[str, Any]:
    """Returns the options of a job that runs these steps."""
    (script := folder / PICKLED_STEPS).write_bytes(_dumps(list(steps), "a function") + _stamps())
    return {
        "script": script,
        "python_version": sys.version_info[:2] if _functions(steps) else None,
        "python_path": [os.path.abspath(path) for path in sys.path],
    }


def support_files() -> list[str]:
    """What a host needs to load the pickles."""
    return [os.path.dirname(cloudpickle.__file__)]


def store_data(folder: Path, data: Mapping[Any, Any] | Iterable[Any]) -> None:
    """Writes the pairs as files of pickles, at least one."""
    pairs = iter(data.items() if isinstance(data, Mapping) else enumerate(data))
    folder.mkdir()
    for number in itertools.count():
        most = len(data) // BATCHES + 1 if isinstance(data, Sized) else 2 ** min(number // 32, 20)
        with open(folder / f"{number:08}", "xb") as batch:
            for pair in itertools.islice(pairs, most):
                batch.write(_dumps(pair, "an item of the input"))
                if batch.tell() > BATCH_BYTES:
                    break
            if not batch.tell():
                return
