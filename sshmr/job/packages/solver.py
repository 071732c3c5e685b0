"""Chooses a set of distributions for each target, with equal versions wherever that is possible."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import Distribution
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from sshmr.job.packages import archives, installed, settings
from sshmr.job.packages.archives import Package
from sshmr.job.packages.targets import NoWheel, Target
from sshmr.job.packages.uv import Pins, Uv


@functools.cache
def are_installed(requirements: tuple[str, ...], target: Target) -> bool:
    """Tells whether this Python has the packages, in versions that the user's settings allow."""
    here, unmet = installed.closure(requirements, target, installed.find)
    uv = Uv("", target) if settings.limit_versions() and not unmet else None
    return all(uv.accepts(found, target) for found in here.values()) if uv else not unmet


class Solver:
    def __init__(self, requirements: Sequence[str], targets: Sequence[Target], table: str) -> None:
        """A header's `table` says where packages come from, so nothing installed counts then."""
        self._requirements, self._targets, self._table = requirements, targets, table
        self._uv, self._pool = Uv(table, targets[0]), ThreadPoolExecutor(8)

    def solve(self) -> list[list[Package]]:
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
        here, unmet = installed.closure(self._requirements, target, self._here)
        if not unmet and all(
            Version(here[n].version) <= ceilings[n] for n in {*here} & {*ceilings}
        ):
            return _pins(here)
        here, unmet = installed.closure(self._requirements, target, self._settled)
        limits = [*map(str, _pins(here).values()), *(f"{n}<={v}" for n, v in ceilings.items())]
        # The versions here are those that the job was written with, and its values made by.
        preferred = [] if self._table else installed.versions()
        return _pins(here) | self._uv.compile(unmet, target, limits, preferred)

    def _here(self, needed: Requirement, target: Target) -> Distribution | None:
        """Returns the distribution here that can be sent for the requirement, if any."""
        by_url = f"{canonicalize_name(needed.name)} @"
        if self._table or any(text.startswith(by_url) for text in self._requirements):
            return None
        return installed.portable(needed, target, self._uv)

    def _settled(self, needed: Requirement, target: Target) -> Distribution | None:
        """As `_here`, but only where no index has a say: an exact version, or one from a file."""
        found = self._here(needed, target)
        is_settled = found and (installed.is_exact(needed, found) or installed.origin(found))
        return found if is_settled else None

    def _fetch(self, target: Target, pins: Pins) -> list[Package]:
        """Packs the pinned distributions. Each is installed apart, as two may hold one file."""
        with TemporaryDirectory() as folder:

            def get(pin: Requirement) -> Distribution:
                here = self._here(pin, target)
                return here or self._uv.install(pin, target, f"{folder}/{pin.name}")

            found = dict(zip(pins, self._pool.map(get, pins.values()), strict=True))
            ordered, _ = installed.closure(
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
