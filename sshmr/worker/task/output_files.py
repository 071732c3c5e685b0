"""The files that a task leaves in SSHMR_OUTPUT_DIR, and those that it leaves by mistake.

The former are packed end to end into one file, which the coordinator fetches and takes apart.
"""

from __future__ import annotations

import gc
import hashlib
import os
import stat
import time
from contextlib import suppress
from typing import Iterator

from sshmr.worker.errors import Damaged, Refusal
from sshmr.worker.host.storage import chunks_of, digest_of
from sshmr.worker.runtime import processes
from sshmr.worker.runtime.context import Context
from sshmr.worker.task.report import OutputFile

WORK_FOLDER, OUTPUT_FOLDER = "work", "output"  # beside a task's scratch folder
PACK_SUFFIX = ".files"  # after the name of the attempt's output
NAMED_STRAYS = 3
_SET_ASIDE = "finished"
lent: set[tuple[int, int]] = set()  # the inodes and times of the caller's files in a task's folder


def set_aside(context: Context) -> None:
    """Empties the folder after each input file, so that the next cannot overwrite a result."""
    source, kept = _folder(context, OUTPUT_FOLDER), _folder(context, _SET_ASIDE)
    for name in list(_files_in(source)):
        target = os.path.join(kept, name)
        with suppress(FileExistsError, NotADirectoryError):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if not os.path.lexists(target):
                os.rename(os.path.join(source, name), target)
                continue
        raise same_name(name)


def same_name(name: str) -> Refusal:
    return Refusal(
        "two output files have the same name",
        file=name,
        next="name each after its input's whole path, or after $mapreduce_task_id",
    )


def pack(context: Context, output: str) -> list[OutputFile]:
    set_aside(context)
    kept = _folder(context, _SET_ASIDE)
    if not (names := sorted(_files_in(kept))):
        return []
    _await_writers(kept)
    files: list[OutputFile] = []
    with open(output + PACK_SUFFIX, "xb") as packed:
        for name in names:
            digest = hashlib.sha256()
            with open(path := os.path.join(kept, name), "rb") as file:
                for chunk in context.stepping(chunks_of(file)):
                    packed.write(chunk)
                    digest.update(chunk)
                files.append({"name": name, "bytes": file.tell(), "sha256": digest.hexdigest()})
            os.unlink(path)
    return files


def _await_writers(folder: str) -> None:
    """Waits until no file is open for writing: the gzip of `tee >(gzip >F)` outlasts tee."""
    if os.getpid() in (writers := processes.writers_in(folder)):
        gc.collect()
        if name := processes.writers_in(folder).get(os.getpid()):
            raise Refusal(
                "an output file was still open when its task ended",
                file=name,
                next="close it, as `with open(...)` does",
            )
    while writers and processes.writers_in(folder):
        time.sleep(0.01)


def check_pack(context: Context, output: str, files: list[OutputFile]) -> None:
    with open(output + PACK_SUFFIX, "rb") as packed:
        for file in files:
            if digest_of(context.stepping(chunks_of(packed, file["bytes"]))) != file["sha256"]:
                raise Damaged("an output file is damaged", file=file["name"])


def strays(context: Context) -> list[str]:
    """Names what the task wrote into its own folder, which is about to be removed."""
    with suppress(FileNotFoundError):
        work, shipped = _folder(context, WORK_FOLDER), os.listdir(context.workspace.path("files"))
        found = set(os.listdir(work)).difference(shipped)
        return sorted(name for name in found if not _is_lent(f"{work}/{name}"))[:NAMED_STRAYS]
    return []


def _is_lent(path: str) -> bool:
    if lent and os.path.isdir(path) and not os.path.islink(path):
        return all(_is_lent(f"{path}/{name}") for name in os.listdir(path))
    return (os.lstat(path).st_ino, os.lstat(path).st_mtime_ns) in lent


def _folder(context: Context, name: str) -> str:
    return os.path.join(os.path.dirname(context.scratch), name)


def _files_in(path: str, name: str = "") -> Iterator[str]:
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(mode := os.lstat(path).st_mode):
            for child in os.listdir(path):
                yield from _files_in(os.path.join(path, child), os.path.join(name, child))
        elif name and stat.S_ISREG(mode):
            yield name
        else:
            raise Refusal(
                "SSHMR_OUTPUT_DIR may hold only files and folders",
                file=name or "SSHMR_OUTPUT_DIR",
                next="copy a file there, instead of linking to it",
            )
