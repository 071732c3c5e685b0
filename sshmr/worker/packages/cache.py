"""The host's cache of packages.

An entry is a venv of the worker's Python, with several distributions in it. It is built in the
job's folder and moved into the cache by one rename, so no job ever sees half of one. A distribution
that another entry holds is linked from there and not sent again. A job's folder links to its
entry, and nothing removes an entry while such a link exists.
"""

from __future__ import annotations

import errno
import json
import os
import site
import sys
import zlib
from contextlib import suppress
from typing import Dict, Tuple, TypedDict

from sshmr.worker.errors import Damaged, Refusal
from sshmr.worker.host.storage import CACHE_BYTES, digest_of, discard, link_or_copy, surplus_entries
from sshmr.worker.packages.imports import JOB_LINK, SITE_PACKAGES, entry_of
from sshmr.worker.runtime import workspace
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import is_noexec, make_folders, remove_tree

_LISTINGS = ".sshmr-listings"  # in an entry: one for each distribution, as old as its last check

Listing = Dict[str, Tuple[int, int]]  # the size and checksum of each file


class Platform(TypedDict):
    """All that decides which wheels a host can use."""

    python: list[int]
    abi: str  # such as "cpython-312" or "cpython-313t"
    system: str  # "glibc", "musl", "macos", or the kernel's name
    release: list[int]  # of glibc or macOS
    machine: str


def describe_platform(_: Context | None = None) -> Platform:
    system, release, machine = sys.platform, "", os.uname().machine
    if sys.platform == "darwin":
        import platform

        system, release = "macos", platform.mac_ver()[0]
    elif sys.platform == "linux":
        try:
            system, release = (os.confstr("CS_GNU_LIBC_VERSION") or "").split()
        except (OSError, ValueError):
            system = "musl"
    if sys.maxsize < 1 << 32:  # a 32-bit Python may run on a 64-bit kernel
        machine = {"x86_64": "i686", "aarch64": "armv7l", "armv8l": "armv7l"}.get(machine, machine)
    return {
        "python": list(sys.version_info[:3]),
        "abi": f"{sys.implementation.cache_tag}{sys.abiflags}",
        "system": system,
        "release": [int(part) for part in release.split(".")[:2] if part.isdigit()],
        "machine": machine,
    }


def install(context: Context, digests: list[str], uploads: dict[str, str]) -> list[str]:
    """Gives the job an environment of these distributions, or says which must be sent first.

    `uploads` has the paths, within the job's folder, of the archives that have been sent.
    """
    if not _use(context, entry := _entry_for(context, digests), digests):
        draft = context.workspace.path("tasks", f"packages-{os.urandom(8).hex()}")
        try:
            if lacking := _build(context, draft, digests, uploads):
                return lacking
            _publish(context, draft, entry, digests)
        finally:
            remove_tree(draft)
    discard(context, list(uploads.values()))
    _trim(context, CACHE_BYTES)
    return []


def use_cached(context: Context, distribution: str) -> bool:
    """Gives the job an environment that has this name and version, if the cache has one."""
    with suppress(OSError):
        for entry in (entry.path for entry in list(os.scandir(_folder(context)))):
            if os.path.isdir(f"{entry}/{SITE_PACKAGES}/{distribution}.dist-info"):
                digests = [name for name in os.listdir(f"{entry}/{_LISTINGS}") if name != "python"]
                if entry == _entry_for(context, digests) and _use(context, entry, digests):
                    return True
    return False


def _entry_for(context: Context, digests: list[str]) -> str:
    """Returns its path. Hosts of several platforms may share one disk."""
    name = digest_of([json.dumps([sorted(digests), sys.executable, describe_platform()]).encode()])
    return os.path.join(_folder(context), name[:32])


def _use(context: Context, entry: str, digests: list[str]) -> bool:
    """Links the job to the entry, so that it stays, and then tells whether it is whole."""
    workspace.claim_private_folder(_folder(context))
    make_folders(context.workspace.root, "tasks")
    os.symlink(entry, link := context.workspace.path("tasks", f"link-{os.urandom(8).hex()}"))
    os.replace(link, context.workspace.path(JOB_LINK))
    with suppress(FileNotFoundError):
        os.utime(entry)
    return _is_whole(entry, digests)


def _folder(context: Context) -> str:
    return os.path.join(context.workspace.work_dir, f"sshmr-cache-{os.getuid()}-packages")


def _is_whole(entry: str, digests: list[str]) -> bool:
    return all(_whole_listing(entry, name) for name in ["python", *digests])


def _whole_listing(entry: str, digest: str) -> Listing | None:
    """Lists a distribution's files, unless one is changed or gone, as /var/tmp's cleaners leave it.

    Every change moves a file's ctime, so contents are read only where that is past the last check.
    """
    with suppress(OSError, ValueError), open(path := f"{entry}/{_LISTINGS}/{digest}") as file:
        listing: Listing = json.load(file)
        checked = os.stat(path).st_mtime_ns
        for name, expected in listing.items():
            is_touched = os.stat(f"{entry}/{name}").st_ctime_ns >= checked
            if is_touched and _measure(f"{entry}/{name}") != tuple(expected):
                return None
        os.utime(path)
        for folder in {os.path.dirname(name) for name in listing if name.endswith(".py")}:
            _drop_changed_bytecode(f"{entry}/{folder}/__pycache__")
        return listing
    return None


def _drop_changed_bytecode(folder: str) -> None:
    """Removes the files that are newer than the folder, into which Python only renames them."""
    with suppress(FileNotFoundError):
        written = os.stat(folder).st_mtime_ns
        for file in [file for file in os.scandir(folder) if file.stat().st_mtime_ns > written]:
            os.unlink(file.path)


def _measure(path: str) -> tuple[int, int]:
    """Returns the file's size, and a checksum of its mode and content."""
    with open(path, "rb") as file:
        checksum = os.stat(path).st_mode
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
        return file.tell(), checksum


def _build(context: Context, draft: str, digests: list[str], uploads: dict[str, str]) -> list[str]:
    """Fills the draft. Returns the distributions that are neither uploaded nor in the cache."""
    os.mkdir(draft, 0o700)
    files = {"python": _make_venv(draft)}
    for digest in digests:
        if digest in uploads:
            files[digest] = _unpack(context, context.workspace.path(uploads[digest]), draft)
        elif linked := _link_from_cache(context, digest, draft):
            files[digest] = linked
    for digest, names in files.items():
        with open(os.path.join(make_folders(draft, _LISTINGS), digest), "x") as file:
            json.dump({name: _measure(f"{draft}/{name}") for name in names}, file)
    return [digest for digest in digests if digest not in files]


def _make_venv(draft: str) -> list[str]:
    """Makes a venv of this Python, for which the wheels were chosen, and lists its files."""
    import venv

    make_folders(draft, SITE_PACKAGES)
    flag = "t" if "t" in sys.abiflags else ""
    os.symlink("python", f"{draft}/lib/python{sys.version_info[0]}.{sys.version_info[1]}{flag}")
    venv.create(draft, symlinks=True)
    # What this Python has comes after, even where it is a venv itself.
    folders = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    with open(os.path.join(draft, hosts_own := f"{SITE_PACKAGES}/~host.pth"), "x") as file:
        file.writelines(f"import site; site.addsitedir({folder!a})\n" for folder in folders)
    return ["pyvenv.cfg", "bin/python", "bin/python3", hosts_own]


def _unpack(context: Context, path: str, draft: str) -> list[str]:
    import zipfile

    noexec = is_noexec(draft)
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                executable = member.external_attr >> 16 & 0o100
                if noexec and (executable or member.filename.endswith(".so")):
                    message = "packages cannot run from a disk that is mounted noexec"
                    fix = "set another work_dir in the inventory"
                    raise Refusal(message, folder=context.workspace.work_dir, next=fix)
                # A file that two distributions share may be linked to another entry.
                if not os.path.lexists(os.path.join(draft, member.filename)):
                    os.chmod(archive.extract(member, draft), 0o700 if executable else 0o600)
                context.steps += 1
            return archive.namelist()
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise Damaged(f"a package arrived damaged: {error}") from None


def _link_from_cache(context: Context, digest: str, draft: str) -> list[str]:
    """Takes a distribution from an entry that has it, and lists its files."""
    for entry in list(os.scandir(_folder(context))):
        with suppress(FileNotFoundError):  # another job has just removed that entry
            if listing := _whole_listing(entry.path, digest):
                for name in listing:
                    make_folders(draft, os.path.dirname(name))
                    link_or_copy(os.path.join(entry, name), os.path.join(draft, name))
                    context.steps += 1
                return list(listing)
    return []


def _publish(context: Context, draft: str, entry: str, digests: list[str]) -> None:
    """Makes the draft the entry, unless another job or host has been quicker."""
    while not _is_whole(entry, digests):
        try:
            return os.rename(draft, entry)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        if not _is_whole(entry, digests):
            _remove(context, entry, even_in_use=True)


def _remove(context: Context, entry: str, even_in_use: bool = False) -> None:
    """Takes the entry out of the cache in one step."""
    aside = context.workspace.path("tasks", f"packages-{os.urandom(8).hex()}")
    with suppress(OSError):
        os.rename(entry, aside)
        if not even_in_use and _is_in_use(context, entry):  # since the caller looked
            os.rename(aside, entry)
    remove_tree(aside)


def _is_in_use(context: Context, entry: str) -> bool:
    """Tells whether any job links to it, by its name, as hosts may mount one disk differently."""
    top = context.workspace.work_dir
    used = (entry_of(f"{top}/{job}") for job in os.listdir(top) if job.startswith("sshmr-"))
    return os.path.basename(entry) in map(os.path.basename, used)


def _size(entry: os.DirEntry[str]) -> int:
    total = 0
    with suppress(OSError, ValueError):
        for listing in list(os.scandir(os.path.join(entry, _LISTINGS))):
            with open(listing) as file:
                total += sum(size for size, _ in json.load(file).values())
    return total


def _trim(context: Context, most_bytes: int) -> None:
    """Drops the entries that were used longest ago, down to the bounds."""
    with suppress(OSError):  # another job may be trimming too
        for entry in surplus_entries(_folder(context), _size, most_bytes):
            if not _is_in_use(context, entry):
                _remove(context, entry)


def clear(context: Context) -> bool:
    """Removes the cache. False if some of it has to stay, since another job is using it."""
    if os.path.lexists(cache := _folder(context)):
        workspace.claim_private_folder(cache)
        with suppress(FileNotFoundError):
            os.unlink(context.workspace.path(JOB_LINK))
        _trim(context, 0)
        with suppress(OSError):
            os.rmdir(cache)
    return not os.path.lexists(cache)
