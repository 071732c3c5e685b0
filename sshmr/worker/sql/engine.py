"""Runs a script through DuckDB's own program, within a slot's core, memory and folder."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
from contextlib import suppress
from typing import Any, Callable, Iterable

from sshmr.worker.errors import Failure, Refusal
from sshmr.worker.sql.quoting import for_shell

PACKAGE = "duckdb-cli"
SETTINGS = (
    "SET errors_as_json = true; SET threads = 1; SET enable_progress_bar = false; "
    "SET autoinstall_known_extensions = false; SET autoload_known_extensions = false; "
    "SET allow_persistent_secrets = false; SET enable_external_file_cache = false; "
    "SET enable_logging = false;"  # or warnings are printed among the rows
)
FAILED = "the query failed"
NO_FILES = "SET enable_external_access = false;"
OVERHEAD_BYTES = 80 << 20  # of the program and the task's Python, beyond DuckDB's own limit
LEAST_BYTES = 32 << 20  # DuckDB cannot spill with less
_PIPE_BYTES = 1 << 20
_F_SETPIPE_SZ = 1031  # Linux's


class EngineError(Exception):
    """A statement failed. `kind` is DuckDB's name for the class of error."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind, self.message = kind, message
        self.is_out_of_memory = kind == "Out of Memory"

    def as_failure(self) -> Failure:
        message = self.message.split("\n\n")[0]
        if self.is_out_of_memory:
            return Refusal(
                "the query needs more memory than --memory gives a task",
                duckdb=message.split("\n")[0],
                next="raise --memory; lists and exact quantiles of one group must fit in it",
            )
        if self.kind == "IO":
            return Failure(f"DuckDB could not use the work folder: {message}")
        return Refusal(f"{FAILED}: {message}")


def command() -> list[str]:
    package = importlib.util.find_spec("duckdb_cli")
    folders = list(package.submodule_search_locations or ()) if package else []
    if not folders:
        raise Refusal("DuckDB's program is missing", next=f"pip install {PACKAGE}")
    return [os.path.join(folders[0], "duckdb"), "-no-init", "-no-agent", "-batch"]


def run(
    script: str,
    folder: str,
    memory: int,
    stdin: Iterable[bytes] = (),
    on_progress: Callable[[], None] = lambda: None,
) -> list[dict[str, Any]]:
    """The rows that the script prints. It may end before it has read all of `stdin`."""
    limit = max(LEAST_BYTES, memory - OVERHEAD_BYTES)
    settings = f"{SETTINGS} SET memory_limit = '{limit}B'; SET temp_directory = 'spill';"
    paths = [os.path.join(folder, name) for name in ("script.sql", "stdout", "stderr")]
    with open(paths[0], "w", encoding="utf-8") as file:
        file.write(for_shell(f"{settings}\n{script}\n"))
    with open(paths[1], "w+b") as stdout, open(paths[2], "w+b") as stderr:
        try:
            process = subprocess.Popen(
                [*command(), "-bail", "-jsonlines", "-f", "script.sql"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                cwd=folder,
            )
        except OSError as error:
            raise _cannot_start(error.strerror or str(error)) from None
        try:
            _feed(process, stdin)
            status = _wait(process, on_progress)
        finally:
            process.kill()  # before its input ends, or it would take that for all of it
            process.wait()
            assert process.stdin
            process.stdin.close()
        stdout.seek(0)
        stderr.seek(0)
        if status:
            raise _error(status, stderr.read().decode(errors="replace"))
        return parse_rows(stdout.read().decode(errors="backslashreplace").split("\n"))


def parse_rows(lines: Iterable[str]) -> list[dict[str, Any]]:
    """The rows that DuckDB printed. Other text is an error, since it may hide a row."""
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except json.JSONDecodeError as error:
        raise Refusal("DuckDB printed something other than rows", output=error.doc[:200]) from None


def _feed(process: subprocess.Popen[bytes], blocks: Iterable[bytes]) -> None:
    import fcntl

    assert process.stdin
    descriptor = process.stdin.fileno()
    if os.uname().sysname == "Linux":
        with suppress(OSError):  # a larger pipe saves most of the switches between the two
            fcntl.fcntl(descriptor, _F_SETPIPE_SZ, _PIPE_BYTES)
    for block in blocks:
        rest = memoryview(block)
        try:
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        except BrokenPipeError:  # it has failed, or has all the rows that it needs
            break
    process.stdin.close()


def _wait(process: subprocess.Popen[bytes], on_progress: Callable[[], None]) -> int:
    """A query may compute for long without a sign, and always ends, so running is progress."""
    import threading

    ended = threading.Event()

    def tick() -> None:
        while not ended.wait(0.2):
            on_progress()

    threading.Thread(target=tick, daemon=True).start()
    try:
        return process.wait()
    finally:
        ended.set()


def _error(status: int, stderr: str) -> Exception:
    for line in stderr.splitlines():
        if line.startswith("{"):
            report = json.loads(line)
            return EngineError(report["exception_type"], report["exception_message"])
    if status < 0:
        return Failure(f"DuckDB was killed by signal {-status}", stderr=stderr.strip())
    return _cannot_start(stderr.strip() or f"it ended with status {status}")


def _cannot_start(reason: str) -> Failure:
    return Refusal(
        "DuckDB cannot run on this host",
        reason=reason,
        next="it needs macOS, or Linux with glibc 2.25 and libstdc++, and a work_dir "
        "that allows programs",
    )
