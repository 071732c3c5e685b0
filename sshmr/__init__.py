"""MapReduce on any machines you can ssh into, with nothing to install on them."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from sshmr.worker.jobapi import Step, count

if TYPE_CHECKING:
    from sshmr.api import Result, map_reduce, run
    from sshmr.errors import HostError, Interrupted, JobFailed, SshmrError, UsageError

__all__ = [
    "HostError",
    "Interrupted",
    "JobFailed",
    "Result",
    "SshmrError",
    "Step",
    "UsageError",
    "count",
    "map_reduce",
    "run",
]


def __getattr__(name: str) -> object:
    # This file also runs on hosts, which have the worker and nothing else.
    if name not in __all__:
        raise AttributeError(f"module 'sshmr' has no attribute {name!r}")
    module = "sshmr.api" if name in ("Result", "map_reduce", "run") else "sshmr.errors"
    return getattr(import_module(module), name)
