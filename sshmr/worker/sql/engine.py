"""Runs a script through DuckDB's own program, within a slot's core, memory and folder.

Starting that program takes longer than most scripts do, so it is kept for the next one. Each
script gets a new database in it. Records reach it through a named pipe in the script's folder.
"""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import threading
from contextlib import suppress
from typing import Any, Callable, Dict, Iterable

from sshmr.worker.errors import Failure, Refusal
from sshmr.worker.runtime.processes import usage_of, widen_pipe

PACKAGE = "duckdb-cli"
FAILED = "the query failed"
PIPE = "records.pipe"
OVERHEAD_BYTES = 80 << 20  # of the program and the task's Python, beyond DuckDB's own limit
LEAST_BYTES = 32 << 20  # DuckDB cannot spill with less
IDLE_BYTES = 160 << 20  # a program that has had more is ended, which gives its memory back
_SETTINGS = (
    "SET errors_as_json = true; SET threads = 1; SET enable_progress_bar = false; "
    "SET autoinstall_known_extensions = false; SET autoload_known_extensions = false; "
    "SET allow_persistent_secrets = false; SET enable_external_file_cache = false; "
    "SET enable_logging = false;"  # or warnings are printed among the rows
)
_NEW_DATABASE = (
    "USE memory; DETACH DATABASE IF EXISTS job; ATTACH ':memory:' AS job; USE job; "
    "RESET TimeZone; RESET disabled_optimizers;\n"
)
_END = "end of reply"
_PIPE_BYTES = 1 << 20

Row = Dict[str, Any]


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


class Engine:
    """One running DuckDB. With `has_files` it ends at an error, and without it prints the error."""

    idle: list[Engine] = []  # noqa: RUF012 (they are the process's)
    ignores_terminal = False  # so on the coordinator, where Ctrl-C is for sshmr

    def __init__(self, has_files: bool) -> None:
        self._kind = has_files, os.environ.get("TZ")
        package = importlib.util.find_spec("duckdb_cli")
        if not (package and package.submodule_search_locations):
            raise Refusal("DuckDB's program is missing", next=f"pip install {PACKAGE}")
        program = os.path.join(package.submodule_search_locations[0], "duckdb")
        self.process = subprocess.Popen(
            [program, "-no-init", "-no-agent", "-batch", "-jsonlines", *["-bail"] * has_files],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if has_files else subprocess.STDOUT,
            cwd="/",
            start_new_session=self.ignores_terminal,
        )
        no_files = "SET temp_directory = ''; SET enable_external_access = false;"
        self.send(_SETTINGS + ("SET temp_directory = 'spill';" if has_files else no_files))

    @classmethod
    def take(cls, has_files: bool) -> Engine:
        """Returns an idle one or a new one, with an empty database."""
        kind = has_files, os.environ.get("TZ")
        for shell in cls.idle[::-1]:
            with suppress(ValueError):  # another thread has just taken it
                if shell._kind == kind and shell.process.poll() is None:
                    cls.idle.remove(shell)
                    break
        else:
            shell = cls(has_files)
        shell.send(_NEW_DATABASE)
        return shell

    @classmethod
    def close_idle(cls) -> None:
        with suppress(IndexError):
            while True:
                cls.idle.pop().close()

    def send(self, script: str) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # the reply says why
            self.process.stdin.write(_for_shell(script).encode())

    def reply(self) -> tuple[list[str], bool]:
        """Runs what was sent. Returns the lines that it printed, and whether it got to the end."""
        assert self.process.stdin and self.process.stdout
        self.send(f"\n.print {_END}\n")
        with suppress(BrokenPipeError):
            self.process.stdin.flush()
        lines: list[str] = []
        for line in self.process.stdout:
            if (text := line.decode(errors="backslashreplace")) == f"{_END}\n":
                return lines, True
            lines.append(text)
        return lines, False

    def close(self) -> None:
        self.process.kill()
        with suppress(BrokenPipeError):
            self.process.__exit__(None, None, None)


os.register_at_fork(after_in_child=Engine.idle.clear)


def run(
    script: str,
    folder: str,
    memory: int,
    records: Iterable[bytes] | None = None,
    on_progress: Callable[[], None] = lambda: None,
    threads: int = 1,
) -> list[Row]:
    """Returns the rows that the script prints. It may end before it has read all `records`."""
    pipe = os.path.join(folder, PIPE)
    limit = max(LEAST_BYTES, memory - OVERHEAD_BYTES)
    with open(os.path.join(folder, "script.sql"), "w", encoding="utf-8") as file:
        file.write(_for_shell(f"SET memory_limit = '{limit}B'; SET threads = {threads};{script}\n"))
    try:
        shell = Engine.take(has_files=True)
    except OSError as error:
        raise _cannot_start(error.strerror or str(error)) from None
    replies: list[tuple[list[str], bool]] = []

    def await_reply() -> None:
        escaped = "".join(f"\\{byte:03o}" for byte in os.fsencode(os.path.abspath(folder)))
        shell.send(f'.cd "{escaped}"\n.read script.sql\n.cd /')
        replies.append(shell.reply())
        # Frees a writer that waits for DuckDB to open the pipe.
        with suppress(FileNotFoundError), open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)):
            os.unlink(pipe)

    waiter, stays = threading.Thread(target=await_reply, daemon=True), False
    try:
        if records is not None:
            os.mkfifo(pipe)
        waiter.start()
        if records is not None:
            _feed(shell, pipe, records)
        # A query may compute for long without a sign, and always ends, so running is progress.
        while waiter.is_alive():
            waiter.join(0.2)
            on_progress()
        lines, is_complete = replies[0]
        if not is_complete:
            assert shell.process.stderr
            stderr = shell.process.stderr.read().decode(errors="replace")
            status = shell.process.wait()
            for report in (json.loads(line) for line in stderr.splitlines() if line[:1] == "{"):
                raise EngineError(report["exception_type"], report["exception_message"])
            if status < 0:
                raise Failure(f"DuckDB was killed by signal {-status}", stderr=stderr.strip())
            raise _cannot_start(stderr.strip() or f"it ended with status {status}")
        has_spilled = os.path.exists(os.path.join(folder, "spill"))  # it would go on using that
        stays = usage_of(shell.process.pid).peak_memory < IDLE_BYTES and not has_spilled
        return parse_rows(lines)
    finally:
        if stays:
            Engine.idle.append(shell)
        else:
            shell.process.kill()
            if waiter.is_alive():
                waiter.join()
            shell.close()


def _for_shell(script: str) -> str:
    """DuckDB's shell drops a CR from the end of each line, even inside quotes."""
    return script.replace("\r\n", "\r\r\n")


def parse_rows(lines: Iterable[str]) -> list[Row]:
    """The rows that DuckDB printed. Other text is an error, since it may hide a row."""
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except json.JSONDecodeError as error:
        raise Refusal("DuckDB printed something other than rows", output=error.doc[:200]) from None


def _feed(shell: Engine, pipe: str, blocks: Iterable[bytes]) -> None:
    try:
        descriptor = os.open(pipe, os.O_WRONLY)
    except FileNotFoundError:  # the script has ended without reading
        return
    try:
        with suppress(FileNotFoundError):  # so a second scan would fail, and not wait for ever
            os.unlink(pipe)
        widen_pipe(descriptor, _PIPE_BYTES)  # which saves most of the switches between the two
        for block in blocks:
            rest = memoryview(block)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
    except BrokenPipeError:  # it has failed, or has all the rows that it needs
        pass
    except BaseException:
        shell.process.kill()  # before its input ends, or it would take that for all of it
        raise
    finally:
        os.close(descriptor)


def _cannot_start(reason: str) -> Failure:
    return Refusal(
        "DuckDB cannot run on this host",
        reason=reason,
        next="it needs macOS, or Linux with glibc 2.25 and libstdc++, and a work_dir "
        "that allows programs",
    )
