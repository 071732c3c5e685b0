"""Remembers which packages were chosen, so that a second job needs neither uv nor an index."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import msgspec

from sshmr.errors import UsageError
from sshmr.job.packages import archives, settings
from sshmr.job.packages.archives import Package
from sshmr.job.packages.requirements import WITHHELD
from sshmr.job.packages.targets import Target

Resolution = dict[Target, list[Package]]


class Choice(msgspec.Struct):
    sets: list[tuple[Target, list[Package]]]
    circumstances: str = ""
    sources: frozenset[str] = frozenset()  # digests of the settings that may have named an index


def resolve(requirements: Sequence[str], targets: Iterable[Target], table: str = "") -> Resolution:
    """Chooses anew only where the index's settings or the versions installed here have changed.

    If that fails, as without a network, any earlier choice that covers the targets will do, unless
    the user may have named another index since. `table` is the JSON of a header's `tool.uv`.
    """
    if any(WITHHELD in text for text in (*requirements, table)):
        raise UsageError(
            "the job's packages must be fetched again, and its record keeps no URLs",
            next="run the job anew",
        )
    wanted = sorted(set(targets))
    sources = frozenset(_digest(source) for source in settings.sources() if source)
    paths = re.findall(r'"(/.*?)"', table)
    stem = _digest([requirements_key(requirements), table, *map(_stamp, paths)])
    path = archives.cache_folder() / f"{stem}-{_digest([wanted, sorted(sources)])}.json"
    saved = _load(path)
    if saved and saved.circumstances == _circumstances(saved.sets):
        return dict(saved.sets)
    from sshmr.job.packages.solver import Solver

    try:
        sets = list(zip(wanted, Solver(requirements, wanted, table).solve(), strict=True))
        with archives.writing(path) as file:
            file.write(msgspec.json.encode(Choice(sets, _circumstances(sets), sources)))
    except UsageError:
        for earlier in filter(None, [saved, *map(_load, path.parent.glob(f"{stem}-*.json"))]):
            if dict(earlier.sets).keys() >= set(wanted) and earlier.sources >= sources:
                return dict(earlier.sets)
        raise
    except OSError as error:
        raise UsageError(
            f"cannot keep packages in {path.parent}: {error.strerror}",
            next="set XDG_CACHE_HOME to a folder with room",
        ) from None
    archives.remove_unused()
    return dict(sets)


def requirements_key(requirements: Sequence[str]) -> str:
    return _digest([(text, _stamp(text.partition("file://")[2])) for text in requirements])


def _load(path: Path) -> Choice | None:
    with suppress(OSError, msgspec.DecodeError):
        saved = msgspec.json.decode(path.read_bytes(), type=Choice)
        for used in (path, *(package.archive for _, set_ in saved.sets for package in set_)):
            os.utime(used)
        return saved
    return None


def _circumstances(sets: Sequence[tuple[Target, Sequence[Package]]]) -> str:
    variables = sorted(item for item in os.environ.items() if item[0].startswith(("UV_", "PIP_")))
    links = (value.replace(",", " ").split() for key, value in variables if "FIND_LINKS" in key)
    names = {package.name.replace("-", "_") for _, packages in sets for package in packages}
    stamps = [_stamp(link) for group in links for link in group]
    return _digest([variables, stamps, sorted(_installed(names))])


def _installed(names: set[str]) -> Iterator[str]:
    """Reads versions from the names of folders, which is much quicker than importlib.metadata."""
    for folder in sys.path:
        with suppress(OSError):
            for entry in os.listdir(folder):
                if entry.endswith(".dist-info") and entry.lower().partition("-")[0] in names:
                    yield entry


def _stamp(location: str) -> int | None:
    """Changes when a local wheel is rebuilt, or a folder of wheels gains one."""
    with suppress(OSError, ValueError):
        return os.stat(unquote(location.removeprefix("file://").split(" ;")[0])).st_mtime_ns
    return None


def _digest(content: object) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:24]
