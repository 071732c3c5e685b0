"""The coordinator's cache of distributions, each a zip file in the form that hosts use."""

import csv
import hashlib
import io
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

import platformdirs
from msgspec import Struct

from sshmr.errors import UsageError
from sshmr.worker.host.storage import CACHE_UNUSED_SECONDS, chunks_of, digest_of
from sshmr.worker.packages.imports import SITE_PACKAGES

if TYPE_CHECKING:
    from importlib.metadata import Distribution

Members = dict[str, Path | bytes]  # the content of files, by their paths in a venv
# Installers start a long path to Python through sh, in lines that Python reads as a string.
_STARTS_PYTHON = re.compile(rb"#![^\n]*python[^\n]*\n|#!/bin/sh\n(?='''exec')")
_RECORD = re.compile(rf"{SITE_PACKAGES}/[^/]+\.dist-info/RECORD")
INSTALLERS_OWN = re.compile(r"[^/]+\.dist-info/(INSTALLER|REQUESTED|direct_url\.json|uv_.*)")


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


def remove_unused() -> None:
    for path in cache_folder().glob("*"):
        with suppress(OSError):  # another job may be removing it too
            if time.time() - path.stat().st_mtime > CACHE_UNUSED_SECONDS:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def pack(distributions: Mapping[str, "Distribution"]) -> list[Package]:
    """Puts each in the cache. Of a file that several hold, all get the content of the last."""
    members = {name: _members(distribution) for name, distribution in distributions.items()}
    venv = {member: content for own in members.values() for member, content in own.items()}
    return [
        _archive(name, distribution.version, {member: venv[member] for member in members[name]})
        for name, distribution in sorted(distributions.items())
    ]


def _archive(name: str, version: str, members: Members) -> Package:
    from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

    digest = hashlib.sha256()
    for member, content in members.items():
        with open(content, "rb") if isinstance(content, Path) else io.BytesIO(content) as source:
            digest.update(member.encode() + b"\0" + bytes.fromhex(digest_of(chunks_of(source))))
    package = Package(name, version, digest.hexdigest())
    with suppress(FileNotFoundError):
        os.utime(package.archive)
        return package
    with writing(package.archive) as file, ZipFile(file, "w", strict_timestamps=False) as archive:
        for member, content in members.items():
            if isinstance(content, Path):
                archive.write(content, member, ZIP_DEFLATED, compresslevel=1)
            else:
                entry = ZipInfo(member)
                entry.external_attr = (0o700 if member.startswith("bin/") else 0o600) << 16
                archive.writestr(entry, content)
    return package


def _members(distribution: "Distribution") -> Members:
    """Lists its files, without what tells where or how they were installed."""
    members: Members = {}
    rows = csv.reader((distribution.read_text("RECORD") or "").split("\n"))
    for listed in sorted(row[0] for row in rows if row):
        # Programs and data lie above site-packages.
        name = re.sub(rf"^{SITE_PACKAGES}/(\.\./)+", "", f"{SITE_PACKAGES}/{listed}")
        if "__pycache__" in name or INSTALLERS_OWN.fullmatch(listed):
            continue
        if not (path := Path(str(distribution.locate_file(listed)))).is_file():
            raise UsageError(
                f"the package {distribution.name} is damaged on this machine",
                missing=str(path),
                next="install it again, or uninstall it",
            )
        members[name] = _portable_program(path) if name.startswith("bin/") else path
    quoted = [os.path.relpath(name, SITE_PACKAGES).replace('"', '""') for name in members]
    record = "".join(f'"{name}",,\n' for name in quoted).encode()
    return members | dict.fromkeys(filter(_RECORD.fullmatch, members), record)


def _portable_program(path: Path) -> Path | bytes:
    """Has a script start the venv's Python, in place of this machine's."""
    with open(path, "rb") as file:
        if found := _STARTS_PYTHON.match(file.read(4096)):
            return b"#!/usr/bin/env python3\n" + found.string[found.end() :] + file.read()
    return path
