"""Unpacks what `-archives` ships. Nothing in an archive can write outside its own folder."""

from __future__ import annotations

import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from typing import IO, Iterator, Tuple, Union

from sshmr.worker.errors import Refusal
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import make_folders

_UNREADABLE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)
_CLASHES = (FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError)
# A name, a mode, and the content of a file or the target of a link. A folder has neither.
_Member = Tuple[str, int, Union[IO[bytes], str, None]]


def unpack_archives(context: Context, names: list[str]) -> None:
    """Puts a folder in the place of each of these shipped files."""
    for name in names:
        with open(folder := context.workspace.path("files", name), "rb") as archive:
            os.unlink(folder)
            os.mkdir(folder)
            try:
                _extract(context, _members(archive), os.path.realpath(folder))
            except (*_UNREADABLE, *_CLASHES, KeyError, ValueError) as error:
                cause = str(error).replace(folder + os.sep, "")
                fix = "-archives takes a zip, jar or tar of plain files, folders and links"
                raise Refusal(f"cannot unpack the archive {name}", cause=cause, next=fix) from None


def _members(archive: IO[bytes]) -> Iterator[_Member]:
    try:
        tar = tarfile.open(fileobj=archive)  # noqa: SIM115 (the caller closes the file)
    except tarfile.ReadError:
        zipped = zipfile.ZipFile(archive)
        for info in zipped.infolist():
            mode = info.external_attr >> 16
            if stat.S_ISLNK(mode):
                yield info.filename, mode, os.fsdecode(zipped.read(info))
            else:
                yield info.filename, mode, None if info.is_dir() else zipped.open(info)
        return
    for entry in tar:
        if entry.isdev():
            raise ValueError(f"{entry.name} is a device or a pipe")
        # A hard link is read as the member that it names.
        yield entry.name, entry.mode, entry.linkname if entry.issym() else tar.extractfile(entry)


def _extract(context: Context, members: Iterator[_Member], folder: str) -> None:
    def place(name: str) -> str:
        path = os.path.normpath(os.path.join(folder, name))
        if not (os.path.realpath(path) + os.sep).startswith(folder + os.sep):
            raise ValueError(f"{name} lies outside the archive's folder")
        if path != folder:
            make_folders(folder, os.path.relpath(os.path.dirname(path), folder))
        return path

    links = {}
    for name, mode, content in members:
        context.steps += 1
        if isinstance(content, str):
            links[name] = content
        elif content is None:
            make_folders(folder, os.path.relpath(place(name), folder))
        else:
            with content, open(path := place(name), "wb") as file:
                shutil.copyfileobj(content, file)
            os.chmod(path, 0o700 if mode & 0o111 else 0o600)
    # Last, so that no file is written through one. They may lead out, as a virtualenv's do.
    for name, link in links.items():
        os.symlink(link, place(name))
