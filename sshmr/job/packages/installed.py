"""Distributions that are installed on this machine. Those that fit a host need no index."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import metadata
from importlib.metadata import Distribution

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from sshmr.job.packages.targets import NoWheel, Target
from sshmr.job.packages.uv import Uv
from sshmr.worker.packages.cache import describe_platform

_MACHINE_CODE = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")  # Linux, and macOS twice


def versions() -> list[str]:
    """Returns NAME==VERSION for each name, with the version that Python would import."""
    found: dict[str, Version] = {}
    for fields in (distribution.metadata for distribution in metadata.distributions()):
        with suppress(KeyError, TypeError, ValueError):  # an installation that broke off
            name = canonicalize_name(fields["Name"], validate=True)
            found.setdefault(name, Version(fields["Version"]))
    return [f"{name}=={version}" for name, version in found.items()]


def find(requirement: Requirement, _: Target) -> Distribution | None:
    """Returns the distribution here that meets the requirement, if any."""
    with suppress(metadata.PackageNotFoundError, ValueError):
        found = metadata.distribution(requirement.name)
        if not requirement.url and requirement.specifier.contains(Version(found.version), True):
            return found
    return None


def origin(found: Distribution) -> str | None:
    """Says which file, folder or URL it came from, is empty for an index, and else is None.

    What conda or the system installed may use their libraries, and so is never sent.
    """
    if (found.read_text("INSTALLER") or "").lower().startswith(("pip", "uv", "poetry")):
        return found.read_text("direct_url.json") or ""
    return None


def portable(requirement: Requirement, target: Target, uv: Uv) -> Distribution | None:
    """As `find`, but only where its files will work on the target and uv would choose them."""
    if (found := find(requirement, target)) is None or (source := origin(found)) is None:
        return None
    is_whole = found.read_text("RECORD") and not re.search(r'"editable": ?true', source)
    if is_whole and uv.accepts(found, target) and not _is_tied_to_this_machine(found, target):
        return found
    # An index may have a stranger's package of that name.
    if source and not (".whl" in source and is_exact(requirement, found)):
        raise NoWheel(
            target,
            f"{found.name} was not installed from an index, and its files cannot serve {target}",
            next="give --with the path of a wheel that fits that host and any constraints",
        )
    return None


def is_exact(requirement: Requirement, found: Distribution) -> bool:
    return str(requirement.specifier) == f"=={found.version}"


def _is_tied_to_this_machine(found: Distribution, target: Target) -> bool:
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


def closure(
    requirements: Iterable[str],
    target: Target,
    take: Callable[[Requirement, Target], Distribution | None],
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
