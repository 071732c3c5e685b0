"""Distributions that are installed on this machine. Those that fit a host need no index."""

from __future__ import annotations

import email
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import metadata

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import parse_tag
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from sshmr.job.packages.targets import NoWheel, Target, tags
from sshmr.worker.packages.cache import this_platform

Distributions = dict[str, metadata.Distribution]
_MACHINE_CODE = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")  # Linux, and macOS twice


def versions() -> dict[str, str]:
    """Where a name is installed twice, the version that Python would import."""
    found: dict[str, str] = {}
    for distribution in metadata.distributions():
        fields = distribution.metadata
        try:
            name, version = canonicalize_name(fields["Name"], validate=True), fields["Version"]
            found.setdefault(name, str(Version(version)))
        except (KeyError, TypeError, AttributeError, ValueError):
            continue  # the remains of an installation that broke off
    return found


def find(requirement: Requirement) -> metadata.Distribution | None:
    """The distribution here that meets the requirement, if any."""
    try:
        found = metadata.distribution(requirement.name)
        meets = requirement.specifier.contains(Version(found.version), prereleases=True)
    except (metadata.PackageNotFoundError, InvalidVersion, ValueError):
        return None
    return found if meets and not requirement.url else None


def origin(found: metadata.Distribution) -> str | None:
    """Says which file, folder or URL it came from, is empty for an index, and else is None.

    What conda or the system installed may use their libraries, and so is never sent.
    """
    if (found.read_text("INSTALLER") or "").lower().startswith(("pip", "uv", "poetry")):
        return found.read_text("direct_url.json") or ""
    return None


def portable(requirement: Requirement, target: Target) -> metadata.Distribution | None:
    """The distribution here that meets the requirement, if its files will work on the target."""
    if (found := find(requirement)) is None or (source := origin(found)) is None:
        return None
    wheel = email.message_from_string(found.read_text("WHEEL") or "")
    own = {tag for line in wheel.get_all("Tag", []) for tag in parse_tag(line.strip())}
    is_built_here = any(tag.platform.startswith("linux_") for tag in own)
    pythons = SpecifierSet(found.metadata.get("Requires-Python") or "")  # type: ignore[attr-defined]
    fits = pythons.contains(target.python_version) and bool(own & tags(target) and found.files)
    # Some wheels say "any" inside, and name their platform only in a file name that is now lost.
    if fits and (is_built_here or any(tag.platform == "any" for tag in own)):
        fits = _is_like_this_machine(target) or not (is_built_here or _has_machine_code(found))
    if fits and not re.search(r'"editable": ?true', source):
        return found
    # An index may have a stranger's package of that name.
    if source and not (".whl" in source and is_exact(requirement, found)):
        raise NoWheel(
            target,
            f"{found.name} was not installed from an index, and its files cannot serve {target}",
            next="give --with the path of a wheel for that host",
        )
    return None


def is_exact(requirement: Requirement, found: metadata.Distribution) -> bool:
    return str(requirement.specifier) == f"=={found.version}"


def _is_like_this_machine(target: Target) -> bool:
    here = msgspec.convert(this_platform(), Target)
    is_same_kind = (target.system, target.machine) == (here.system, here.machine)
    return is_same_kind and target.release >= here.release


def _has_machine_code(found: metadata.Distribution) -> bool:
    for path in found.files or ():
        with suppress(OSError), open(path.locate(), "rb") as file:
            if file.read(4) in _MACHINE_CODE:
                return True
    return False


def closure(
    requirements: Iterable[str],
    target: Target,
    take: Callable[[Requirement], metadata.Distribution | None] = find,
) -> tuple[Distributions, list[str]]:
    """Follows the requirements through what `take` finds here. Also returns those left unmet."""
    chosen: Distributions = {}
    unmet: list[str] = []
    expanded: set[tuple[str, str]] = set()
    waiting = [(text, "") for text in requirements]
    while waiting:
        text, extra = waiting.pop()
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            unmet.append(text)  # uv is more lenient
            continue
        marker, requirement.marker = requirement.marker, None
        if marker and not marker.evaluate({**target.markers, "extra": extra}):
            continue
        if requirement.name == "sshmr":
            continue  # hosts have it already
        if (found := take(requirement)) is None:
            unmet.append(str(requirement))
            continue
        chosen[name := canonicalize_name(requirement.name)] = found
        for wanted in ("", *requirement.extras):
            if (name, wanted) not in expanded:
                expanded.add((name, wanted))
                waiting += [(needed, wanted) for needed in found.requires or ()]
    return chosen, unmet
