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
from sshmr.worker.unpickling import settings
from sshmr.worker.unpickling.items import thaw
from sshmr.worker.unpickling.loaded_files import LoadedFiles
from sshmr.worker.unpickling.namespaces import registry
from sshmr.worker.unpickling.pools import allow_pools
from sshmr.worker.unpickling.project import ProjectLayout, importer
from sshmr.worker.unpickling.randomness import check_generators, forget_generators, reseed

__all__ = ["LoadedFiles", "check_generators", "load_data", "load_job", "read_pairs", "reseed"]


def forget_job() -> None:
    """Undoes what the loading of an earlier job's code did to this process."""
    forget_generators()
    importer.enter()
    settings.reset()


def load_job(job: JobSpec) -> Any:
    """Loads the pickled code of a job, from within a task."""
    path = os.path.join(job["work_dir"], job["folder"], "files", PICKLED_STEPS)
    allow_pools(load_code, path)
    return load_code(path)


def load_code(path: str) -> Any:
    """Loads what `Code` made. It must come before any data that goes with it."""
    registry.start_job()
    forget_job()
    with open(path, "rb") as file:
        thing, classes = _load(file)
    shipped_classes.set(list(classes))
    registry.loading_code = False
    return thing


def load_data(file: BinaryIO) -> Any:
    """Loads what one `dump_data` made."""
    thing, numbered = _load(file)
    if numbered:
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


def _load(file: BinaryIO) -> tuple[Any, tuple[Any, ...]]:
    """Reads the object, then any calls that complete it, and last a tuple of its classes.

    Before code come the layout of the caller's modules, and the values to lay over them.
    """
    unpickler = _Unpickler(file)
    if isinstance(thing := unpickler.load(), ProjectLayout):
        importer.enter(thing, os.path.join(os.path.dirname(file.name), PROJECT_ARCHIVE))
        unpickler = _Unpickler(file)
        _, thing = unpickler.load(), unpickler.load()
    while not isinstance(last := unpickler.load(), tuple):
        pass
    return thing, last


class _Unpickler(pickle.Unpickler):
    persistent_load = staticmethod(importer.localize)
