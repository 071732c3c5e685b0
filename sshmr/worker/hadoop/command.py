"""Runs a command as Hadoop does: with its variables, no shell, and judged by its status alone."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import zlib
from contextlib import contextmanager, suppress
from typing import Iterator

from sshmr.worker.errors import Failure, Refusal
from sshmr.worker.operators.command import CommandOperator
from sshmr.worker.runtime.context import Context

_ONE_MEANS_NO_MATCH = re.compile(r"\b(\w*grep|rg|ag|look)\b")
_SHELL_SYNTAX = re.compile(r"""(^| )'(\|\|?|&&|;|[12]?[<>].*?)'( |$)""")  # as shlex.join quotes it
_OLD_NAMES = {
    "mapreduce_job_id": "mapred_job_id",
    "mapreduce_job_local_dir": "job_local_dir",
    "mapreduce_task_id": "mapred_tip_id",
    "mapreduce_task_attempt_id": "mapred_task_id",
    "mapreduce_task_partition": "mapred_task_partition",
    "mapreduce_task_ismap": "mapred_task_is_map",
    "mapreduce_task_output_dir": "mapred_work_output_dir",
}


class HadoopOperator(CommandOperator):
    def _execute(self, feed: Iterator[bytes], *_: object) -> Iterator[bytes]:
        status = yield from self._exchange(_words(self.context, self.text), feed, None)
        if status and status not in self.context.job["ok_exit"]:
            hint = ""
            if _SHELL_SYNTAX.search(self.text):
                hint = "as in Hadoop, no shell runs the command; write sh -c '...' to have one"
            elif status == 1 and _ONE_MEANS_NO_MATCH.search(self.text):
                hint = "if 1 means no match, add -D stream.non.zero.exit.is.failure=false"
            raise self._failure(status, None, hint)


def _words(context: Context, command: str) -> list[str]:
    """Splits the command into words, and finds its program: in the task's folder, then on PATH."""
    name, *arguments = shlex.split(command)
    shipped = os.path.realpath(context.workspace.path("files")) + os.sep
    if os.path.isfile(name) and os.path.realpath(name).startswith(shipped):
        os.chmod(name, 0o700)
    if not (path := shutil.which(os.path.join(".", name)) or shutil.which(name)):
        raise Failure(f"there is no program {name} that may be run", hint="install or ship it")
    with suppress(PermissionError), open(path, "rb") as file:
        if not (head := file.read(80)).startswith(b"#!") and b"\0" not in head:
            return ["/bin/sh", path, *arguments]  # as execvp runs a script
    return [path, *arguments]


@contextmanager
def task_variables(context: Context, attempt: str, partition: int, is_map: bool) -> Iterator[None]:
    """Sets Hadoop's variables. The ids get its shape, since programs split them at underscores."""
    job = context.job["id"].replace("-", "_")
    task = f"{job}_{'m' if is_map else 'r'}_{partition:06}"
    serial = zlib.crc32(attempt.encode())  # Hadoop's is a number
    os.mkdir(side_files := os.path.join(context.scratch, "side-files"))
    os.environ.update(
        mapreduce_job_id=f"job_{job}",
        mapreduce_task_id=f"task_{task}",
        mapreduce_task_attempt_id=f"attempt_{task}_{serial}",
        mapreduce_task_output_dir=side_files,
    )
    os.environ.update({old: os.environ.get(new, "") for new, old in _OLD_NAMES.items()})
    yield
    if os.path.isdir(side_files) and (written := os.listdir(side_files)):
        message = "a task wrote to mapreduce_task_output_dir, whose files sshmr does not collect"
        fix = "print the records, or write to a folder of your own"
        raise Refusal(message, file=min(written), next=fix)
