"""Lets a job use `multiprocessing`, although a fresh Python could not import the job's module.

Python 3.14 stopped forking by default, so a task restores that default. For a job file that asks
for fresh processes, or runs on macOS, the module is also made importable.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

JOB_MODULE = "__job__"
_FOLDER = "../import"  # beside the task's current folder
# A host has no sshmr to import, and a helper process has no use for its steps or counters.
_SSHMR_STAND_IN = """\
once = lambda function: function
Step = count = lambda *arguments, **options: None
"""


def allow_pools() -> None:
    """Most jobs never import multiprocessing, which is slow to import, so this waits for it."""
    if module := sys.modules.get("multiprocessing"):
        _adapt(module)
    elif _Hook not in sys.meta_path:
        sys.meta_path.insert(0, _Hook)


class _Hook:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "multiprocessing" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                _adapt(module)

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


def _adapt(multiprocessing: ModuleType) -> None:
    if sys.platform != "darwin":
        # Not set_start_method, which the job may want to call, and which works only once.
        default = multiprocessing.context._default_context
        default._default_context = multiprocessing.get_context("fork")
    task_folder = os.environ["mapreduce_job_local_dir"]  # noqa: SIM112 (Hadoop's name)
    folder = os.path.join(task_folder, _FOLDER)
    if (job := sys.modules.get(JOB_MODULE)) and not os.path.exists(folder):
        os.mkdir(folder)
        os.symlink(os.path.join(task_folder, job.__file__ or ""), f"{folder}/{JOB_MODULE}.py")
        with open(f"{folder}/sshmr.py", "x") as file:
            file.write(_SSHMR_STAND_IN)
        sys.path.append(folder)
