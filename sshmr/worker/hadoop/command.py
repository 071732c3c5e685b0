"""Runs a command as Hadoop does: with no shell, and judged by its status alone."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from typing import Iterator, Sequence

from sshmr.worker.operators.command import CommandOperator
from sshmr.worker.runtime.context import Context

_ONE_MEANS_NO_MATCH = re.compile(r"\b(\w*grep|rg|ag|look)\b")
_SHELL_SYNTAX = re.compile(r"""(^| )'(\|\|?|&&|;|[12]?[<>].*?)'( |$)""")  # as shlex.join quotes it


class HadoopOperator(CommandOperator):
    def _execute(
        self, feed: Iterator[bytes], arguments: Sequence[str], file: object
    ) -> Iterator[bytes]:
        with self._starting():
            words = _words(self.context, self.text)
        status = yield from self._exchange(words, feed, None)
        if status and status not in self.context.job["ok_exit"]:
            raise self._failure(status, None, _hint(self.text, status))


def _words(context: Context, command: str) -> list[str]:
    """The command's words, for no shell. The task's folder is searched before PATH."""
    name, *arguments = shlex.split(command)
    shipped = os.path.realpath(context.workspace.path("files")) + os.sep
    if os.path.isfile(name) and os.path.realpath(name).startswith(shipped):
        os.chmod(name, 0o700)
    if not (path := shutil.which(os.path.join(".", name)) or shutil.which(name)):
        raise FileNotFoundError(f"there is no program {name}, or it may not be run")
    if os.access(path, os.R_OK):
        with open(path, "rb") as file:
            head = file.read(80)
        if not head.startswith(b"#!") and b"\0" not in head:
            return ["/bin/sh", path, *arguments]  # as execvp runs a script
    return [path, *arguments]


def _hint(command: str, status: int) -> str:
    if _SHELL_SYNTAX.search(command):
        return "as in Hadoop, no shell runs the command; write sh -c '...' to have one"
    if status == 1 and _ONE_MEANS_NO_MATCH.search(command):
        option = "-D stream.non.zero.exit.is.failure=false"
        return f"if 1 means no match, as it does for grep, add {option}"
    return ""
