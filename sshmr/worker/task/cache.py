"""`--incremental`: maps' outputs, kept on the host under a key of all that went into them."""

from __future__ import annotations

import json
import os
import re
import sys
from collections import deque
from contextlib import suppress
from itertools import chain
from typing import cast

from sshmr.worker.errors import Damaged
from sshmr.worker.host.storage import OUT_SUFFIXES, check_part, digest_of, discard, surplus_entries
from sshmr.worker.inputs import SplitReader, format_for
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import claim_private_folder, remove_tree
from sshmr.worker.shuffle.pieces import read_index, seal, unseal
from sshmr.worker.shuffle.runs import read_blocks
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task.output_files import check_pack
from sshmr.worker.task.program import Destination
from sshmr.worker.task.report import Report

# Any variable may reach the mapper, so all count but those that name a task, login or terminal.
_FLEETING = re.compile(
    r"mapreduce_\w+|SSHMR_OUTPUT_DIR|TMPDIR|(OLD)?PWD|SHLVL|_"
    r"|SSH_(CLIENT|CONNECTION|TTY|AUTH_SOCK|AGENT_PID|USER_AUTH)|XDG_SESSION_\w+|KRB5CCNAME"
    r"|DBUS_SESSION_BUS_ADDRESS|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID"
    r"|TMUX(_PANE)?|STY|WINDOWID|GPG_TTY|I?TERM_SESSION_ID|(GNOME_TERMINAL|VSCODE)_\w+"
)


def _folder(context: Context) -> str:
    return os.path.join(context.workspace.work_dir, f"sshmr-cache-{os.getuid()}")


def key_for(context: Context, task_splits: list[TaskSplit], partitioning: object) -> str:
    fingerprints = [_fingerprint(context, task_split) for task_split in task_splits]
    variables = sorted(item for item in os.environ.items() if not _FLEETING.fullmatch(item[0]))
    return _digest([context.job["cache_key"], sys.version, variables, partitioning, fingerprints])


def _digest(value: object) -> str:
    return digest_of([json.dumps(value).encode()])


def _fingerprint(context: Context, task_split: TaskSplit) -> list[object]:
    """Returns what tells this split's content from any other. Unlike mtime, ctime cannot be set."""
    split, file = task_split["split"], task_split["split"]["file"]
    place = [split["start"], split["end"], split.get("format")]
    known = [*place, file["size"], file["mtime_ns"], file["inode"], file["ends"]]
    sees_path = format_for(context.job["input_format"]).by_argument
    if sees_path or not context.job["ignore_names"]:
        return [*known, file["path"], file.get("ctime_ns")]
    # A rename moves ctime too, so the content decides. It is read once for each ctime.
    claim_private_folder(_folder(context))
    entry = os.path.join(_folder(context), _digest([*known, file.get("ctime_ns")]))
    with suppress(FileNotFoundError), open(os.path.join(entry, "content"), "rb") as stored:
        if saved := unseal(stored.read()):
            os.utime(entry)
            return [*known, saved["digest"]]
    copy = context.workspace.path(task_split["copy"]) if task_split["copy"] else None
    reader = SplitReader(split, context.job["input_format"], copy)
    digest = digest_of(context.stepping(reader.stored_bytes()))
    with suppress(OSError):
        os.makedirs(entry, exist_ok=True)
        with open(os.path.join(entry, "content"), "wb") as stored:
            stored.write(seal({"digest": digest}))
    return [*known, digest]


def restore(context: Context, key: str, splits: list[TaskSplit], to: Destination) -> Report | None:
    """Gives the attempt an earlier one's output, if that is still whole."""
    claim_private_folder(_folder(context))
    entry, output = os.path.join(_folder(context), key), to.path
    try:
        with open(os.path.join(entry, "result"), "rb") as file:
            if (result := unseal(file.read())) is None:
                raise Damaged("the cached result is damaged")
        for name in set(os.listdir(entry)) - {"result"}:
            os.link(os.path.join(entry, name), output + name[len("output") :])
        if "files" in result:
            check_pack(context, output, result["files"])
        if to.partitioning is None:
            check_part(context, output, result["produced"][2])
        else:
            runs = chain.from_iterable(read_index(output)[0].values())
            deque(context.stepping(read_blocks(runs)), maxlen=0)  # which checks them
        os.utime(entry)
    except (FileNotFoundError, Damaged):
        remove_tree(entry)
        discard(context, [output + suffix for suffix in OUT_SUFFIXES])
        return None
    sys.stderr.write(result.pop("log"))  # a warning holds for as long as the output is used
    # Files are numbered anew in each plan.
    read = [(split["file"], *old[1:]) for split, old in zip(splits, result["read"])]
    return cast(Report, {**result, "read": read, "cached": True})


def store(context: Context, key: str, attempt: str, result: Report, log: str) -> None:
    """Keeps the attempt's output. A cache that cannot be written is no reason to fail."""
    draft = context.workspace.path("tasks", f"{attempt}.cached")
    output = context.workspace.path("out", attempt)
    with suppress(OSError):
        os.mkdir(draft)
        for suffix in OUT_SUFFIXES:
            with suppress(FileNotFoundError):
                os.link(output + suffix, os.path.join(draft, "output" + suffix))
        with open(os.path.join(draft, "result"), "xb") as file:
            file.write(seal({**result, "log": log}))
        os.rename(draft, os.path.join(_folder(context), key))


def trim(context: Context) -> None:
    """Drops the entries that were used longest ago, down to the bounds."""
    folder = _folder(context)
    with suppress(OSError):  # another job may be trimming too
        if os.lstat(folder).st_uid != os.getuid() or os.path.islink(folder):
            return
        for entry in surplus_entries(folder, lambda e: sum(map(os.path.getsize, os.scandir(e)))):
            remove_tree(entry)


def clear(context: Context) -> None:
    if os.path.lexists(folder := _folder(context)):
        claim_private_folder(folder)
        remove_tree(folder)
