"""--from: lists an earlier job's parts, and checks each against its manifest."""

from __future__ import annotations

import os
from typing import Callable

from sshmr.worker.inputs import InputFormat, Listing, list_files
from sshmr.worker.runtime.context import Context
from sshmr.worker.task.parts import has_digest


def list_parts(context: Context, digests: dict[str, str]) -> Listing:
    def step() -> None:
        context.steps += 1

    context.report_progress()
    return checked_parts(digests, context.job["input_format"], step)


def checked_parts(
    digests: dict[str, str], input_format: InputFormat, step: Callable[[], None] = lambda: None
) -> Listing:
    """Takes the digests by path. A part that is missing or has changed is unreadable."""
    listing = list_files(filter(os.path.isfile, digests), "/", input_format)
    listing["files"] = [
        file
        for file in listing["files"]
        if has_digest(file["path"], digests.get(file["path"], ""), step)
    ]
    seen = {entry["path"] for entry in [*listing["files"], *listing["unreadable"]]}
    for path in sorted(digests.keys() - seen):
        state = "has changed since its job wrote it" if os.path.exists(path) else "is missing"
        listing["unreadable"].append({"path": path, "reason": f"this part {state}"})
    return listing
