"""The coordinator's cache of distributions, each a zip file in the form that hosts use."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

import platformdirs
from msgspec import Struct

from sshmr.errors import UsageError
from sshmr.worker.packages.imports import SITE_PACKAGES

if TYPE_CHECKING:
    from importlib.metadata import Distribution

UNUSED_SECONDS = 30 * 24 * 3600
_SHEBANG = b"#!/usr/bin/env python3\n"
# Installers start a long path to Python through sh, in lines that Python reads as a string.
_STARTS_PYTHON = re.compile(rb"#![^\n]*python[^\n]*\n|#!/bin/sh\n(?='''exec')")
_INSTALLERS_OWN = re.compile(
    r"[^/]+\.dist-info/(INSTALLER|REQUESTED|RECORD|direct_url\.json|uv_.*)"
)


class Package(Struct, frozen=True):
    name: str
    version: str
    digest: str  # of its files' names and contents

    @property
    def archive(self) -> Path:
        return cache_folder() / f"{self.digest}.zip"


def cache_folder() -> Path:
    # platformdirs would ignore the variable on macOS.
    home = os.environ.get("XDG_CACHE_HOME") or platformdirs.user_cache_dir()
    return Path(home, "sshmr", "packages")


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Writes a file of the cache, which other jobs see whole or not at all."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with open(draft := Path(folder, "draft"), "xb") as file:
            yield file
        draft.replace(path)


def remove_unused(seconds: float = UNUSED_SECONDS) -> None:
    for path in cache_folder().glob("*"):
        with suppress(OSError):  # another job may be removing it too
            if time.time() - path.stat().st_mtime > seconds:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def pack(name: str, distribution: Distribution) -> Package:
    import zipfile

    members = _members(distribution)
    digest = hashlib.sha256()
    for member, content in members.items():
        digest.update(member.encode() + b"\0" + _digest(content))
    package = Package(name, distribution.version, digest.hexdigest())
    with suppress(FileNotFoundError):
        os.utime(package.archive)
        return package
    with (
        writing(package.archive) as file,
        zipfile.ZipFile(
            file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
        ) as archive,
    ):
        for member, content in members.items():
            if isinstance(content, Path):
                archive.write(content, member)
            else:
                entry = zipfile.ZipInfo(member)
                entry.external_attr = (0o700 if member.startswith("bin/") else 0o600) << 16
                archive.writestr(entry, content)
    return package


def _digest(content: Path | bytes) -> bytes:
    if isinstance(content, bytes):
        return hashlib.sha256(content).digest()
    digest = hashlib.sha256()
    with open(content, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.digest()


def _members(distribution: Distribution) -> dict[str, Path | bytes]:
    """The files by their paths in a venv, without what tells where or how they were installed."""
    import csv

    members: dict[str, Path | bytes] = {}
    record = ""
    for listed, *_ in filter(
        None, csv.reader((distribution.read_text("RECORD") or "").split("\n"))
    ):
        # Programs and data lie above site-packages.
        name = (
            re.sub(r"^(\.\./)+", "", listed) if listed[:3] == "../" else f"{SITE_PACKAGES}/{listed}"
        )
        path = Path(str(distribution.locate_file(listed)))
        if listed.endswith(".dist-info/RECORD") and listed.count("/") == 1:
            record = name
        if "__pycache__" in name or _INSTALLERS_OWN.fullmatch(listed):
            continue
        if not path.is_file():
            raise UsageError(
                f"the package {distribution.name} is damaged on this machine",
                missing=str(path),
                next="install it again, or uninstall it",
            )
        members[name] = _portable_program(path) if name.startswith("bin/") else path
    for point in distribution.entry_points:
        if point.group in ("console_scripts", "gui_scripts") and "/" not in point.name:
            owner = point.attr.partition(".")[0]
            call = f"import sys\nfrom {point.module} import {owner}\nsys.exit({point.attr}())\n"
            members[f"bin/{point.name}"] = _SHEBANG + call.encode()
    quoted = (
        os.path.relpath(n, SITE_PACKAGES).replace('"', '""') for n in sorted([*members, record])
    )
    members[record] = "".join(f'"{name}",,\n' for name in quoted).encode()
    return dict(sorted(members.items()))


def _portable_program(path: Path) -> Path | bytes:
    """An installed script names this machine's Python, which a host does not have."""
    with open(path, "rb") as file:
        start = file.read(4096)
        if found := _STARTS_PYTHON.match(start):
            return _SHEBANG + start[found.end() :] + file.read()
    return path
