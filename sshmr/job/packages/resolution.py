"""Remembers which packages were chosen, so that a second job needs neither uv nor an index."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import msgspec

from sshmr.errors import UsageError, os_errors_as
from sshmr.job.packages import WITHHELD, archives, settings, short_digest
from sshmr.job.packages.requirements import Target

Sets = list[tuple[Target, list[archives.Package]]]


class Choice(msgspec.Struct):
    """Each target's packages, with digests of what they were chosen from."""

    sets: Sets
    sources: frozenset[str] = frozenset()  # the settings, and the wheels on this machine
    environment: str = ""  # the variables of uv and pip, and what is installed here


def resolve(
    requirements: Sequence[str], targets: Iterable[Target], table: str = ""
) -> dict[Target, list[archives.Package]]:
    """Returns each target's packages, chosen anew only if what they came from has changed.

    If that fails, as without a network, an earlier choice that covers the targets will do, unless
    a source has been added or changed since. `table` is the JSON of a header's `tool.uv`.
    """
    if WITHHELD in (asked := "\n".join([*requirements, table])):
        raise UsageError(
            "the job's packages must be fetched again, and its record keeps no URLs",
            next="run the job anew",
        )
    wanted, sources = sorted(set(targets)), {**settings.sources(), "": asked}
    stem, variant = short_digest(asked), short_digest([wanted, sorted(sources.items())])
    path = archives.cache_folder() / f"{stem}-{variant}.json"
    if (saved := _load(path)) and saved == _as_of_now(saved.sets, sources):
        return dict(saved.sets)
    from sshmr.job.packages.solver import Solver

    fix = "set XDG_CACHE_HOME to a folder with room"
    try:
        with os_errors_as(UsageError, f"cannot keep packages in {path.parent}", next=fix):
            sets = list(zip(wanted, Solver(requirements, wanted, table).solve(), strict=True))
            with archives.writing(path) as file:
                file.write(msgspec.json.encode(_as_of_now(sets, sources)))
    except UsageError:
        for earlier in filter(None, [saved, *map(_load, path.parent.glob(f"{stem}-*.json"))]):
            is_sound = earlier.sources >= _as_of_now(earlier.sets, sources).sources
            if is_sound and dict(earlier.sets).keys() >= set(wanted):
                return dict(earlier.sets)
        raise
    archives.remove_unused()
    return dict(sets)


def _load(path: Path) -> Choice | None:
    """Reads a choice whose archives all exist, and marks it and them as used."""
    with suppress(OSError, msgspec.DecodeError):
        saved = msgspec.json.decode(path.read_bytes(), type=Choice)
        for used in (path, *(package.archive for _, set_ in saved.sets for package in set_)):
            os.utime(used)
        return saved
    return None


def _as_of_now(sets: Sets, sources: Mapping[str, str]) -> Choice:
    """Returns the choice as it would be saved if it were made now."""
    names = {package.name for _, packages in sets for package in packages}
    places = {place for name, text in sources.items() for place in _places(name, text)}
    indexes = {f"{place}/{name}" for place in filter(os.path.isdir, places) for name in names}
    wheels = _stamps(places | indexes, names, ".whl")
    variables = sorted(item for item in os.environ.items() if item[0].startswith(("UV_", "PIP_")))
    environment = short_digest([variables, sorted(_stamps(sys.path, names, ".dist-info"))])
    return Choice(sets, frozenset(map(short_digest, [*sources.items(), *wheels])), environment)


def _places(source: str, text: str) -> Iterator[str]:
    """Yields all that may be a path in a setting. That of a wheel stands for its folder."""
    for word in {*re.split(r"""["'\n,]""", text), *text.split()}:
        path = unquote(word.partition("file://")[2]) or os.path.expanduser(word)
        yield os.path.join(os.path.dirname(source), re.sub(r"[^/]*\.whl(#.*)?$", "./", path))


def _stamps(folders: Iterable[str], names: set[str], suffix: str) -> Iterator[tuple[str, int, int]]:
    """Yields the path, time and size of these packages' files or folders that have the suffix."""
    for folder in folders:
        with suppress(OSError, ValueError):
            for entry in list(os.scandir(folder)):
                name = re.sub("[_.]+", "-", entry.name.partition("-")[0].lower())
                if entry.name.endswith(suffix) and name in names:
                    yield os.path.abspath(entry), entry.stat().st_mtime_ns, entry.stat().st_size
