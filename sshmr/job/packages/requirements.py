"""Requirements, from `--with` and a job file's PEP 723 header, and the targets that need them."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec

from sshmr.errors import UsageError
from sshmr.job.packages import MAY_BE_PATH, without_secrets
from sshmr.worker.spec import PICKLED_STEPS

_OPENING, _CLOSING = "# /// script", "# ///"
_HEADER = re.compile(rf"{_OPENING}.*(?:\n#.*)*")
_PLACES = ("url", "path", "index-url", "extra-index-url", "find-links")  # keys of tool.uv
Small = Annotated[int, msgspec.Meta(ge=0, le=999)]


class Target(msgspec.Struct, frozen=True, order=True):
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


class Header(msgspec.Struct, frozen=True, rename="kebab"):
    dependencies: tuple[str, ...] = ()
    requires_python: str = ""
    tool: dict[str, dict[str, object]] = {}


def scrubbed(script: bytes, part: re.Pattern[str] = _HEADER) -> bytes:
    """Cuts the URLs in that part of a script down to their hosts."""
    text = part.sub(lambda found: without_secrets(found[0]), script.decode("latin-1"))
    return text.encode("latin-1")


def wanted_packages(given: Iterable[object], script: str | None) -> dict[str, object]:
    """Returns a job's fields, from its option and its file's header."""
    header = Header()
    if script and os.path.basename(script) != PICKLED_STEPS and os.path.isfile(script):
        with suppress(OSError):  # shipping the file will explain that
            header = read_header(script)
    texts = [*map(str, given), *header.dependencies]
    table = _anchored(header.tool.get("uv"), os.path.dirname(script or ""))
    if any(map(MAY_BE_PATH.search, texts)):
        from sshmr.job.packages.projects import expand, uv_settings

        for path in (Path(text.partition("[")[0]).expanduser().absolute() for text in texts[:]):
            own, folders = uv_settings(path) if os.path.exists(path) else ({}, [])
            table = table or _anchored(own, str(path if path.is_dir() else path.parent))
            texts += folders
        texts = [one for text in texts for one in expand(text, Path.cwd())]
    packages = checked(texts)
    text = json.dumps(table, default=str, ensure_ascii=False) if table and packages else ""
    return {"packages": packages, "requires_python": header.requires_python, "uv_table": text}


def _anchored(value: object, folder: str, key: str = "") -> object:
    """Returns a copy of a value of `tool.uv`, whose relative paths start at the folder."""
    if isinstance(value, dict):
        return {name: _anchored(item, folder, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_anchored(item, folder, key) for item in value]
    is_path = key in _PLACES and isinstance(value, str) and "://" not in value
    return os.path.join(folder, str(value)) if is_path else value


def checked(requirements: Iterable[str]) -> tuple[str, ...]:
    """Returns the requirements in one spelling and order, without sshmr, which hosts have."""
    spelled = {_spelled(text) for text in requirements}
    return tuple(sorted(text for text in spelled if not re.match(r"sshmr(?![\w-])", text)))


def _spelled(text: str) -> str:
    """Returns the requirement that the text stands for. A path becomes `name @ URL`."""
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.utils import canonicalize_name

    path = Path(os.path.abspath(os.path.expanduser(text)))
    if text.endswith(".whl") and "://" not in text:
        if not path.is_file():
            raise UsageError(f"there is no wheel at {path}")
        text = f"{path.name.partition('-')[0]} @ {path.as_uri()}"
    try:
        requirement = Requirement(text.strip())
    except InvalidRequirement:
        advice = "give one package at a time, as in --with numpy --with 'pillow>=11'"
        if text and path.is_dir():
            advice = "write a project's folder as ./NAME, and ship any other with --file"
        shown = "".join(text.partition("://")[:2])  # a broken URL may hold a password anywhere
        raise UsageError(f"{shown!r} is not a requirement", next=advice) from None
    if re.search(r"\.(txt|toml|lock)$", requirement.name):
        raise UsageError(f"there is no file {text}")
    requirement.name = canonicalize_name(requirement.name)
    return str(requirement)


def read_header(path: str) -> Header:
    """Returns the `script` block of a job file. Its requirements are not checked yet."""
    text = Path(path).read_text("utf-8-sig", errors="replace")
    _, *blocks = re.split(rf"(?m)^{_OPENING}[ \t]*$", text)
    if not blocks:
        return Header()
    from packaging.specifiers import SpecifierSet

    try:
        if len(blocks) > 1:
            raise ValueError("the file has two such blocks")
        if not (block := re.match(rf"(?m)((?:\n#.*)*?)\n{_CLOSING}[ \t]*$", blocks[0])):
            raise ValueError(f"no line '{_CLOSING}' ends it")
        header = msgspec.toml.decode(re.sub("(?m)^# ?", "", block[1][1:]), type=Header)
        SpecifierSet(header.requires_python)
    except (ValueError, msgspec.DecodeError) as error:
        raise UsageError(
            f"the job file's '{_OPENING}' header is not valid: {error}".replace("`$.", "`"),
            file=path,
            next=f'write it as\n{_OPENING}\n# dependencies = ["numpy"]\n{_CLOSING}',
        ) from None
    return header
