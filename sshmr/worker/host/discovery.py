"""What the coordinator asks about a host's input, before it plans or resumes a job."""

from __future__ import annotations

import hashlib
import os

from sshmr.worker import inputs
from sshmr.worker.runtime.context import Context
from sshmr.worker.task.framework import framework_of


def list_input(
    context: Context,
    patterns: list[str],
    data_dir: str | None,
    input_format: inputs.InputFormat | None = None,
    modified_since: float | None = None,
    paged: bool = False,
) -> inputs.Listing:
    """The format is the job's unless given."""
    base = os.path.abspath(os.path.expanduser(data_dir or "."))
    search, input_format = framework_of(context).search, input_format or context.job["input_format"]
    listing = inputs.list_files(patterns, base, input_format, modified_since, search, paged)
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

    def digest(file: inputs.InputFile) -> tuple[str, str]:
        found = hashlib.sha256()
        for chunk in inputs.export(
            {"file": file, "start": 0, "end": file["size"]}, {"name": "bytes"}
        ):
            found.update(chunk)
            context.steps += 1
        return file["identity"], found.hexdigest()

    context.report_progress()
    with ThreadPoolExecutor(threads) as pool:
        return dict(pool.map(digest, files))
