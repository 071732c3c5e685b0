"""Puts the library's functions and in-memory data into files that a job can ship and read.

The caller's own modules travel with the values that they have now, and functions travel with their
source. `sshmr.worker.unpickling` is the other side.
"""

from __future__ import annotations

import hashlib
import io
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from sshmr.errors import UsageError
from sshmr.job.pickling.modules import is_own
from sshmr.job.pickling.pickler import Pickler
from sshmr.job.pickling.sources import behaviour
from sshmr.worker.codec.tokens import type_name
from sshmr.worker.jobapi import Step
from sshmr.worker.spec import PICKLED_STEPS
from sshmr.worker.unpickling.randomness import draw

FILE_BYTES = 2 << 20
FILES = 256  # enough to share among the cores, even where each item is slow
_ATOMS = frozenset((int, float, str, bytes, bool, type(None)))


def dump_code(thing: object, classes: list[type], advance: bool = True) -> bytes:
    """Pickles functions. `classes` collects those whose instances could become results.

    Captured random generators advance, as they would if the functions ran here, so that the next
    job draws other numbers.
    """
    pickler = Pickler(file := io.BytesIO(), is_code=True)
    _dump(pickler, "a function", thing, classes)
    classes += [kind for kind in pickler.classes if kind not in classes]
    pickler.dump(tuple(classes))
    if advance:
        for generator in pickler.generators:
            draw(generator)
    return file.getvalue()


def dump_data(thing: object, classes: list[type]) -> bytes:
    """Pickles input. Random generators in it stay as they are."""
    pickler = Pickler(file := io.BytesIO(), is_code=False)
    _dump(pickler, "an item of the input", thing)
    classes += [kind for kind in pickler.classes if kind not in classes]
    pickler.dump(tuple((classes.index(kind), kind) for kind in pickler.classes))
    return file.getvalue()


def _dump(pickler: Pickler, what: str, thing: object, classes: Sequence[type] = ()) -> None:
    try:
        pickler.dump_all(thing, classes)
    except Exception as error:  # whatever an object's own __reduce__ raises
        variables = reversed(pickler.captured)
        raise UsageError(
            f"{what} cannot be sent to a worker: {error}",
            variable=next((name for name, value in variables if not pickler.can_pickle(value)), ""),
            next="open files, sockets and locks inside the function that uses them",
        ) from None


class _Fingerprinter(Pickler):
    """Leaves out what differs between two runs of one program, or two runs of one notebook cell."""

    def persistent_id(self, thing: object) -> bytes | None:
        if type(thing) in (set, frozenset):  # their order changes with the hash seed
            return repr([type(thing), *sorted(map(fingerprint, thing))]).encode()  # type: ignore[call-overload]
        if type(thing) is str:  # or it would matter which equal strings are one object
            return b"'" + thing.encode("utf-8", "surrogatepass")
        return None

    def reduce_code(self, code: CodeType) -> tuple[Any, ...]:
        return tuple, (repr(behaviour(code)),)

    def class_token(self, kind: type) -> str:
        return ""

    def describe_module(self, module: ModuleType) -> tuple[str | None, bool, list[str]]:
        return None, False, []


def fingerprint(thing: object) -> str:
    """A digest of the thing, and of all the code and values that travel with it."""
    _dump(_Fingerprinter(file := io.BytesIO(), is_code=True), "a function or its input", thing)
    return hashlib.sha256(file.getbuffer()).hexdigest()


def store_steps(folder: Path, steps: Sequence[Step], classes: list[type]) -> dict[str, Any]:
    """Returns the options of a job that runs these steps. `classes` starts with the data's."""
    (script := folder / PICKLED_STEPS).write_bytes(dump_code(list(steps), classes) + _stamps())
    return {"script": script, "python_path": [os.path.abspath(path) for path in sys.path]}


def _stamps() -> bytes:
    """Loading ignores this tail. It makes an edit to any of the user's modules a change of code.

    A task on this machine can import them by a name that it computes.
    """
    own = filter(is_own, list(sys.modules.values()))
    paths = {path for module in own if os.path.isfile(path := vars(module).get("__file__") or "")}
    return ascii([(path, os.stat(path).st_mtime_ns) for path in sorted(paths)]).encode()


def support_files() -> list[str]:
    """What a host needs to load the pickles."""
    return [os.path.dirname(cloudpickle.__file__)]


def items_of(data: Iterable[Any]) -> Iterable[Any]:
    """The data's items. A DataFrame's are its rows as dicts, where iterating would give names."""
    pandas = sys.modules.get("pandas")
    if not (pandas and isinstance(data, pandas.DataFrame)):
        return data
    if not data.columns.is_unique:
        raise UsageError("two columns of the DataFrame have one name", next="rename one")
    rows: list[dict[Any, Any]] = data.to_dict("records")
    return rows


def store_data(folder: Path, data: Mapping[Any, Any] | Iterable[Any], classes: list[type]) -> None:
    """Writes the pairs as files, at least one. Each is a series of pickled keys and values."""
    keys = iter(data.keys()) if isinstance(data, Mapping) else None
    items = data.values() if isinstance(data, Mapping) else items_of(data)
    take, position, batch = _taker(items), 0, 1
    folder.mkdir()
    for number in itertools.count():
        left = len(items) // FILES + 1 if isinstance(items, Sized) else 2 ** min(number // 32, 20)
        with open(folder / f"{number:08}", "xb") as file:
            while left and file.tell() < FILE_BYTES:
                values = take(position, min(batch, left))
                if not (count := len(values)):
                    break
                positions = range(position, position + count)
                labels = positions if keys is None else list(itertools.islice(keys, count))
                size = file.write(dump_data((labels, values), classes))
                position, left = position + count, left - count
                batch = max(1, min(4 * batch, count * FILE_BYTES // (4 * size)))
            if not file.tell():
                return


def _taker(items: Any) -> Callable[[int, int], Sized]:
    """A function from a position and a count to at most so many of the next items."""
    if type(items) in (list, tuple, range) or type_name(items) == "numpy.ndarray":
        return lambda position, count: items[position : position + count]
    iterator = iter(items)
    if type(items) in (set, frozenset, type({}.values())):
        return lambda position, count: list(itertools.islice(iterator, count))
    return lambda position, count: _take_from_iterator(iterator, count)


def _take_from_iterator(items: Iterator[Any], count: int) -> list[Any]:
    """Copies a flat collection, and stops at any other item that the iterator could change."""
    taken: list[Any] = []
    for item in itertools.islice(items, count):
        kind = type(item)
        parts = item.values() if kind is dict else item if kind in (tuple, list) else (item,)
        if not _ATOMS.issuperset(map(type, parts)):
            return [*taken, item]
        taken.append(item.copy() if kind is dict or kind is list else item)
    return taken
