"""The operations around the tasks: preparing a host, looking at its input, and tidying up."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from contextlib import suppress

from sshmr.worker import inputs
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.protocol import Json
from sshmr.worker.runtime.workspace import claim_private_folder, make_folders, remove_tree
from sshmr.worker.task import cache
from sshmr.worker.task.environment import load_stages, task_folder
from sshmr.worker.task.parts import check_part, is_whole


def prepare(context: Context, name: str, files: list[tuple[str, int, bool]]) -> Json:
    """Unpacks the shipped files and loads the job, so that its faults show before any map."""
    workspace = context.workspace
    workspace.remove_expired()
    cache.trim(context)
    remove_tree(workspace.path("files"))
    os.mkdir(workspace.path("files"))
    if files:
        _unpack(workspace.path("uploads", name), workspace.path("files"), files)
    if (rules := context.job["hadoop"]) and rules["archives"]:
        from sshmr.worker.hadoop.archives import unpack_archives

        unpack_archives(context, rules["archives"])
    with task_folder(context, name, {}):
        stages = load_stages(context)
    steps = [stage.writes.step for stage in stages if stage.writes]
    return {
        "shuffles": [(step.reducers, bool(step.total_order)) for step in steps],
        "maps_by_command": any(isinstance(mapper, str) for mapper in stages[0].mappers),
    }


def _unpack(archive: str, folder: str, files: list[tuple[str, int, bool]]) -> None:
    with open(archive, "ab+") as source:  # empty files alone were sent as nothing
        source.seek(0)
        for name, size, executable in files:
            make_folders(folder, os.path.dirname(name))
            with open(path := os.path.join(folder, name), "xb") as target:
                while size and (chunk := source.read(min(size, 1 << 20))):
                    size -= target.write(chunk)
            os.chmod(path, 0o700 if executable else 0o600)
    os.unlink(archive)


def list_input(context: Context, patterns: list[str], data_dir: str | None) -> Json:
    base = os.path.abspath(os.path.expanduser(data_dir or "."))
    list_files = inputs.list_files
    if context.job["hadoop"]:
        from sshmr.worker.hadoop.globs import list_files
    listing = list_files(patterns, base, context.job["input_format"])
    if not os.path.isdir(base):
        # A mistyped or unmounted folder is not a host that happens to have no matching file.
        absolute = [p for p in listing["unmatched"] if os.path.isabs(os.path.expanduser(p))]
        if absolute != listing["unmatched"]:
            listing["unmatched"] = absolute
            reason = "the data_dir is not a folder that exists"
            listing["unreadable"].append({"path": base, "reason": reason})
    return {**listing, "base": base, "home": os.path.expanduser("~")}


def check_input(context: Context, files: list[inputs.InputFile]) -> Json:
    return {"changed": inputs.changed_files(files)}


def digest_input(context: Context, files: list[inputs.InputFile], threads: int) -> Json:
    """A digest of all the planned bytes of each file, by its identity."""
    from concurrent.futures import ThreadPoolExecutor

    whole: inputs.InputFormat = {"name": "whole", "encoding": None, "delimiter": None}

    def digest(file: inputs.InputFile) -> tuple[str, str]:
        found = hashlib.sha256()
        for chunk in inputs.export({"file": file, "start": 0, "end": file["size"]}, whole):
            found.update(chunk)
            context.steps += 1
        return file["identity"], found.hexdigest()

    context.report_progress()
    with ThreadPoolExecutor(threads) as pool:
        return {"digests": dict(pool.map(digest, files))}


def check_space(context: Context) -> Json:
    """Fails as any write would, if the disk is full."""
    with tempfile.TemporaryFile(dir=context.workspace.root) as probe:
        probe.write(os.urandom(1 << 20))
    return {"free": shutil.disk_usage(context.workspace.root).free}


def keep_part(context: Context, attempt: str, digest: str, folder: str, name: str) -> Json:
    """For --keep-remote: makes sure that the part is whole, and outside the job's folder."""
    context.report_progress()
    claim_private_folder(folder := os.path.join(context.workspace.work_dir, folder))
    if is_whole(context, path := os.path.join(folder, name), digest):
        return {"path": path}
    with suppress(FileNotFoundError):
        os.unlink(path)  # damaged, or from an attempt that was revoked
    check_part(context, source := context.workspace.path("out", attempt), digest)
    if os.stat(source).st_nlink > 1:
        shutil.copyfile(source, path)  # the cache has it, and an edit must not reach that
    else:
        os.link(source, path)
    with open(path, "rb") as part:
        os.fsync(part.fileno())
    return {"path": path}


def discard(context: Context, paths: list[str]) -> Json:
    for path in map(context.workspace.path, paths):
        if os.path.isdir(path):
            remove_tree(path)
        with suppress(FileNotFoundError):
            os.unlink(path)
    return {}


def remove(context: Context, kept: str | None) -> Json:
    """Removes the job's folder, and the folder of kept parts where one is named."""
    context.workspace.remove()
    if context.job["cache_key"]:
        cache.trim(context)
    if kept:
        remove_tree(os.path.join(context.workspace.work_dir, kept))
    return {}
