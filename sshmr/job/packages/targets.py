"""A host's Python and platform, in the terms of requirements' markers."""

from typing import Annotated

from msgspec import Meta, Struct

from sshmr.errors import UsageError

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
        advice = "ask for another version, or set another python in the inventory"
        super().__init__(message, **{**details, "next": details.get("next", advice)})
        self.target = target
