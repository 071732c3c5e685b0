"""Chooses a set of distributions for each target, with equal versions wherever that is possible."""

from __future__ import annotations

import functools
import glob
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from sshmr.job.packages import archives, installed
from sshmr.job.packages.archives import Package
from sshmr.job.packages.requirements import without_secrets
from sshmr.job.packages.targets import NoWheel, Target
from sshmr.job.packages.uv import NoSolution, Uv

Pins = dict[str, Requirement]


class Solver:
    def __init__(self, requirements: Sequence[str], targets: Sequence[Target], table: str) -> None:
        """A header's `table` says where packages come from, so nothing installed counts then."""
        self._requirements, self._targets, self._table = requirements, targets, table

    @functools.cached_property
    def _uv(self) -> Uv:
        return Uv(self._table, self._targets[0])

    @functools.cached_property
    def _preferred(self) -> dict[str, str]:
        """The versions here are those that the job was written with, and its values made by."""
        return {} if self._table else installed.versions()

    def solve(self) -> list[list[Package]]:
        """Returns each target's packages, packed and in the cache."""
        with ThreadPoolExecutor(8) as pool:
            pins = self._agree(pool, list(pool.map(self._first_choice, self._targets)))
            return list(pool.map(self._fetch, self._targets, pins))

    def _first_choice(self, target: Target) -> Pins:
        try:
            return self._choose(target, {})
        except NoSolution as together:
            for requirement in self._requirements:
                try:
                    self._choose(target, {}, [requirement])
                except NoSolution as alone:
                    message = (
                        f"{requirement}, or a package that it needs, has no wheel for {target}"
                    )
                    raise NoWheel(target, without_secrets(message), **alone.details) from None
            message = f"{' and '.join(self._requirements)} cannot be had together for {target}"
            raise NoWheel(target, without_secrets(message), **together.details) from None

    def _agree(self, pool: ThreadPoolExecutor, choices: list[Pins]) -> list[Pins]:
        """Lowers each package that differs to the lowest version chosen, until all agree."""
        ceilings: dict[str, Version] = {}
        hopeless: set[str] = set()
        while differing := {n: v for n, v in _lowest(choices).items() if n not in hopeless}:
            name = min(differing)
            trial, limits = choices, dict(ceilings)
            try:
                while lowest := _lowest(trial).get(name):
                    limits[name] = lowest
                    trial = list(
                        pool.map(functools.partial(self._choose, ceilings=limits), self._targets)
                    )
                choices, ceilings = trial, limits
            except NoSolution:
                hopeless.add(name)
        return choices

    def _choose(
        self, target: Target, ceilings: Mapping[str, Version], only: Sequence[str] = ()
    ) -> Pins:
        wanted = only or self._requirements
        here, unmet = installed.closure(wanted, target, lambda needed: self._here(needed, target))
        if not unmet and all(
            Version(here[name].version) <= ceilings[name] for name in ceilings.keys() & here
        ):
            return _pins(here)

        def settled(needed: Requirement) -> metadata.Distribution | None:
            """An exact version, or one installed from a file, does not have to be in the index."""
            found = self._here(needed, target)
            if found and (installed.is_exact(needed, found) or installed.origin(found)):
                return found
            return None

        here, unmet = installed.closure(wanted, target, settled)
        limits = [*map(str, _pins(here).values()), *(f"{n}<={v}" for n, v in ceilings.items())]
        return _pins(here) | self._uv.compile(unmet, target, limits, self._preferred)

    def _here(self, needed: Requirement, target: Target) -> metadata.Distribution | None:
        by_url = any(
            text.startswith(f"{canonicalize_name(needed.name)} @") for text in self._requirements
        )
        return None if self._table or by_url else installed.portable(needed, target)

    def _fetch(self, target: Target, pins: Pins) -> list[Package]:
        found = {name: self._here(pin, target) for name, pin in pins.items()}
        with TemporaryDirectory() as prefix:
            if absent := [pins[name] for name, here in found.items() if here is None]:
                self._uv.install(absent, target, prefix)
                folders = glob.glob(f"{glob.escape(prefix)}/lib*/*/*-packages")
                for fetched in metadata.distributions(path=folders):
                    found[canonicalize_name(fetched.name)] = fetched
            if lost := [name for name, files in found.items() if files is None]:
                raise NoWheel(target, f"uv did not install {lost[0]} for {target}")
            return [archives.pack(name, files) for name, files in sorted(found.items()) if files]


def _pins(distributions: Mapping[str, metadata.Distribution]) -> Pins:
    return {name: Requirement(f"{name}=={d.version}") for name, d in distributions.items()}


def _lowest(choices: Sequence[Pins]) -> dict[str, Version]:
    """The lowest version of each package whose version differs between targets."""
    versions: dict[str, set[Version]] = defaultdict(set)
    for pins in choices:
        for name, pin in pins.items():
            versions[name].update(Version(exact.version) for exact in pin.specifier)
    return {name: min(seen) for name, seen in versions.items() if len(seen) > 1}
