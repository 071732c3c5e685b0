"""The surroundings in which a job's code runs: its folder, variables, modules and priority."""

import locale
import os
import shutil
import sys
from contextlib import ExitStack, contextmanager, suppress
from typing import Iterator, Mapping

from sshmr.worker.host.storage import link_or_copy
from sshmr.worker.packages.imports import use_packages
from sshmr.worker.runtime import machine, processes
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import remove_tree
from sshmr.worker.spec import PICKLED_STEPS
from sshmr.worker.task.output_files import OUTPUT_FOLDER, WORK_FOLDER

_HOST_PATH = os.environ.get("PATH", os.defpath)


@contextmanager
def task_folder(
    context: Context, name: str, task: str = "", partition: int = 0, is_map: bool = True
) -> Iterator[None]:
    """Enters a fresh folder that holds the shipped files alone. It goes when the task ends.

    For a real `task`, the name is its attempt's. Otherwise the job's code sees the first map's ids.
    """
    job, files = context.job, context.workspace.path("files")
    os.mkdir(top := context.workspace.path("tasks", name))
    os.mkdir(folder := os.path.join(top, WORK_FOLDER))
    os.mkdir(scratch := os.path.join(top, "scratch"))
    os.mkdir(temporary := os.path.join(top, "tmp"))
    os.mkdir(output_folder := os.path.join(top, OUTPUT_FOLDER))
    for shipped in os.listdir(files):
        os.symlink(os.path.join(files, shipped), os.path.join(folder, shipped))
    os.chdir(folder)
    context.scratch = scratch
    task, attempt = (task, name) if task else ("m00000", "m00000-0x0")
    _use_utf8_locale(job["env"])
    os.environ.update(
        mapreduce_task_id=task,
        mapreduce_task_attempt_id=attempt,
        mapreduce_task_partition=str(partition),
        mapreduce_task_ismap=str(is_map).lower(),
        mapreduce_job_id=job["id"],
        mapreduce_job_local_dir=folder,
        SSHMR_HOST=job["host"],
        SSHMR_OUTPUT_DIR=output_folder,
        TMPDIR=temporary,
        PWD=folder,
    )
    if job["script"]:  # or numpy would start a thread for every core in every slot
        threads = machine.usable_cores() // job["slots"] if job["slots"] else 1
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, threads)))
    os.environ.update(job["env"])
    if "PATH" in job["env"]:  # no shell on the host reads --env, so this expands $PATH and ~
        folders = map(os.path.expanduser, job["env"]["PATH"].split(os.pathsep))
        os.environ["PATH"] = os.pathsep.join(_HOST_PATH if f == "$PATH" else f for f in folders)
    requested = filter(None, job["env"].get("PYTHONPATH", "").split(os.pathsep))
    importable = [files, *map(os.path.abspath, requested), *job["python_path"]]
    # They come after the standard library, which a shipped random.py must not hide.
    installed = [index for index, path in enumerate(sys.path) if path.endswith("-packages")]
    first = min(installed, default=len(sys.path))
    sys.path[first:first] = [path for path in importable if path not in sys.path[:first]]
    if job["packages"]:
        use_packages(context.workspace.root, sys.path.index(files) + 1)
    processes.lower_priority()
    with ExitStack() as stack:
        stack.callback(remove_tree, top)
        stack.callback(os.chdir, "/")
        if job["hadoop"]:
            from sshmr.worker.hadoop.command import task_variables

            stack.enter_context(task_variables(context, attempt, partition, is_map))
        yield


def harden_links(context: Context) -> None:
    """Makes the shipped files plain ones, since `grep -r` and `find` pass over symbolic links."""
    files = context.workspace.path("files")
    for name in filter(os.path.islink, os.listdir(files)):
        os.unlink(name)
        if os.path.isdir(source := os.path.join(files, name)):
            shutil.copytree(source, name, copy_function=link_or_copy)
        elif name != PICKLED_STEPS:
            link_or_copy(source, name)


def _use_utf8_locale(requested: Mapping[str, str]) -> None:
    """Sets UTF-8 text, a decimal point and sorting by code point, whatever the login's locale.

    LANG is the weakest setting, so that any other in --env or in the command overrules it.
    """
    for name in list(os.environ):
        if name.startswith("LC_") or name == "LANGUAGE":
            del os.environ[name]
    os.environ["LANG"] = "C.UTF-8"
    if not _load_characters("C.UTF-8"):  # RHEL 7 and older macOS lack it
        os.environ["LANG"] = "C"
        if "LANG" not in requested and _load_characters("en_US.UTF-8"):
            os.environ["LC_CTYPE"] = "en_US.UTF-8"


def _load_characters(name: str) -> bool:
    with suppress(locale.Error):
        return bool(locale.setlocale(locale.LC_CTYPE, name))
    return False
