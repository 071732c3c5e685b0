"""A host's Python and platform, in the terms of wheel tags and markers."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from sshmr.errors import UsageError

if TYPE_CHECKING:
    from packaging.tags import Tag

_OLD_MANYLINUX = {5: "manylinux1", 12: "manylinux2010", 17: "manylinux2014"}

Small = Annotated[int, Meta(ge=0, le=999)]


class Target(Struct, frozen=True, order=True):
    """A worker's `Platform`. Hosts with equal targets get the same wheels."""

    python: tuple[Small, Small, Small]
    abi: str
    system: str
    release: tuple[Small, ...]
    machine: str

    def __str__(self) -> str:
        system = f"{self.system} {'.'.join(map(str, self.release))}".strip()
        flags = self.abi.partition("-")[2].lstrip("0123456789")
        return f"Python {self.python[0]}.{self.python[1]}{flags} on {self.machine} with {system}"

    @property
    def python_version(self) -> str:
        return ".".join(map(str, self.python))

    @property
    def markers(self) -> dict[str, str]:
        name = self.abi.partition("-")[0].rstrip("0123456789")
        kernel = {"glibc": "linux", "musl": "linux", "macos": "darwin"}.get(self.system)
        return {
            "implementation_name": name,
            "implementation_version": self.python_version,
            "platform_python_implementation": {"cpython": "CPython", "pypy": "PyPy"}.get(name, ""),
            "python_version": f"{self.python[0]}.{self.python[1]}",
            "python_full_version": self.python_version,
            "os_name": "posix",
            "sys_platform": kernel or self.system,
            "platform_system": (kernel or self.system).capitalize(),
            "platform_machine": self.machine,
        }


class NoWheel(UsageError):
    """A target cannot have the packages."""

    def __init__(self, target: Target, message: str, **details: str) -> None:
        details.setdefault(
            "next", "ask for another version, or set another python in the inventory"
        )
        super().__init__(message, **details)
        self.target = target


@functools.cache
def tags(target: Target) -> frozenset[Tag]:
    """The tags of the wheels that pip would take there."""
    from packaging import tags

    python, machine = target.python[:2], target.machine
    platforms = ["any", f"linux_{machine}"]
    if target.system == "glibc" and len(target.release) == 2:
        minors = range(target.release[1] + 1)
        platforms += [f"manylinux_2_{minor}_{machine}" for minor in minors]
        platforms += [f"{name}_{machine}" for at, name in _OLD_MANYLINUX.items() if at in minors]
    elif target.system == "musl":
        platforms += [f"musllinux_1_{minor}_{machine}" for minor in (1, 2)]
    elif target.system == "macos" and len(target.release) == 2:
        platforms += tags.mac_platforms((target.release[0], target.release[1]), machine)
    found = set(tags.compatible_tags(python, platforms=platforms))
    if target.abi.startswith("cpython-"):
        found.update(tags.cpython_tags(python, [target.abi.replace("cpython-", "cp")], platforms))
    return frozenset(found)
