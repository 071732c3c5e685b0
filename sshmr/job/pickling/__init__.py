"""Puts the library's functions and in-memory data into files that a job can ship and read.

A script's functions and classes travel by value, with their source. The caller's other modules
travel as files, with the values that they have now. `sshmr.worker.unpickling`
is the other side.
"""

import functools
import io
import itertools
import os
import pickle
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType
from typing import Any

from msgspec.structs import replace

from sshmr.errors import UsageError
from sshmr.job.options import Job
from sshmr.job.pickling.completions import CompletePickler
from sshmr.job.pickling.fingerprint import fingerprint as fingerprint
from sshmr.job.pickling.fingerprint import job_fingerprints as job_fingerprints
from sshmr.job.pickling.items import Freezer, Frozen, is_large, items_of, paths_in, share_nothing
from sshmr.job.pickling.modules import refuse_edited, refuse_lost_settings
from sshmr.job.pickling.pickler import Call, Pickler, is_by_value
from sshmr.job.pickling.project import Project
from sshmr.job.pickling.reach import ATOMS, Reach
from sshmr.job.pickling.seeds import check_lazy_data, draws, seeded_states
from sshmr.worker.codec.arrays import is_plain
from sshmr.worker.codec.tokens import type_name
from sshmr.worker.unpickling import randomness, settings
from sshmr.worker.unpickling.paths import MAX_FILES

_LISTERS = {"listdir", "scandir", "walk", "glob", "iglob", "rglob", "iterdir", "subprocess"}
FILE_BYTES = 2 << 20
FILES = 256  # enough to share among the cores, even where each item is slow


class Code:
    """Functions as they are now, with the settings and the files of this process that they need."""

    def __init__(self, thing: object, job: Job, classes: list[type], data: Iterable[object] = ()):
        """`classes` collects those whose instances could become results. The hosts will also need
        the modules of whatever is in `data`, and the files that it names."""
        reach = Reach([thing], [classes, data])
        refuse_lost_settings(reach.packages)
        variables, secrets = reach.variables()
        self.job = replace(job, env=variables | job.env)
        texts = {t for t in paths_in(data) if "/" in t or "." in t or reach.names & _LISTERS}
        reach.texts.update(texts, self.job.env.values(), self.job.env.get("PATH", "").split(":"))
        self.project, self.classes = Project(reach, job.file), classes
        pickler = _CodePickler(file := io.BytesIO(), reach)
        with explained(pickler, "a function"):
            pickler.dump_all([*pickler.overlays(reach), *pickler.caches(reach)], thing, classes)
        for owner in reach.attributes.keys() - pickler.definitions.keys():
            if type(owner) is FunctionType:
                refuse_edited(owner)
        script = vars(sys.modules["__main__"])
        self._bindings = [(script, n, v) for n, v in pickler.captured if script.get(n, self) is v]
        self._bindings += reach.bindings()
        found, seeded = pickler.generators, seeded_states(reach)
        self.is_random, self.may_draw = bool(found or seeded), bool(found) or draws(reach)
        if self.is_random:
            check_lazy_data(reach, seeded)
        for module, state in seeded.items():
            seed = zlib.crc32(state, next(_jobs_with(module, state)))
            pickler.dump(Call(randomness.seed_global, module, seed))
        jobs = [next(_jobs_with(source, randomness.state_of(source))) for source in found]
        pickler.dump(Call(randomness.track_generators, found, jobs))
        pickler.dump(Call(settings.apply, settings.changed_settings(), list(_warning_filters())))
        hash_seed = os.getenv("PYTHONHASHSEED", "") if "hash" in reach.names else ""
        pickler.dump(Call(settings.require, secrets, hash_seed))
        classes += [kind for kind in pickler.classes if kind not in classes]
        pickler.dump(settings.same_versions(pickler.kinds))
        pickler.dump(tuple(classes))
        # Loading ignores the tail, by which --incremental sees an edit to any of the files.
        tail = self.project.digest.encode() if job.incremental else b""
        self.content = pickle.dumps(self.project.layout, 5) + file.getvalue() + tail

    def is_current(self) -> bool:
        """Whether each global and attribute that travels is still bound to the same object."""
        return all(names.get(name) is value for names, name, value in self._bindings)


class _CodePickler(CompletePickler):
    """Marks the values for which a host may have its own: see `Importer.own_version`."""

    def __init__(self, file: io.BytesIO, reach: Reach) -> None:
        # A call for each object slows down large values, so it is made only where it is needed.
        if marked := {id(value) for _, _, value in reach.bindings() if type(value) not in ATOMS}:
            self.persistent_id = lambda thing: thing if id(thing) in marked else None
        self._views = dict(_overlapping_views(reach.seen.values()))
        super().__init__(file, is_code=True)

    def reducer_override(self, thing: Any) -> Any:
        return self._views.get(id(thing)) or super().reducer_override(thing)


def _overlapping_views(things: Iterable[Any]) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """By id, how to make each array that shares memory with another a view of their base again."""
    numpy: Any = sys.modules.get("numpy")
    arrays = (one for one in things if numpy and type(one) is numpy.ndarray and is_plain(one))
    for pair in itertools.pairwise(sorted(arrays, key=lambda array: array.ctypes.data)):
        for view in pair if numpy.may_share_memory(*pair) else ():
            if type(base := view.base) is type(view) and is_plain(base) and base.flags.forc:
                layout = view.dtype.str, base, view.ctypes.data - base.ctypes.data, view.strides
                yield id(view), (numpy.ndarray, (view.shape, *layout))


def _warning_filters() -> Iterator[tuple[Any, ...]]:
    for action, message, kinds, *place in list(warnings.filters):
        for kind in kinds if isinstance(kinds, tuple) else [kinds]:
            name = f"{kind.__module__}:{kind.__qualname__}"
            yield action, message, kind if is_by_value(kind) else name, *place


@functools.lru_cache(4096)
def _jobs_with(generator: object, state: bytes) -> Iterator[int]:
    """Counts the jobs that found the generator in one state. It stays there, for what copies it."""
    return itertools.count()


def dump_data(thing: object, classes: list[type], met: set[Any] | None = None) -> bytes:
    """Pickles input. Random generators in it stay as they are.

    `met` collects the caller's classes, functions and modules that are in it.
    """
    pickler = CompletePickler(file := io.BytesIO(), is_code=False)
    with explained(pickler, "an item of the input"):
        pickler.dump_all(thing)
    classes += [kind for kind in pickler.classes if kind not in classes]
    if met is not None:
        met |= pickler.met
    pickler.dump(settings.same_versions(pickler.kinds))
    pickler.dump(tuple((classes.index(kind), kind) for kind in pickler.classes))
    return file.getvalue()


def dump_items(
    labels: object, values: Sequence[Any], classes: list[type], met: set[Any] | None = None
) -> tuple[bytes, int]:
    """Pickles the items, so that none shares an object with another when it is loaded.

    Also returns the size of all the copies, which the pickle holds only once where they are equal.
    """
    if share_nothing(values):
        return (content := dump_data((labels, values, False), classes, met)), len(content)
    freeze = Freezer().freeze
    try:
        frozen = [value if type(value) is Frozen else freeze(value) for value in values]
    except Exception:  # whatever an object's own __reduce__ raises
        dump_data(values, [])  # which explains it
        raise
    content = dump_data((labels, list(map(tuple, frozen)), True), classes, met)
    return content, max(len(content), sum(item.size for item in frozen))


@contextmanager
def explained(pickler: Pickler, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever an object's own __reduce__ raises
        variables = reversed(pickler.captured)
        raise UsageError(
            f"{what} cannot be sent to a worker: {error}",
            variable=next((name for name, value in variables if not pickler.can_pickle(value)), ""),
            next="open files, sockets and locks inside the function that uses them",
        ) from None


def store_data(folder: Path, data: Iterable[Any], classes: list[type]) -> set[Any]:
    """Writes the pairs as files, at least one. Each is a series of pickled keys and values.

    Returns the caller's classes, functions and modules that are in them, and any paths.
    """
    keys = iter(data.keys()) if isinstance(data, Mapping) else None
    items = data.values() if isinstance(data, Mapping) else items_of(data)
    rest, position, batch, met = iter(items), 0, 1, set[Any]()
    folder.mkdir()
    for number in itertools.count():
        left = len(items) // FILES + 1 if isinstance(items, Sized) else 2 ** min(number // 32, 20)
        with open(folder / f"{number:08}", "xb") as file:
            held = 0
            while left and held < FILE_BYTES:
                values = _take(items, rest, position, min(batch, left))
                if not (count := len(values)):
                    break
                positions = range(position, position + count)
                labels = positions if keys is None else list(itertools.islice(keys, count))
                content, size = dump_items(labels, values, classes, met)
                file.write(content)
                met |= paths_in(values[: max(0, MAX_FILES - position)])
                position, left, held = position + count, left - count, held + size
                batch = max(1, min(4 * batch, count * FILE_BYTES // (4 * size)))
            if not file.tell():
                break
    return met


def _take(items: Any, rest: Iterator[Any], position: int, count: int) -> Sequence[Any]:
    """At most so many of the next items. Where they could change, snapshots up to a large one."""
    if type(items) in (list, tuple, range) or type_name(items) == "numpy.ndarray":
        return items[position : position + count]  # type: ignore[no-any-return]
    if type(items) in (set, frozenset, type({}.values())):
        return list(itertools.islice(rest, count))
    taken = []
    for item in map(Freezer().snapshot, itertools.islice(rest, count)):
        taken.append(item)
        if is_large(item):
            break
    return taken
