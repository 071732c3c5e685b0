"""A host's disk: its free space, the files that stay or go, and the bounds of its caches."""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import time
from contextlib import suppress
from typing import IO, Any, Callable, Iterable, Iterator

from sshmr.worker.errors import Damaged
from sshmr.worker.runtime.calls import write_file
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import claim_private_folder, remove_tree

CHUNK_BYTES = 1 << 20
OUT_SUFFIXES = ("", ".index", ".files")  # of all the files that an attempt writes
CACHE_BYTES = 10 << 30
CACHE_SHARE_OF_SPACE = 0.25
CACHE_UNUSED_SECONDS = 30 * 24 * 3600

Stepping = Callable[[Iterable[Any]], Iterable[Any]]  # `Context.stepping`, where there is one


def chunks_of(file: IO[bytes], size: int = sys.maxsize) -> Iterator[bytes]:
    """Yields the file's next `size` bytes, or as many as it has."""
    while chunk := file.read(min(size, CHUNK_BYTES)):
        size -= len(chunk)
        yield chunk


def digest_of(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def has_digest(path: str, digest: str, stepping: Stepping = iter) -> bool:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return digest_of(stepping(chunks_of(file))) == digest
    return False


def check_part(context: Context, path: str, digest: str) -> None:
    if not has_digest(path, digest, context.stepping):
        raise Damaged("a part is missing or damaged", file=path)


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # some file systems have no hard links
        if not os.path.lexists(target):
            shutil.copy2(source, target)


def surplus_entries(
    cache: str, size_of: Callable[[os.DirEntry[str]], int], most_bytes: int = CACHE_BYTES
) -> Iterator[str]:
    """Yields the entries that a cache must drop to keep its bounds: those used longest ago."""
    entries = sorted(os.scandir(cache), key=lambda entry: -entry.stat().st_mtime)
    sizes = list(map(size_of, entries))
    room = min(most_bytes, CACHE_SHARE_OF_SPACE * (shutil.disk_usage(cache).free + sum(sizes)))
    for entry, size in zip(entries, sizes):
        room -= size
        if room <= 0 or time.time() - entry.stat().st_mtime > CACHE_UNUSED_SECONDS:
            yield entry.path


def check_space(context: Context) -> int:
    """Returns the free bytes. It fails as any write would, if the disk is full."""
    import tempfile

    with tempfile.TemporaryFile(dir=context.workspace.root) as probe:
        probe.write(os.urandom(1 << 20))
    return shutil.disk_usage(context.workspace.root).free


def keep_part(context: Context, attempt: str, digest: str, folder: str, name: str) -> None:
    """For --keep-remote: makes sure that the part is whole, and outside the job's folder."""
    claim_private_folder(folder := os.path.join(context.workspace.work_dir, folder))
    if has_digest(path := os.path.join(folder, name), digest, context.stepping):
        return
    with suppress(FileNotFoundError):
        os.unlink(path)  # damaged, or from an attempt that was revoked
    check_part(context, source := context.workspace.path("out", attempt), digest)
    if os.stat(source).st_nlink > 1:
        shutil.copyfile(source, path)  # the cache has it, and an edit must not reach that
    else:
        os.link(source, path)
    with open(path, "rb") as part:
        os.fsync(part.fileno())


def upload_sizes(context: Context) -> dict[str, int]:
    return {one.name: one.stat().st_size for one in os.scandir(context.workspace.path("uploads"))}


def store_files(context: Context, files: list[tuple[str, bytes]]) -> None:
    for path, content in files:
        write_file(context, path, 0, content)


def discard(context: Context, paths: list[str]) -> None:
    """Removes files and folders from the job's folder."""
    for path in map(context.workspace.path, paths):
        with suppress(OSError):  # a dying process may still write there; the job's end removes it
            if os.path.isdir(path):
                remove_tree(path)
            else:
                os.unlink(path)


def discard_attempt(context: Context, attempt: str) -> None:
    """Removes all of an attempt that did not win, since a killed process cannot tidy up."""
    uploads = os.listdir(context.workspace.path("uploads"))
    own = [f"uploads/{name}" for name in uploads if name.startswith(f"{attempt}-")]
    written = [f"out/{attempt}{suffix}" for suffix in OUT_SUFFIXES]
    discard(context, [f"tasks/{attempt}", *written, *own])


def keep_only(context: Context, outputs: list[str], shards: list[str]) -> None:
    """After a lost connection or coordinator: keeps these outputs and shards, and no other data."""
    kept = {"out": [name + suffix for name in outputs for suffix in OUT_SUFFIXES], "shards": shards}
    for folder in ("out", "shards", "tasks", "uploads", "outbox", "inbox"):
        unwanted = set(os.listdir(context.workspace.path(folder))).difference(kept.get(folder, ()))
        discard(context, [f"{folder}/{name}" for name in unwanted])
