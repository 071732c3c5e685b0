"""A host's disk: its free space, and the parts that stay on it."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress

from sshmr.worker.runtime.calls import write_file
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import claim_private_folder


def check_space(context: Context) -> int:
    """Returns the free bytes. It fails as any write would, if the disk is full."""
    import tempfile

    with tempfile.TemporaryFile(dir=context.workspace.root) as probe:
        probe.write(os.urandom(1 << 20))
    return shutil.disk_usage(context.workspace.root).free


def is_noexec(folder: str) -> bool:
    return bool(os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0))


def keep_part(context: Context, attempt: str, digest: str, folder: str, name: str) -> None:
    """For --keep-remote: makes sure that the part is whole, and outside the job's folder."""
    from sshmr.worker.task.parts import check_part, is_whole

    context.report_progress()
    claim_private_folder(folder := os.path.join(context.workspace.work_dir, folder))
    if is_whole(context, path := os.path.join(folder, name), digest):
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
    with os.scandir(context.workspace.path("uploads")) as entries:
        return {entry.name: entry.stat().st_size for entry in entries}


def store_files(context: Context, files: list[tuple[str, bytes]]) -> None:
    for path, content in files:
        write_file(context, path, 0, content)
