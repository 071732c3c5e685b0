"""What the coordinator asks about a host's input, before it plans or resumes a job."""

from __future__ import annotations

import hashlib
import os

from sshmr.worker import inputs
from sshmr.worker.runtime.context import Context


class HostListing(inputs.Listing):
    base: str
    home: str


def list_input(context: Context, patterns: list[str], data_dir: str | None) -> HostListing:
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


def check_input(context: Context, files: list[inputs.InputFile]) -> list[tuple[str, str]]:
    return inputs.changed_files(files)


def digest_input(context: Context, files: list[inputs.InputFile], threads: int) -> dict[str, str]:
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
        return dict(pool.map(digest, files))
