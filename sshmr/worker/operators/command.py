"""Runs a shell command over a stream of bytes."""

from __future__ import annotations

import fcntl
import os
import re
import select
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from typing import Iterable, Iterator, Sequence
from weakref import WeakSet

from sshmr.worker.errors import Failure
from sshmr.worker.host.storage import is_noexec
from sshmr.worker.operators.shell import Shell
from sshmr.worker.runtime import processes
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.tasklog import TaskLog

PIPE_BYTES = 1 << 18
# Commands read and write 4 KiB at a time. Waking for each costs more than the work on it.
TRICKLE_BYTES = 1 << 15
TRICKLE_PAUSE_SECONDS = 0.0005
_F_SETPIPE_SZ = 1031  # Linux's; the fcntl module names it only from Python 3.10

_CRASH_STATUSES = frozenset({1, 2})  # of Python, awk, coreutils and the shell itself
_ONE_MEANS_NO_MATCH = re.compile(r"\b(\w*grep|rg|ag|look)\b")
_SCRIPT = re.compile(r"(?<!\S)(?:\./)?([\w-]+\.(?:py|sh|awk|pl|rb|js))(?!\S)")
_SHELL_SYNTAX = re.compile(r"""(^| )'(\|\|?|&&|;|[12]?[<>].*?)'( |$)""")  # as shlex.join quotes it

_running: WeakSet[subprocess.Popen[bytes]] = WeakSet()


def _drop_inputs() -> None:
    """A process that a function forks, such as a Pool's, must not keep a command's stdin open."""
    for process in _running:
        if process.stdin:
            process.stdin.close()


os.register_at_fork(after_in_child=_drop_inputs)


def run_command(
    context: Context,
    role: str,
    command: str,
    blocks: Iterable[bytes],
    arguments: Sequence[str] = (),
) -> Iterator[bytes]:
    """Yields the command's output as it comes. Its stderr is the task's own."""
    feed = iter(blocks)
    accepted = context.job["ok_exit"]
    shell = None if context.job["hadoop"] else Shell(command, context.scratch)
    log = TaskLog() if shell and not _CRASH_STATUSES.isdisjoint(accepted) else None
    words = shell.words(arguments) if shell else None
    with _start(context, role, command, words, log) as process:
        yield from _pump(context, process, feed, log)
    if shell:
        complained = bool(log and log.finish())
        for status, part in shell.failures(process.returncode):
            if status not in accepted:
                raise _failure(role, command, status, part, _hint(command, status))
            if doubt := _doubt(shell, status, complained):
                raise _failure(role, command, status, part, doubt)
    elif (status := process.returncode) and status not in accepted:
        raise _failure(role, command, status, None, _hadoop_hint(command, status))
    # A command may stop reading, but the input is still counted and checked to its end.
    for _ in feed:
        pass


@contextmanager
def _start(
    context: Context, role: str, command: str, words: list[str] | None, log: TaskLog | None
) -> Iterator[subprocess.Popen[bytes]]:
    try:
        if words is None:
            from sshmr.worker.hadoop.surroundings import program

            words = program(context, command)
        process = subprocess.Popen(
            words,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if log else None,
            bufsize=0,
            close_fds=False,  # the lifeline has to survive this process
        )
    except (FileNotFoundError, PermissionError) as error:
        raise Failure(
            f"the {role} cannot start",
            command=command,
            cause=error.strerror or str(error),
            hint="install the program on the host or ship it, and check its #! line",
        ) from None
    except OSError as error:
        cause = error.strerror or str(error)
        raise Failure(f"the {role} cannot start", command=command, cause=cause) from None
    _running.add(process)
    try:
        yield process
    finally:
        for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
            pipe.close()
    process.wait()


def _pump(
    context: Context, process: subprocess.Popen[bytes], feed: Iterator[bytes], log: TaskLog | None
) -> Iterator[bytes]:
    """`log` gets a copy of the command's stderr."""
    assert process.stdin and process.stdout
    stdin, stdout = process.stdin.fileno(), process.stdout.fileno()
    poller = select.poll()
    for pipe, event in ((stdin, select.POLLOUT), (stdout, select.POLLIN)):
        os.set_blocking(pipe, False)
        with suppress(OSError):
            fcntl.fcntl(pipe, _F_SETPIPE_SZ, PIPE_BYTES)
        poller.register(pipe, event)
    unwritten = memoryview(b"")
    open_pipes = {stdin, stdout}
    if process.stderr:
        poller.register(process.stderr, select.POLLIN)
        open_pipes.add(process.stderr.fileno())
    moved = before = 0
    while open_pipes:
        if moved > PIPE_BYTES and moved - before < TRICKLE_BYTES:
            time.sleep(TRICKLE_PAUSE_SECONDS)
        before = moved
        ready = poller.poll(200)
        # A background process may still write, so the end of the output is what counts.
        exited = not ready and process.poll() is not None
        ended = exited and (stdout not in open_pipes or processes.only_sleepers_hold(stdout))
        if ended and not poller.poll(0):
            return
        for pipe, _ in ready:
            context.steps += 1
            if pipe == stdout:
                if data := os.read(stdout, PIPE_BYTES):
                    moved += len(data)
                    yield data
                    continue
            elif pipe == stdin:
                unwritten = unwritten or memoryview(next(filter(None, feed), b""))
                with suppress(BrokenPipeError):
                    if unwritten:
                        written = process.stdin.write(unwritten) or 0
                        unwritten, moved = unwritten[written:], moved + written
                        continue
                process.stdin.close()
            elif log and (data := os.read(pipe, PIPE_BYTES)):
                log.feed(data)
                sys.stderr.buffer.write(data)
                sys.stderr.flush()
                continue
            poller.unregister(pipe)
            open_pipes.remove(pipe)


def _failure(role: str, command: str, status: int, part: str | None, hint: str) -> Failure:
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    if part:
        how = f"`{part}` {how}"
    return Failure(f"the {role} failed", command=command, status=how, hint=hint)


def _doubt(shell: Shell, status: int, complained: bool) -> str | None:
    """Why a status that --ok-exit names may be another command's crash."""
    if status == 1 and shell.has_grep:
        return "--ok-exit 1 covers only the grep; to accept another's, write { CMD || [ $? = 1 ]; }"
    if complained and (status == 1 or (status in _CRASH_STATUSES and shell.has_pipeline)):
        return (
            f"a crash also gives {status}, so --ok-exit accepts it only with nothing on stderr; "
            "send harmless messages to /dev/null"
        )
    return None


def _hint(command: str, status: int) -> str:
    if script := next((name for name in _SCRIPT.findall(command) if not os.path.exists(name)), ""):
        return f"tasks run in a folder of their own: ship {script} with --file, and call ./{script}"
    if status == 126 and is_noexec("."):
        return (
            "the work folder is mounted noexec: put an interpreter in front of the script, "
            "or set work_dir in the inventory (TMPDIR for a local job) to another disk"
        )
    if status == 126:
        return "a script needs execute permission, or an interpreter in front of it"
    if status == 127:
        return (
            f"the PATH that was searched is {os.environ.get('PATH', '')}\n"
            "ssh reads no ~/.profile; to add a folder, write --env 'PATH=FOLDER:$PATH'\n"
            "or ship the program with --file, and call it as ./NAME"
        )
    return ""


def _hadoop_hint(command: str, status: int) -> str:
    if _SHELL_SYNTAX.search(command):
        return "as in Hadoop, no shell runs the command; write sh -c '...' to have one"
    if status == 1 and _ONE_MEANS_NO_MATCH.search(command):
        option = "-D stream.non.zero.exit.is.failure=false"
        return f"if 1 means no match, as it does for grep, add {option}"
    return ""
