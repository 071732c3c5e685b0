"""Puts the library's functions and in-memory data into files that a job can ship and read.

The caller's own modules travel with the values that they have now, and functions travel with their
source. `sshmr.worker.unpickling` is the other side.
"""

from __future__ import annotations

import copy
import functools
import io
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import cloudpickle

from sshmr.errors import UsageError
from sshmr.job.pickling.completions import CompletePickler
from sshmr.job.pickling.fingerprint import fingerprint as fingerprint
from sshmr.job.pickling.items import Freezer, freeze_if_shared, is_large, items_of
from sshmr.job.pickling.modules import is_own
from sshmr.job.pickling.pickler import Call, Pickler, is_own_definition
from sshmr.worker.codec.tokens import type_name
from sshmr.worker.jobapi import Step
from sshmr.worker.spec import PICKLED_STEPS
from sshmr.worker.unpickling import randomness, settings

FILE_BYTES = 2 << 20
FILES = 256  # enough to share among the cores, even where each item is slow


def dump_code(
    thing: object, classes: list[type], generators: list[Any] | None = None, advance: bool = True
) -> bytes:
    """Pickles functions, with the settings of this process.

    `classes` collects those whose instances could become results, and `generators` the captured
    sources of randomness. With `advance`, a later job draws other numbers from those.
    """
    pickler = CompletePickler(file := io.BytesIO(), is_code=True)
    _dump(pickler, "a function", thing, classes)
    found = pickler.generators
    jobs = [next(_jobs_with(g, randomness.draw(copy.deepcopy(g)))) if advance else 0 for g in found]
    pickler.dump(Call(randomness.track_generators, found, jobs))
    pickler.dump(Call(settings.apply, settings.changed_settings(), list(_warning_filters())))
    classes += [kind for kind in pickler.classes if kind not in classes]
    pickler.dump(tuple(classes))
    if generators is not None:
        generators += found
    return file.getvalue()


def _warning_filters() -> Iterator[tuple[Any, ...]]:
    for action, message, kinds, *place in list(warnings.filters):
        for kind in kinds if isinstance(kinds, tuple) else [kinds]:
            name = f"{kind.__module__}:{kind.__qualname__}"
            yield action, message, kind if is_own_definition(kind) else name, *place


@functools.lru_cache(4096)
def _jobs_with(generator: object, next_number: int) -> Iterator[int]:
    """Counts the jobs that found the generator in one state. It stays there, for what copies it."""
    return itertools.count()


def dump_data(thing: object, classes: list[type]) -> bytes:
    """Pickles input. Random generators in it stay as they are."""
    pickler = CompletePickler(file := io.BytesIO(), is_code=False)
    _dump(pickler, "an item of the input", thing)
    classes += [kind for kind in pickler.classes if kind not in classes]
    pickler.dump(tuple((classes.index(kind), kind) for kind in pickler.classes))
    return file.getvalue()


def dump_items(labels: object, values: Sequence[Any], classes: list[type]) -> tuple[bytes, int]:
    """Pickles the items, so that none shares an object with another when it is loaded.

    Also returns the size of all the copies, which the pickle holds only once where they are equal.
    """
    try:
        frozen = freeze_if_shared(values)
    except Exception:  # whatever an object's own __reduce__ raises
        dump_data(values, [])  # which explains it
        raise
    if frozen is None:
        return (content := dump_data((labels, values, False), classes)), len(content)
    content = dump_data((labels, list(map(tuple, frozen)), True), classes)
    return content, max(len(content), sum(item.size for item in frozen))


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


def store_data(folder: Path, data: Mapping[Any, Any] | Iterable[Any], classes: list[type]) -> None:
    """Writes the pairs as files, at least one. Each is a series of pickled keys and values."""
    keys = iter(data.keys()) if isinstance(data, Mapping) else None
    items = data.values() if isinstance(data, Mapping) else items_of(data)
    take, position, batch = _taker(items), 0, 1
    folder.mkdir()
    for number in itertools.count():
        left = len(items) // FILES + 1 if isinstance(items, Sized) else 2 ** min(number // 32, 20)
        with open(folder / f"{number:08}", "xb") as file:
            held = 0
            while left and held < FILE_BYTES:
                values = take(position, min(batch, left))
                if not (count := len(values)):
                    break
                positions = range(position, position + count)
                labels = positions if keys is None else list(itertools.islice(keys, count))
                content, size = dump_items(labels, values, classes)
                file.write(content)
                position, left, held = position + count, left - count, held + size
                batch = max(1, min(4 * batch, count * FILE_BYTES // (4 * size)))
            if not file.tell():
                return


def _taker(items: Any) -> Callable[[int, int], Sequence[Any]]:
    """A function from a position and a count to at most so many of the next items."""
    if type(items) in (list, tuple, range) or type_name(items) == "numpy.ndarray":
        return lambda position, count: items[position : position + count]
    iterator = iter(items)
    if type(items) in (set, frozenset, type({}.values())):
        return lambda position, count: list(itertools.islice(iterator, count))
    return lambda position, count: _take_from_iterator(iterator, count)


def _take_from_iterator(items: Iterator[Any], count: int) -> list[Any]:
    """Snapshots of the items, which the iterator could change. It stops at a large one."""
    taken = []
    for item in map(Freezer().snapshot, itertools.islice(items, count)):
        taken.append(item)
        if is_large(item):
            break
    return taken
