"""Frees what a job holds on a host. A process that is killed cannot tidy up after itself."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from importlib import import_module

from sshmr.worker.runtime import processes
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import remove_tree


def discard(context: Context, paths: list[str]) -> None:
    """Removes files and folders from the job's folder."""
    for path in map(context.workspace.path, paths):
        with suppress(OSError):  # a dying process may still write there; the job's end removes it
            if os.path.isdir(path):
                remove_tree(path)
            else:
                os.unlink(path)


def discard_attempt(context: Context, attempt: str) -> None:
    """Removes all that an attempt which did not win was given or has written."""
    uploads = os.listdir(context.workspace.path("uploads"))
    own = [f"uploads/{name}" for name in uploads if name.startswith(f"{attempt}-")]
    written = [f"out/{name}" for name in _output_files([attempt])]
    discard(context, [f"tasks/{attempt}", *written, *own])


def keep_only(context: Context, outputs: list[str], shards: list[str]) -> None:
    """After a lost connection or coordinator: keeps these outputs and shards, and no other data."""
    kept = {"out": _output_files(outputs), "shards": shards}
    for folder in ("out", "shards", "tasks", "uploads", "outbox", "inbox"):
        unwanted = set(os.listdir(context.workspace.path(folder))).difference(kept.get(folder, ()))
        discard(context, [f"{folder}/{name}" for name in unwanted])


def _output_files(attempts: list[str]) -> list[str]:
    return [attempt + suffix for attempt in attempts for suffix in ("", ".index", ".files")]


def remove_job(context: Context, kept: str | None) -> None:
    """Removes the job's folder, and the folder of kept parts where one is named."""
    if os.path.isdir(context.workspace.path("detached")):
        import_module("sshmr.worker.task.detached").stop_runners(context)
    context.workspace.remove()
    if context.job["cache_key"]:
        from sshmr.worker.task import cache

        cache.trim(context)
    if kept:
        remove_tree(os.path.join(context.workspace.work_dir, kept))


def kill_orphans() -> None:
    """Ends the daemons that tasks have left. On Linux, the worker's parent has adopted them."""
    parent = os.getppid()
    for _ in range(100):  # again, since the children of one that is killed are adopted in turn
        orphans = {pid for pid in processes.children_of(parent) if not processes.is_detached(pid)}
        orphans.discard(os.getpid())
        # Should the parent have died, its place is taken by a process that is not sshmr's.
        if not orphans or os.getsid(0) != parent:
            return
        processes.kill_all(orphans)
        time.sleep(0.001)
