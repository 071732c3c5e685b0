"""Lists, checks and makes a host's input, before the coordinator plans or resumes a job."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from itertools import chain, count, islice
from typing import Iterator

from sshmr.worker.errors import BadInput, Failure
from sshmr.worker.host.storage import Stepping, digest_of, has_digest
from sshmr.worker.inputs import InputFile, InputFormat, Listing, SplitReader, export, list_files
from sshmr.worker.inputs.limits import BLOCK_BYTES
from sshmr.worker.inputs.patterns import GrepSearch, HadoopSearch, Search
from sshmr.worker.inputs.planned import check_unchanged, opened
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import make_folders
from sshmr.worker.task.environment import task_folder

MAX_TASKS = 100_000


def list_input(
    context: Context,
    patterns: list[str],
    data_dir: str | None,
    input_format: InputFormat | None = None,
    modified_since: float | None = None,
    paged: bool = False,
) -> Listing:
    """Lists the files that the patterns match. The format is the job's unless given."""
    base = os.path.abspath(os.path.expanduser(data_dir or "."))
    search = GrepSearch if context.job["program"] in ("grep", "follow") else Search
    if context.job["hadoop"]:
        search = HadoopSearch
    input_format = input_format or context.job["input_format"]
    listing = list_files(patterns, base, input_format, modified_since, search, paged)
    if not os.path.isdir(base):
        # A mistyped or unmounted folder is not a host that happens to have no matching file.
        absolute = [p for p in listing["unmatched"] if os.path.isabs(os.path.expanduser(p))]
        if absolute != listing["unmatched"]:
            listing["unmatched"] = absolute
            reason = "the data_dir is not a folder that exists"
            listing["unreadable"].append({"path": base, "reason": reason})
    return {**listing, "base": base, "home": os.path.expanduser("~")}


def check_input(context: Context | None, files: list[InputFile]) -> list[tuple[str, str]]:
    """Returns the paths of the files that are no longer what was planned, each with the reason."""
    changed = []
    for file in files:
        try:
            check_unchanged(file)
        except BadInput as error:
            changed.append((file["path"], error.message))
    return changed


def digest_input(context: Context, files: list[InputFile], threads: int) -> dict[str, str]:
    """Returns a digest of all the planned bytes of each file, by its identity."""
    from concurrent.futures import ThreadPoolExecutor

    def digest(file: InputFile) -> tuple[str, str]:
        chunks = export({"file": file, "start": 0, "end": file["size"]}, {"name": "bytes"})
        return file["identity"], digest_of(context.stepping(chunks))

    with ThreadPoolExecutor(threads) as pool:
        return dict(pool.map(digest, files))


def list_parts(context: Context | None, digests: dict[str, str], form: InputFormat) -> Listing:
    """For --from: lists an earlier job's parts. One that is missing or changed is unreadable."""
    stepping: Stepping = context.stepping if context else iter
    listing = list_files(filter(os.path.isfile, digests), "/", form)
    files = listing["files"]
    files[:] = (f for f in files if has_digest(f["path"], digests.get(f["path"], ""), stepping))
    seen = {entry["path"] for entry in [*files, *listing["unreadable"]]}
    for path in sorted(digests.keys() - seen):
        state = "has changed since its job wrote it" if os.path.exists(path) else "is missing"
        listing["unreadable"].append({"path": path, "reason": f"this part {state}"})
    return listing


def find_cuts(
    context: Context | None, files: list[InputFile], form: InputFormat, records: int
) -> list[list[int]]:
    """For --split-lines: returns each file's offsets after every nth record, up to MAX_TASKS."""
    found: list[list[int]] = []
    room = MAX_TASKS
    for file in files:
        cuts: list[int] = []
        with suppress(BadInput):  # the map that meets the fault reports it
            cuts += islice(_cuts(file, form, records, context.stepping if context else iter), room)
        found.append(cuts)
        room -= len(cuts)
    return found


def _cuts(file: InputFile, form: InputFormat, records: int, stepping: Stepping) -> Iterator[int]:
    """Yields the offset at which each later task begins. A record may take several lines."""
    reader = SplitReader({"file": file, "start": 0, "end": file["size"]}, form)
    first_lines = chain.from_iterable(reader.batch_lines for _ in stepping(reader.blocks()))
    with opened(file) as handle:
        chunks = zip(count(0, BLOCK_BYTES), handle.chunks(0, file["size"]))
        line_ends = (at + end.end() for at, chunk in chunks for end in re.finditer(b"\n", chunk))
        line = 1
        for wanted in islice(first_lines, records, None, records):
            yield from islice(line_ends, wanted - line - 1, wanted - line)
            line = wanted


def run_source(
    context: Context, command: str, data_dir: str | None, input_format: InputFormat
) -> InputFile:
    """For --source: runs the command once, and lists its output with the command as `path`."""
    from sshmr.worker.operators.command import CommandOperator  # which a listing does without

    folder = make_folders(context.workspace.root, "sources")
    name = digest_of([os.fsencode(command)])[:16]
    if not os.path.exists(path := os.path.join(folder, name)):
        base = os.path.abspath(os.path.expanduser(data_dir or "."))
        with task_folder(context, f"source-{os.urandom(6).hex()}"):
            if not os.path.isdir(base):
                raise Failure("the data_dir is not a folder that exists", folder=base)
            os.chdir(base)
            os.environ["PWD"] = base
            with open(draft := os.path.join(context.scratch, ".source"), "xb") as output:
                output.writelines(CommandOperator(context, "source command", command).run(()))
            os.rename(draft, path)
    (file,) = list_files([name], folder, input_format)["files"]
    return {**file, "path": command, "live": False}
