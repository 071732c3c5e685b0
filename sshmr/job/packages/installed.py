"""Distributions that are installed on this machine. Those that fit a host need no index."""

from __future__ import annotations

import email
from collections.abc import Iterable
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag, parse_tag
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from sshmr.job.packages.targets import Target, tags


def wheel_tags(distribution: metadata.Distribution) -> set[Tag]:
    wheel = email.message_from_string(distribution.read_text("WHEEL") or "")
    return {tag for line in wheel.get_all("Tag", []) for tag in parse_tag(line.strip())}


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


def find(
    requirement: Requirement, target: Target, portable: bool = True
) -> metadata.Distribution | None:
    """The distribution here that meets the requirement, if any.

    A `portable` one must have come from a wheel that fits the target.
    """
    try:
        found = metadata.distribution(requirement.name)
        pythons = SpecifierSet(found.metadata.get("Requires-Python") or "")  # type: ignore[attr-defined]
        meets = requirement.specifier.contains(Version(found.version), prereleases=True)
    except (metadata.PackageNotFoundError, InvalidVersion, ValueError):
        return None
    if not meets or requirement.url:
        return None
    if not portable:
        return found
    # What conda or the system installed may use their libraries, and an editable one has no files.
    from_index = (found.read_text("INSTALLER") or "").lower().startswith(("pip", "uv", "poetry"))
    from_index &= found.read_text("direct_url.json") is None
    fits = pythons.contains(target.python_version) and wheel_tags(found) & tags(target)
    return found if from_index and fits and found.files else None


def closure(
    requirements: Iterable[str], target: Target, portable: bool = True
) -> dict[str, metadata.Distribution] | None:
    """All that the requirements need on the target, or None unless every one of them is here."""
    chosen: dict[str, metadata.Distribution] = {}
    expanded: set[tuple[str, str]] = set()
    waiting = [(text, "") for text in requirements]
    while waiting:
        text, extra = waiting.pop()
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            return None
        marker = requirement.marker
        if marker and not marker.evaluate({**target.markers, "extra": extra}):
            continue
        if (found := find(requirement, target, portable)) is None:
            return None
        chosen[name := canonicalize_name(requirement.name)] = found
        for wanted in ("", *requirement.extras):
            if (name, wanted) not in expanded:
                expanded.add((name, wanted))
                waiting += [(needed, wanted) for needed in found.requires or ()]
    return chosen
