"""Chooses a set of distributions for each target, with equal versions wherever that is possible.

Those that are installed on this machine and fit a host need no index.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from importlib.metadata import Distribution
from tempfile import TemporaryDirectory

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from sshmr.job.packages import archives, settings
from sshmr.job.packages.requirements import NoWheel, Target
from sshmr.job.packages.uv import Pins, Uv
from sshmr.worker.packages.cache import describe_platform

Finder = Callable[[Requirement, Target], Distribution | None]
_MACHINE_CODE = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")  # Linux, and macOS twice


@functools.cache
def are_installed(requirements: tuple[str, ...], target: Target) -> bool:
    """Tells whether this Python has the packages, in versions that the user's settings allow."""
    here, unmet = _closure(requirements, target, _find)
    uv = Uv("", target) if settings.limit_versions() and not unmet else None
    return all(uv.accepts(found, target) for found in here.values()) if uv else not unmet


class Solver:
    def __init__(self, requirements: Sequence[str], targets: Sequence[Target], table: str) -> None:
        """A header's `table` says where packages come from, so nothing installed counts then."""
        self._requirements, self._targets, self._table = requirements, targets, table
        self._uv, self._pool = Uv(table, targets[0]), ThreadPoolExecutor(8)

    def solve(self) -> list[list[archives.Package]]:
        """Returns each target's packages, packed and in the cache."""
        with self._pool:
            return list(map(self._fetch, self._targets, self._agree()))

    def _agree(self) -> list[Pins]:
        """Lowers each package that differs to the lowest version chosen, until all agree."""
        ceilings: dict[str, Version] = {}
        hopeless: set[str] = set()
        choices = self._choose_all(ceilings)
        while differing := _lowest(choices).keys() - hopeless:
            name, trial, lowered = min(differing), choices, dict(ceilings)
            try:
                while lowest := _lowest(trial).get(name):
                    lowered[name] = lowest
                    trial = self._choose_all(lowered)
                choices, ceilings = trial, lowered
            except NoWheel:
                hopeless.add(name)
        return choices

    def _choose_all(self, ceilings: Mapping[str, Version]) -> list[Pins]:
        return list(self._pool.map(functools.partial(self._choose, ceilings), self._targets))

    def _choose(self, ceilings: Mapping[str, Version], target: Target) -> Pins:
        """Pins what is installed here if that is enough, and otherwise asks the index."""
        here, unmet = _closure(self._requirements, target, self._here)
        is_too_new = any(Version(here[n].version) > ceilings[n] for n in {*here} & {*ceilings})
        if not (unmet or is_too_new):
            return _pins(here)
        here, unmet = _closure(self._requirements, target, self._settled)
        limits = [*map(str, _pins(here).values()), *(f"{n}<={v}" for n, v in ceilings.items())]
        # The versions here are those that the job was written with, and its values made by.
        preferred = [] if self._table else _installed_versions()
        return _pins(here) | self._uv.compile(unmet, target, limits, preferred)

    def _here(self, needed: Requirement, target: Target) -> Distribution | None:
        """Returns the distribution here, if its files work on the target and uv would take them."""
        by_url = f"{canonicalize_name(needed.name)} @"
        if self._table or any(text.startswith(by_url) for text in self._requirements):
            return None
        if (found := _find(needed, target)) is None or (source := _origin(found)) is None:
            return None
        is_whole = found.read_text("RECORD") and not re.search(r'"editable": ?true', source)
        if is_whole and self._uv.accepts(found, target) and not _is_tied_here(found, target):
            return found
        # An index may have a stranger's package of that name.
        if source and not (".whl" in source and _is_exact(needed, found)):
            raise NoWheel(
                target,
                f"{found.name} was not installed from an index, "
                f"and its files cannot serve {target}",
                next="give --with the path of a wheel that fits that host and any constraints",
            )
        return None

    def _settled(self, needed: Requirement, target: Target) -> Distribution | None:
        """As `_here`, but only where no index has a say: an exact version, or one from a file."""
        found = self._here(needed, target)
        return found if found and (_is_exact(needed, found) or _origin(found)) else None

    def _fetch(self, target: Target, pins: Pins) -> list[archives.Package]:
        """Packs the pinned distributions. Each is installed apart, as two may hold one file."""
        with TemporaryDirectory() as folder:

            def get(pin: Requirement) -> Distribution:
                here = self._here(pin, target)
                return here or self._uv.install(pin, target, f"{folder}/{pin.name}")

            found = dict(zip(pins, self._pool.map(get, pins.values()), strict=True))
            ordered, _ = _closure(
                self._requirements, target, lambda one, _: found.get(canonicalize_name(one.name))
            )
            return archives.pack(ordered | found)


def _pins(distributions: Mapping[str, Distribution]) -> Pins:
    return {name: Requirement(f"{name}=={one.version}") for name, one in distributions.items()}


def _lowest(choices: Sequence[Pins]) -> dict[str, Version]:
    """Returns the lowest version of each package that differs by more than a label such as +cpu."""
    versions: dict[str, set[Version]] = defaultdict(set)
    for pins in choices:
        for name, pin in pins.items():
            versions[name].update(Version(Version(exact.version).public) for exact in pin.specifier)
    return {name: min(seen) for name, seen in versions.items() if len(seen) > 1}


def _installed_versions() -> list[str]:
    """Returns NAME==VERSION for each name, with the version that Python would import."""
    found: dict[str, Version] = {}
    for fields in (distribution.metadata for distribution in metadata.distributions()):
        with suppress(KeyError, TypeError, ValueError):  # an installation that broke off
            name = canonicalize_name(fields["Name"], validate=True)
            found.setdefault(name, Version(fields["Version"]))
    return [f"{name}=={version}" for name, version in found.items()]


def _find(requirement: Requirement, _: Target) -> Distribution | None:
    """Returns the distribution here that meets the requirement, if any."""
    with suppress(metadata.PackageNotFoundError, ValueError):
        found = metadata.distribution(requirement.name)
        if not requirement.url and requirement.specifier.contains(Version(found.version), True):
            return found
    return None


def _origin(found: Distribution) -> str | None:
    """Says which file, folder or URL it came from, is empty for an index, and else is None.

    What conda or the system installed may use their libraries, and so is never sent.
    """
    if (found.read_text("INSTALLER") or "").lower().startswith(("pip", "uv", "poetry")):
        return found.read_text("direct_url.json") or ""
    return None


def _is_exact(requirement: Requirement, found: Distribution) -> bool:
    return str(requirement.specifier) == f"=={found.version}"


def _is_tied_here(found: Distribution, target: Target) -> bool:
    """Tells whether it has machine code that its tags do not vouch for, and the target differs.

    A wheel built here says only "linux". Some say "any", and named their platform in a file name.
    """
    here, wheel = msgspec.convert(describe_platform(), Target), found.read_text("WHEEL") or ""
    is_same_kind = (target.system, target.machine) == (here.system, here.machine)
    if is_same_kind and target.release >= here.release:
        return False
    for path in (found.files or ()) if "-any" in wheel else ():
        with suppress(OSError), open(path.locate(), "rb") as file:
            if file.read(4) in _MACHINE_CODE:
                return True
    return "-linux_" in wheel


def _closure(
    requirements: Iterable[str], target: Target, take: Finder
) -> tuple[dict[str, Distribution], list[str]]:
    """Follows the requirements through what `take` gives. Also returns those left unmet.

    The order is that in which pip installs: each after what it needs, and otherwise from z to a.
    """
    found: dict[str, Distribution] = {}
    heights: Counter[str] = Counter()  # the longest chain of requirements below each
    unmet: list[str] = []
    expanded: set[tuple[str, str]] = set()

    def follow(text: str, extra: str) -> int:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            unmet.append(text)  # uv is more lenient
            return 0
        marker, requirement.marker = requirement.marker, None
        applies = not marker or marker.evaluate({**target.markers, "extra": extra})
        if not applies or requirement.name == "sshmr":  # which hosts have already
            return 0
        if (taken := take(requirement, target)) is None:
            unmet.append(str(requirement))
            return 0
        found[name := canonicalize_name(requirement.name)] = taken
        for wanted in sorted({"", *requirement.extras}):
            if (name, wanted) not in expanded:
                expanded.add((name, wanted))
                below = [follow(needed, wanted) for needed in taken.requires or ()]
                heights[name] = max([heights[name], *below])
        return heights[name] + 1

    for text in requirements:
        follow(text, "")
    ordered = sorted(sorted(found, reverse=True), key=heights.__getitem__)
    return {name: found[name] for name in ordered}, unmet
