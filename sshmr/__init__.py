"""MapReduce on any machines you can ssh into, with nothing to install on them."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from sshmr.worker.jobapi import Step, count, once

if TYPE_CHECKING:
    from sshmr.api import Client, Result, Table, connect, map, map_reduce, run, sql
    from sshmr.errors import HostError, Interrupted, ItemFailed, JobFailed, SshmrError, UsageError
    from sshmr.executor.standalone import Executor

__all__ = [
    "Client",
    "Executor",
    "HostError",
    "Interrupted",
    "ItemFailed",
    "JobFailed",
    "Result",
    "SshmrError",
    "Step",
    "Table",
    "UsageError",
    "connect",
    "count",
    "map",
    "map_reduce",
    "once",
    "run",
    "sql",
]


class _Absent(Exception):
    """Stands in on a host for a name that the top level of a caller's module may import."""

    def __init__(self, *arguments: object, **options: object) -> None:
        raise RuntimeError(f"sshmr.{type(self).__name__} cannot be called inside a task")


def __getattr__(name: str) -> object:
    # This file also runs on hosts, which have the worker and nothing else.
    if name not in __all__:
        raise AttributeError(f"module 'sshmr' has no attribute {name!r}")
    try:
        errors = import_module("sshmr.errors")
    except ModuleNotFoundError:
        return type(name, (_Absent,), {})
    if sys.platform == "win32":
        raise ImportError(errors.NEEDS_UNIX)
    home = "sshmr.executor.standalone" if name == "Executor" else "sshmr.api"
    return getattr(errors, name, None) or getattr(import_module(home), name)
