"""The surroundings in which a job's code runs: its folder, variables, modules and priority."""

from __future__ import annotations

import os
import sys
from contextlib import contextmanager
from typing import Iterator, Mapping

from sshmr.worker.errors import Refusal
from sshmr.worker.runtime import processes
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import remove_tree
from sshmr.worker.task.jobfile import load_steps
from sshmr.worker.task.pipeline import Stage, build_stages
from sshmr.worker.task.tracebacks import user_failure


@contextmanager
def task_folder(context: Context, name: str, variables: Mapping[str, object]) -> Iterator[None]:
    """A fresh folder with the shipped files in it. It goes when the task ends."""
    job, files = context.job, context.workspace.path("files")
    folder = context.workspace.path("tasks", name)
    os.mkdir(folder)
    os.mkdir(scratch := os.path.join(folder, ".sshmr-tmp"))
    for shipped in os.listdir(files):
        os.symlink(os.path.join(files, shipped), os.path.join(folder, shipped))
    os.chdir(folder)
    context.scratch = scratch
    os.environ.update(
        {f"mapreduce_{name}": str(value) for name, value in variables.items()},
        mapreduce_job_id=job["id"],
        mapreduce_job_local_dir=folder,
        TMPDIR=scratch,
        PWD=folder,
    )
    os.environ.update(job["env"])
    # After the standard library, so that a shipped random.py cannot break the worker.
    installed = [index for index, path in enumerate(sys.path) if path.endswith("-packages")]
    first = min(installed, default=len(sys.path))
    sys.path[first:first] = [files, *(p for p in job["python_path"] if p not in sys.path[:first])]
    processes.lower_priority()
    context.report_progress()
    try:
        if job["hadoop"]:
            from sshmr.worker.hadoop.surroundings import task_variables

            with task_variables(context, variables):
                yield
        else:
            yield
    finally:
        os.chdir("/")
        remove_tree(folder)


def load_stages(context: Context) -> list[Stage]:
    try:
        steps = load_steps(context.job)
    except ModuleNotFoundError as error:
        raise Refusal(
            f"the job needs the module {error.name}, which the host's Python lacks",
            next="ship it with --file, install it there, or set python in the inventory",
        ) from None
    except BaseException as error:
        raise user_failure(error, {}, "job file") from None
    return build_stages(context, steps)
