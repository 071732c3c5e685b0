"""Runs a shell command over a stream of bytes."""

from __future__ import annotations

import fcntl
import os
import re
import select
import subprocess
import time
from contextlib import suppress
from typing import Iterable, Iterator
from weakref import WeakSet

from sshmr.worker.errors import Failure
from sshmr.worker.operators.shell import Shell
from sshmr.worker.runtime import processes
from sshmr.worker.runtime.context import Context

PIPE_BYTES = 1 << 18
# Commands read and write 4 KiB at a time. Waking for each costs more than the work on it.
TRICKLE_BYTES = 1 << 15
TRICKLE_PAUSE_SECONDS = 0.0005
_F_SETPIPE_SZ = 1031  # Linux's; the fcntl module names it only from Python 3.10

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


def _start(context: Context, role: str, command: str, shell: Shell) -> subprocess.Popen[bytes]:
    try:
        if context.job["hadoop"]:
            from sshmr.worker.hadoop.surroundings import program

            words = program(context, command)
        else:
            words = shell.words(command, context.job["ok_exit"])
        return subprocess.Popen(
            words,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            close_fds=False,  # the lifeline has to survive this process
        )
    except OSError as error:
        missing = isinstance(error, (FileNotFoundError, PermissionError))
        raise Failure(
            f"the {role} cannot start",
            command=command,
            cause=error.strerror or str(error),
            hint="install the program on the host or ship it, and check its #! line" * missing,
        ) from None


def run_command(
    context: Context, role: str, command: str, blocks: Iterable[bytes]
) -> Iterator[bytes]:
    """Yields the command's output as it comes. Its stderr is the task's own."""
    feed = iter(blocks)
    with Shell() as shell:
        _running.add(process := _start(context, role, command, shell))
        with process.stdin, process.stdout:  # type: ignore[union-attr]
            yield from _pump(context, process, feed)
        process.wait()
        status = shell.failure_in_pipeline() or process.returncode
    if status and status not in context.job["ok_exit"]:
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        hint = _hint(command, status, hadoop=bool(context.job["hadoop"]))
        raise Failure(f"the {role} failed", command=command, status=how, hint=hint)
    # A command may stop reading, but the input is still counted and checked to its end.
    for _ in feed:
        pass


def _pump(
    context: Context, process: subprocess.Popen[bytes], feed: Iterator[bytes]
) -> Iterator[bytes]:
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
            else:
                unwritten = unwritten or memoryview(next(filter(None, feed), b""))
                with suppress(BrokenPipeError):
                    if unwritten:
                        written = process.stdin.write(unwritten) or 0
                        unwritten, moved = unwritten[written:], moved + written
                        continue
                process.stdin.close()
            poller.unregister(pipe)
            open_pipes.remove(pipe)


def _hint(command: str, status: int, hadoop: bool) -> str:
    if hadoop and _SHELL_SYNTAX.search(command):
        return "as in Hadoop, no shell runs the command; write sh -c '...' to have one"
    if status == 1 and _ONE_MEANS_NO_MATCH.search(command):
        option = "-D stream.non.zero.exit.is.failure=false" if hadoop else "--ok-exit 1"
        return f"if 1 means no match, as it does for grep, add {option}"
    script = next((name for name in _SCRIPT.findall(command) if not os.path.exists(name)), None)
    if script and not hadoop:
        return f"tasks run in a folder of their own: ship {script} with --file, and call ./{script}"
    hints = {
        126: "a script needs execute permission, or an interpreter in front of it",
        127: "install the program on the host, or ship it with --file and call it as ./NAME",
    }
    return "" if hadoop else hints.get(status, "")
