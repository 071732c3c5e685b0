"""Loads the functions and data that the coordinator pickled with `sshmr.job.pickling`.

Only the coordinator's pickles are ever loaded. They name the functions of this package, which
rebuild the caller's code under the host's own Python.
"""

from __future__ import annotations

import os
import pickle
from itertools import starmap
from typing import Any, BinaryIO

from sshmr.worker.codec.values import shipped_classes
from sshmr.worker.spec import PICKLED_STEPS, PROJECT_ARCHIVE, JobSpec
from sshmr.worker.unpickling import patching, pools, settings
from sshmr.worker.unpickling.namespaces import registry, thaw
from sshmr.worker.unpickling.paths import LeftBehind, ProjectLayout
from sshmr.worker.unpickling.project import LoadedFiles, importer
from sshmr.worker.unpickling.randomness import check_generators, reseed, streams

__all__ = ["LoadedFiles", "check_task", "load_data", "load_job", "read_pairs", "reseed"]


def forget_job() -> None:
    """Undoes what the loading of an earlier job's code did to this process."""
    streams.clear()
    importer.leave()
    settings.reset()


def load_job(job: JobSpec) -> Any:
    """Loads the pickled code of a job, from within a task."""
    path = os.path.join(job["work_dir"], job["folder"], "files", PICKLED_STEPS)
    pools.allow_pools(load_code, path)
    return load_code(path, job["left_behind"])


def load_code(path: str, left_behind: LeftBehind | None = None) -> Any:
    """Loads what `Code` made. It must come before any data that goes with it."""
    registry.start_job()
    forget_job()
    with open(path, "rb") as file:
        unpickler = _Unpickler(file)
        if isinstance(thing := unpickler.load(), ProjectLayout):  # which earlier releases lack
            archive = os.path.join(os.path.dirname(path), PROJECT_ARCHIVE)
            importer.enter(thing, archive, left_behind or {})
            unpickler = _Unpickler(file)
            _, thing = unpickler.load(), unpickler.load()  # first the values to lay over modules
        shipped_classes.set(list(_classes_after(unpickler)))
    registry.loading_code = False
    check_task()
    return thing


def check_task() -> None:
    """Refuses the work so far if it missed a file of the caller's, or repeated random numbers."""
    if patching.files and patching.files.miss:
        raise patching.files.miss
    check_generators()


def load_data(file: BinaryIO) -> Any:
    """Loads what one `dump_data` made."""
    thing = (unpickler := pickle.Unpickler(file)).load()
    if numbered := _classes_after(unpickler):
        classes = list(shipped_classes.get())
        for number, kind in numbered:
            if kind not in classes:
                classes += [type(None)] * (number + 1 - len(classes))
                classes[number] = kind
        shipped_classes.set(classes)
    return thing


def read_pairs(file: BinaryIO, size: int) -> tuple[list[Any], list[Any]]:
    """The keys and the values in one file of `store_data`."""
    keys: list[Any] = []
    values: list[Any] = []
    while file.tell() < size:
        more_keys, more_values, are_frozen = load_data(file)
        keys.extend(more_keys)
        values.extend(starmap(thaw, more_values) if are_frozen else more_values)
    return keys, values


def _classes_after(unpickler: pickle.Unpickler) -> tuple[Any, ...]:
    """Reads any calls that complete an object, and last the tuple of its classes."""
    while not isinstance(last := unpickler.load(), tuple):
        pass
    return last


class _Unpickler(pickle.Unpickler):
    persistent_load = staticmethod(importer.own_version)
