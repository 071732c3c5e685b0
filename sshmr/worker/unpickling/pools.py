"""Lets a job use `multiprocessing`, although a fresh Python has neither the job nor sshmr.

Such a process is given a copy of the worker's modules, and a main script that loads the job.
"""

from __future__ import annotations

import os
import pathlib
import sys
from importlib import import_module
from importlib.util import MAGIC_NUMBER
from types import ModuleType
from typing import Any, Callable

from sshmr.worker.unpickling.patching import ImportHook

_MAIN = """\
import sys, {0.__module__} as worker
worker.{0.__name__}({1!a})
globals().update(vars(sys.modules["__main__"]), __name__=__name__)
"""
_main = ""


def allow_pools(load: Callable[[str], object], path: str) -> None:
    """Has each fresh process call `load(path)`. It waits for multiprocessing's slow import."""
    global _main
    if not _main:
        ImportHook("multiprocessing", _adapt_multiprocessing)
        ImportHook("joblib.externals.loky.backend.spawn", _add_job)
    _main = _MAIN.format(load, path)


def _adapt_multiprocessing(multiprocessing: ModuleType) -> None:
    if sys.platform != "darwin":  # Python 3.14 stopped forking by default
        # Not set_start_method, which the job may want to call, and which works only once.
        default = multiprocessing.context._default_context
        default._default_context = multiprocessing.get_context("fork")
    _add_job(import_module("multiprocessing.spawn"))


def _add_job(spawn: Any) -> None:
    describe = spawn.get_preparation_data

    def describe_with_the_job(*arguments: object) -> dict[str, Any]:
        if not (folder := pathlib.Path(os.environ["TMPDIR"], "import")).exists():
            _prepare_task(folder, sys.modules["multiprocessing"])
        data = {**describe(*arguments), "init_main_from_path": str(folder / "main.py")}
        data.pop("init_main_from_name", None)
        return {**data, "sys_path": [*data["sys_path"], str(folder)]}

    spawn.get_preparation_data = describe_with_the_job


def _prepare_task(folder: pathlib.Path, multiprocessing: ModuleType) -> None:
    sources = {**getattr(sys.modules["sshmr"].__loader__, "modules", {}), "main.py": _main}
    for name, code in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(code, str):
            (folder / name).write_text(code, "utf-8")
        else:
            (folder / f"{name}c").write_bytes(MAGIC_NUMBER + bytes(12) + code)
    # The fork server's socket went with the last task's folder, and its path must be short.
    short = f"/proc/{os.getpid()}/cwd/../tmp"
    config = multiprocessing.current_process()._config
    config["tempdir"] = short if os.path.isdir(f"{short}/import") else str(folder)
    if forkserver := sys.modules.get("multiprocessing.forkserver"):
        forkserver._forkserver.__init__()
