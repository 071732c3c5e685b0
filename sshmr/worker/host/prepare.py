"""Makes a host ready for a job's tasks, and clears the job away afterwards."""

from __future__ import annotations

import io
import os
import sys
from importlib import import_module
from typing import BinaryIO, List, Tuple

from sshmr.worker.errors import Refusal
from sshmr.worker.host.storage import chunks_of
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import make_folders, remove_tree
from sshmr.worker.spec import PICKLED_STEPS, PROJECT_ARCHIVE
from sshmr.worker.task import cache
from sshmr.worker.task.environment import task_folder
from sshmr.worker.task.program import JobShape, load_program

Files = List[Tuple[str, int, bool]]  # names, sizes, and whether each is executable


def prepare(
    context: Context,
    name: str,
    files: Files,
    content: bytes | None,
    project: str = "",
    rest: str = "",
) -> JobShape:
    """Unpacks the shipped files and loads the job, so that its faults show before any map.

    `content` is all the files' bytes. Where it is None, they were uploaded under `name`. `project`
    is the path of an archive of the caller's files that the host keeps for many jobs, and `rest`
    that of the bytes of all files but the first.
    """
    job, workspace = context.job, context.workspace
    if (needed := job["python_version"]) and tuple(needed) != (found := sys.version_info[:2]):
        raise Refusal(
            "functions from Python {}.{} cannot run under Python {}.{}".format(*needed, *found),
            next="put them in a job file, which travels as source, or set python in the "
            "inventory to the same version",
        )
    workspace.remove_expired()
    cache.trim(context)
    in_use = workspace.path("detached"), workspace.path("files", PICKLED_STEPS)
    if not all(map(os.path.exists, in_use)):  # or runners are using these very files
        if os.path.isdir(folder := workspace.path("files")) and os.listdir(folder):
            remove_tree(folder)
        make_folders(workspace.root, "files")
        if rest:
            with open(rest, "rb") as source:
                _unpack(source, folder, files[1:])
            files = files[:1]
        upload = workspace.path("uploads", name)
        with open(upload, "rb") if content is None else io.BytesIO(content) as sent:
            _unpack(sent, folder, files)
        if content is None:
            os.unlink(upload)
        if project:
            os.symlink(project, os.path.join(folder, PROJECT_ARCHIVE))
    if job["hadoop"] and (archives := job["hadoop"]["archives"]):
        from sshmr.worker.hadoop.archives import unpack_archives

        unpack_archives(context, archives)
    with task_folder(context, name):
        return load_program(context).shape()


def _unpack(source: BinaryIO, folder: str, files: Files) -> None:
    for name, size, executable in files:
        make_folders(folder, os.path.dirname(name))
        with open(path := os.path.join(folder, name), "xb") as target:
            target.writelines(chunks_of(source, size))
        os.chmod(path, 0o700 if executable else 0o600)


def remove_job(context: Context, kept: str | None) -> None:
    """Removes the job's folder, and the folder of kept parts where one is named."""
    if os.path.isdir(context.workspace.path("detached")):
        import_module("sshmr.worker.task.detached").stop_runners(context)
    context.workspace.remove()
    if context.job["cache_key"]:
        cache.trim(context)
    if kept:
        remove_tree(os.path.join(context.workspace.work_dir, kept))
