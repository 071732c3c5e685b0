"""Frees the space that killed work holds. A process that is killed cannot tidy up after itself."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Iterable

from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.protocol import Json
from sshmr.worker.task.prepare import discard


def of_attempt(context: Context, attempt: str) -> Json:
    """Removes all that an attempt which did not win was given or has written."""
    uploads = os.listdir(context.workspace.path("uploads"))
    own = [f"uploads/{name}" for name in uploads if name.startswith(f"{attempt}-")]
    written = [f"out/{name}" for name in _output_files([attempt])]
    return _remove(context, [f"tasks/{attempt}", *written, *own])


def sweep(context: Context, outputs: list[str], shards: list[str]) -> Json:
    """After a lost connection or coordinator: keeps these outputs and shards, and no other data."""
    kept = {"out": _output_files(outputs), "shards": shards}
    for folder in ("out", "shards", "tasks", "uploads", "outbox", "inbox"):
        unwanted = set(os.listdir(context.workspace.path(folder))).difference(kept.get(folder, ()))
        _remove(context, (f"{folder}/{name}" for name in unwanted))
    return {}


def _output_files(attempts: list[str]) -> list[str]:
    return [attempt + suffix for attempt in attempts for suffix in ("", ".index")]


def _remove(context: Context, paths: Iterable[str]) -> Json:
    for path in paths:
        with suppress(OSError):  # a dying process may still write there; the job's end removes it
            discard(context, [path])
    return {}
