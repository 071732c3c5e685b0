"""Refuses objects of a package that has another version where they arrive than where they left."""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from typing import Any, Iterable, NamedTuple

from sshmr.worker.errors import Failure

_STABLE = ("numpy", "pandas", "joblib", "cloudpickle", "sshmr")  # in the objects that travel


class SameVersion(NamedTuple):
    """Is checked as it is unpickled."""

    package: str
    version: str

    def __reduce__(self) -> tuple[Any, ...]:
        return check_version, tuple(self)


def same_versions(kinds: Iterable[type]) -> list[SameVersion]:
    tops = sorted({str(kind.__module__).partition(".")[0] for kind in kinds}.difference(_STABLE))
    return [SameVersion(top, found) for top in tops if (found := _version_of(top))]


def check_version(package: str, version: str) -> None:
    import_module(package)
    if (own := _version_of(package)) and own.partition("+")[0] != version.partition("+")[0]:
        raise Failure(
            f"an object of {package} {version} cannot be used with {package} {own}",
            next="ask for the caller's version in packages=, or pass plain values",
        )


@lru_cache(maxsize=None)
def _version_of(package: str) -> str | None:
    """None for the standard library and the caller's own modules."""
    module = sys.modules.get(package)
    if "-packages" in (getattr(module, "__file__", None) or ""):
        with suppress(ImportError):
            own = vars(module).get("__version__")
            return str(own or import_module("importlib.metadata").version(package))
    return None
