"""Requirements as users write them: in `--with`, and in a job file's PEP 723 header."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from sshmr.errors import UsageError
from sshmr.worker.spec import PICKLED_STEPS

_OPENING, _CLOSING = "# /// script", "# ///"
_HEADER = re.compile(f"{_OPENING}.*(\n#.*)*")
_URL = re.compile(r'(?<!file)://(?:[^\s"]*@)?(?P<host>[^/?\s"]*)[^\s"]*', re.ASCII)
_PLACES = ("url", "path", "index-url", "extra-index-url", "find-links")  # keys of tool.uv
WITHHELD = "/****"


class Header(msgspec.Struct, frozen=True, rename="kebab"):
    dependencies: tuple[str, ...] = ()
    requires_python: str = ""
    tool: dict[str, dict[str, Any]] = {}


def without_secrets(text: str) -> str:
    """Cuts each URL down to its host, since a login, a path and a query may all hold a token."""
    return _URL.sub(rf"://\g<host>{WITHHELD}", text)


def without_header_secrets(script: bytes) -> bytes:
    text = _HEADER.sub(lambda found: without_secrets(found[0]), script.decode("latin-1"))
    return text.encode("latin-1")


def wanted_packages(given: Iterable[object], script: str | None) -> dict[str, Any]:
    """A job's fields, from its option and its file's header."""
    header = Header()
    if script and os.path.basename(script) != PICKLED_STEPS and os.path.isfile(script):
        with suppress(OSError):  # shipping the file will explain that
            header = read_header(script)
    packages = checked([*map(str, given), *header.dependencies])
    table = _anchored(header.tool.get("uv"), os.path.dirname(script or ""))
    text = json.dumps(table, default=str, ensure_ascii=False) if table and packages else ""
    return {"packages": packages, "requires_python": header.requires_python, "uv_table": text}


def _anchored(value: Any, folder: str, key: str = "") -> Any:
    """A copy of a value of `tool.uv`, whose relative paths start at the folder."""
    if isinstance(value, dict):
        return {name: _anchored(item, folder, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_anchored(item, folder, key) for item in value]
    is_path = key in _PLACES and isinstance(value, str) and "://" not in value
    return os.path.join(folder, value) if is_path else value


def checked(requirements: Iterable[str]) -> tuple[str, ...]:
    """The requirements in one spelling and order. A wheel's path becomes `name @ URL`."""
    return tuple(sorted({text for text in map(_checked, requirements) if text}))


def _checked(text: str) -> str | None:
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
            advice = "build it as a wheel and give that file, or ship the folder with --file"
        shown = "".join(text.partition("://")[:2])  # a broken URL may hold a password anywhere
        raise UsageError(f"{shown!r} is not a requirement", next=advice) from None
    if requirement.name.endswith(".txt") and path.is_file():
        raise UsageError(f"{text} is a file, not a package", next="give each line as a --with")
    requirement.name = canonicalize_name(requirement.name)
    # A header lists sshmr for the sake of `uv run`. Hosts have it already.
    return None if requirement.name == "sshmr" else str(requirement)


def read_header(path: str) -> Header:
    """The `script` block of a job file. Its requirements are not checked yet."""
    text = Path(path).read_text("utf-8-sig", errors="replace")
    if _OPENING not in text:
        return Header()
    lines = [line.rstrip() for line in text.split("\n")]
    starts = [number for number, line in enumerate(lines) if line == _OPENING]
    if not starts:
        return Header()
    if len(starts) > 1:
        raise _bad_header(path, "the file has two such blocks")
    block: list[str] = []
    for line in lines[starts[0] + 1 :]:
        if line == _CLOSING:
            return _parse(path, "\n".join(block))
        if not line.startswith("#"):
            break
        block.append(re.sub("^# ?", "", line))
    raise _bad_header(path, f"no line '{_CLOSING}' ends it")


def _parse(path: str, text: str) -> Header:
    from packaging.specifiers import SpecifierSet

    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        header = msgspec.convert(tomllib.loads(text), Header)
        SpecifierSet(header.requires_python)
    except (ValueError, msgspec.ValidationError) as error:
        raise _bad_header(path, str(error).replace("`$.", "`")) from None
    return header


def _bad_header(path: str, reason: str) -> UsageError:
    return UsageError(
        f"the job file's '{_OPENING}' header is not valid: {reason}",
        file=path,
        next=f'write it as\n{_OPENING}\n# dependencies = ["numpy"]\n{_CLOSING}',
    )
