"""--source: runs a command once, and keeps what it prints as a file of the job's input."""

from __future__ import annotations

import hashlib
import os

from sshmr.worker.errors import Failure
from sshmr.worker.inputs import InputFile, InputFormat, list_files
from sshmr.worker.operators.command import CommandOperator
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import make_folders
from sshmr.worker.task.environment import task_folder


def run_source(
    context: Context, command: str, data_dir: str | None, input_format: InputFormat
) -> InputFile:
    """Runs the command, unless it has run, and lists its output with the command as its `path`."""
    folder = make_folders(context.workspace.root, "sources")
    name = hashlib.sha256(os.fsencode(command)).hexdigest()[:16]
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
