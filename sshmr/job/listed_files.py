"""Decides which of the files that the hosts listed are one and the same, so each is read once."""

import os
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sshmr.errors import BadInputPath, UsageError
from sshmr.inventory import fold_hosts
from sshmr.job.plan import COORDINATOR, FileTable, PlannedFile
from sshmr.worker.inputs import InputFile
from sshmr.worker.inputs.listing import path_on_server

GROWING_SECONDS = 600  # a file that was written this recently may differ between two listings


class ListedFile(NamedTuple):
    host: str
    file: InputFile
    name: str | None = None  # for shared input: what other hosts' copies are called


def shared_name(path: str, pattern: str, base: str, home: str) -> str:
    """Hosts with different homes or data folders still agree on a file's place within them."""
    if os.path.isabs(pattern):
        return path
    if pattern.startswith("~"):
        return "~/" + os.path.relpath(path, home)
    return os.path.relpath(path, base)


def distinct_files(shared: Iterable[ListedFile], own: Iterable[ListedFile]) -> FileTable:
    """Each file once. `own` ends with the uploads."""
    groups = _group_copies(shared)
    taken = {entry.file["identity"] for group in groups for entry in group}
    owners: dict[str, str] = {}
    mounted: dict[int, ListedFile] = {}  # files on network mounts, by inode

    def distinct() -> Iterator[PlannedFile]:
        yield from map(_shared_file, groups)
        for entry in own:
            host, file, _ = entry
            if file["identity"] in taken:
                continue
            if (owner := owners.get(file["identity"])) is None:
                owners[file["identity"]] = host
                if path_on_server(file["identity"]):
                    mounted.setdefault(file["inode"], entry)
                yield PlannedFile({host: file})
            elif host not in (owner, COORDINATOR):
                raise seen_twice(ListedFile(owner, file), host)

    files = FileTable(distinct())
    for file in files if mounted else ():
        for host, view in file.views.items():
            other = mounted.get(view["inode"])
            if other and other.host != host and _is_served_as(view, other.file):
                raise seen_twice(other, host or "this machine")
    return files


def _is_served_as(file: InputFile, mounted: InputFile) -> bool:
    """Identities differ for a file that grows between listings, and on the file server itself."""
    served = path_on_server(mounted["identity"]) or ""
    path = path_on_server(file["identity"]) or file["real_path"]
    if not (served.startswith("/") and path.endswith(served)):
        return False
    is_growing = max(file["mtime_ns"], mounted["mtime_ns"]) / 1e9 > time.time() - GROWING_SECONDS
    return is_growing or all(file[name] == mounted[name] for name in ("size", "mtime_ns", "ends"))


def seen_twice(first: ListedFile, other_host: str) -> BadInputPath:
    return BadInputPath(
        f"{fold_hosts([first.host, other_host])} see the very same file, "
        "which would be counted twice",
        file=first.file["path"],
        next="use --shared-input in place of -i, so that each file is read once",
    )


def _group_copies(entries: Iterable[ListedFile]) -> list[list[ListedFile]]:
    groups: dict[tuple[str, str | None], list[ListedFile]] = {}
    for entry in entries:
        keys = ("name", entry.name), ("identity", entry.file["identity"])
        by_name, by_identity = map(groups.get, keys)
        group = by_name or by_identity or []
        joining = by_identity if by_identity and by_identity is not group else []
        for member in [*joining, entry]:
            group.append(member)
            groups["name", member.name] = groups["identity", member.file["identity"]] = group
    return list({id(group): group for group in groups.values()}.values())


def _shared_file(group: list[ListedFile]) -> PlannedFile:
    smallest = min(group, key=lambda entry: entry.file["size"])
    views: dict[str, InputFile] = {}
    for host, file, _ in group:
        if (file["size"], file["ends"]) == (smallest.file["size"], smallest.file["ends"]):
            views.setdefault(host, file)
        elif file["identity"] != smallest.file["identity"]:  # or else it grew between listings
            raise copies_differ(smallest, host)
    return PlannedFile(views)


def copies_differ(entry: ListedFile, other_host: str) -> UsageError:
    return UsageError(
        f"the shared input {entry.name} differs between {entry.host} and {other_host}",
        next="make the copies equal, or use -i to read each host's own file",
    )


def mere_copies(shared: Iterable[ListedFile]) -> Iterator[list[ListedFile]]:
    """The sets of distinct files that the plan takes for one, as they were planned."""
    for group in _group_copies(shared):
        copies: dict[str, ListedFile] = {}
        for entry in sorted(group, key=lambda entry: entry.file["size"]):
            copies.setdefault(entry.file["identity"], entry)
        if len(copies) > 1:
            yield list(copies.values())
