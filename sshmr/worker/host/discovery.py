"""What the coordinator asks about a host's input, before it plans or resumes a job."""

from __future__ import annotations

import os

from sshmr.worker import inputs
from sshmr.worker.host.storage import Stepping, digest_of, has_digest
from sshmr.worker.inputs.patterns import GrepSearch, Search
from sshmr.worker.runtime.context import Context


def list_input(
    context: Context,
    patterns: list[str],
    data_dir: str | None,
    input_format: inputs.InputFormat | None = None,
    modified_since: float | None = None,
    paged: bool = False,
) -> inputs.Listing:
    """Lists the files that the patterns match. The format is the job's unless given."""
    base = os.path.abspath(os.path.expanduser(data_dir or "."))
    search = GrepSearch if context.job["program"] == "grep" else Search
    if context.job["hadoop"]:
        from sshmr.worker.hadoop.globs import HadoopSearch

        search = HadoopSearch
    input_format = input_format or context.job["input_format"]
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
    """Returns a digest of all the planned bytes of each file, by its identity."""
    from concurrent.futures import ThreadPoolExecutor

    def digest(file: inputs.InputFile) -> tuple[str, str]:
        chunks = inputs.export({"file": file, "start": 0, "end": file["size"]}, {"name": "bytes"})
        return file["identity"], digest_of(context.stepping(chunks))

    with ThreadPoolExecutor(threads) as pool:
        return dict(pool.map(digest, files))


def list_parts(context: Context, digests: dict[str, str]) -> inputs.Listing:
    return checked_parts(digests, context.job["input_format"], context.stepping)


def checked_parts(
    digests: dict[str, str], input_format: inputs.InputFormat, stepping: Stepping = iter
) -> inputs.Listing:
    """For --from: lists an earlier job's parts. One that is missing or changed is unreadable."""
    listing = inputs.list_files(filter(os.path.isfile, digests), "/", input_format)
    listing["files"] = [
        file
        for file in listing["files"]
        if has_digest(file["path"], digests.get(file["path"], ""), stepping)
    ]
    seen = {entry["path"] for entry in [*listing["files"], *listing["unreadable"]]}
    for path in sorted(digests.keys() - seen):
        state = "has changed since its job wrote it" if os.path.exists(path) else "is missing"
        listing["unreadable"].append({"path": path, "reason": f"this part {state}"})
    return listing
