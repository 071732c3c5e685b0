"""A shell command as a mapper, combiner or reducer."""

from __future__ import annotations

import os
import re
import select
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Generator, Iterable, Iterator, Sequence, Union
from weakref import WeakSet

from sshmr.worker.errors import Failure
from sshmr.worker.inputs.limits import BLOCK_BYTES, MIB
from sshmr.worker.inputs.model import InputFile
from sshmr.worker.inputs.planned import OpenFile, opened
from sshmr.worker.operators.records import Records, Text, whole_lines
from sshmr.worker.operators.rendering import as_text
from sshmr.worker.operators.shell import Shell
from sshmr.worker.operators.shell_syntax import FILTER
from sshmr.worker.runtime import processes
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.tasklog import TaskLog
from sshmr.worker.runtime.workspace import is_noexec

Feed = Union[int, Iterator[bytes]]  # a command's input: a descriptor, or blocks for a pipe
PIPE_BYTES = 1 << 18
# Commands read and write 4 KiB at a time. Waking for each costs more than the work on it.
TRICKLE_BYTES = 1 << 15
TRICKLE_PAUSE_SECONDS = 0.0005
SMALL_BYTES = 64 * MIB  # of input, which is cheap to copy

_CRASH_STATUSES = frozenset({1, 2})  # of Python, awk, coreutils and the shell itself
_PROGRAM = re.compile(r"\S*(?:\b(?:python[\d.]*|perl|ruby|node|java|Rscript|php)|\.p[yl]|\.rb)")
_SCRIPT = re.compile(r"(?<!\S)(?:\./)?([\w-]+\.(?:py|sh|awk|pl|rb|js))(?!\S)")

_running: WeakSet[subprocess.Popen[bytes]] = WeakSet()


def _drop_inputs() -> None:
    """Closes commands' stdin in a forked process, such as a Pool's, or they would wait for it."""
    for process in _running:
        if process.stdin:
            process.stdin.close()


os.register_at_fork(after_in_child=_drop_inputs)


class CommandOperator:
    yields_pairs = False

    def __init__(self, context: Context, role: str, text: str) -> None:
        self.context, self.role, self.text = context, role, text

    def map(self, records: Records) -> Records:
        return Text(whole_lines(self.run(as_text(records))))

    reduce_text = map

    def run(
        self, blocks: Iterable[bytes], arguments: Sequence[str] = (), file: InputFile | None = None
    ) -> Iterator[bytes]:
        """Yields the command's output as it comes. Its stderr is the task's own.

        The blocks are all of `file`, if that is given, so the command may read it in their place.
        """
        yield from self._execute(feed := iter(blocks), arguments, file)
        # A command may stop reading, but the input is still counted and checked to its end.
        deque(feed, maxlen=0)

    def _execute(
        self, feed: Iterator[bytes], arguments: Sequence[str], file: InputFile | None
    ) -> Iterator[bytes]:
        accepted = self.context.job["ok_exit"]
        shell = Shell(self.text, self.context.scratch)
        log = None if _CRASH_STATUSES.isdisjoint(accepted) else TaskLog()
        with _stdin_for(self.context, shell.only_reader, feed, file) as stdin:
            last_status = yield from self._exchange(shell.words(arguments), stdin, log)
        complained = bool(log and log.finish())
        for status, part in shell.failures(last_status):
            if status not in accepted:
                raise self._failure(status, part, _hint(self.text, shell, status))
            if doubt := _doubt(shell, status, complained):
                raise self._failure(status, part, doubt)

    def _exchange(
        self, words: list[str], feed: Feed, log: TaskLog | None
    ) -> Generator[bytes, None, int]:
        """Yields the process's output as it comes, and returns its status."""
        try:
            process = subprocess.Popen(
                words,
                stdin=feed if isinstance(feed, int) else subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if log else None,
                bufsize=0,
                close_fds=False,  # the lifeline has to survive this process
            )
        except OSError as error:
            details = {"command": self.text, "cause": f"{words[0]}: {error.strerror}"}
            if isinstance(error, (FileNotFoundError, PermissionError)):
                details["hint"] = "install or ship the program, and check its #! line"
            raise Failure(f"the {self.role} cannot start", **details) from None
        _running.add(process)
        try:
            yield from _pump(self.context, process, feed, log)
        finally:
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                pipe.close()
        return process.wait()

    def _failure(self, status: int, part: str | None, hint: str) -> Failure:
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        if part:
            how = f"`{part}` {how}"
        return Failure(f"the {self.role} failed", command=self.text, status=how, hint=hint)


@contextmanager
def _stdin_for(
    context: Context, only_reader: str, blocks: Iterator[bytes], file: InputFile | None
) -> Iterator[Feed]:
    """Gives a command its input as `CMD < FILE` does: a descriptor, or else blocks for a pipe.

    In `head -n1; sort`, head reads a whole buffer and seeks back to the end of its line. In a pipe
    it cannot, and sort loses the rest. So stdin is a file: `file` itself where that is large and
    holds exactly the blocks, and otherwise a copy of them. A pipe saves that work where the only
    reader is a filter, which cannot tell the difference, or a program whose copy would be large.
    """
    if FILTER.match(only_reader):
        yield blocks
        return
    if file and file["size"] > SMALL_BYTES:
        with opened(file) as stored:
            same, different = _compare(stored, blocks)
            if not different and same == stored.status().st_size:
                yield stored.descriptor
                if same < stored.status().st_size:  # the next attempt finds it grown, and copies it
                    raise Failure("the input grew while the command was reading it")
                return
        blocks = chain(_first_bytes(file, same), [different], blocks)
    with tempfile.TemporaryFile(dir=context.scratch) as copy:
        for block in blocks:
            copy.write(block)
            context.steps += 1
            if copy.tell() > SMALL_BYTES and _is_program(only_reader.partition(" ")[0]):
                copy.seek(0)
                yield chain(iter(partial(copy.read, BLOCK_BYTES), b""), blocks)
                return
            if copy.tell() > SMALL_BYTES and copy.tell() > shutil.disk_usage(context.scratch).free:
                raise Failure(
                    "the command's input would fill the disk, as the file that it reads from",
                    next="if it reads its input once, write `cat | CMD`; or set a larger work_dir",
                )
        copy.seek(0)
        yield copy.fileno()


def _compare(stored: OpenFile, blocks: Iterator[bytes]) -> tuple[int, bytes]:
    """Returns how far the blocks are the file's own bytes, and the first block that is not."""
    same = 0
    for block in blocks:
        if stored.at(same, len(block)) != block:
            return same, block
        same += len(block)
    return same, b""


def _first_bytes(file: InputFile, count: int) -> Iterator[bytes]:
    with opened(file) as stored:
        yield from stored.chunks(0, count)


def _is_program(name: str) -> bool:
    """Tells whether it is certainly no shell, whose commands could take turns at the input."""
    with suppress(OSError), open(name if name.startswith("./") else "", "rb") as file:
        return bool(re.match(rb"\x7fELF|#!.*(python|perl|ruby|node)", file.readline(200)))
    return bool(_PROGRAM.fullmatch(name))


def _pump(
    context: Context, process: subprocess.Popen[bytes], feed: Feed, log: TaskLog | None
) -> Iterator[bytes]:
    """Feeds the process blocks, unless it reads a file, and yields its stdout as it comes."""
    assert process.stdout
    stdin, stdout = process.stdin and process.stdin.fileno(), process.stdout.fileno()
    poller = select.poll()
    open_pipes = set()
    for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
        os.set_blocking(pipe := stream.fileno(), False)
        processes.widen_pipe(pipe, PIPE_BYTES)
        poller.register(pipe, select.POLLOUT if stream is process.stdin else select.POLLIN)
        open_pipes.add(pipe)
    unwritten = memoryview(b"")
    moved = before = offset = 0
    while open_pipes:
        if moved > PIPE_BYTES and moved - before < TRICKLE_BYTES:
            time.sleep(TRICKLE_PAUSE_SECONDS)
        before = moved
        ready = poller.poll(200)
        if isinstance(feed, int) and offset != (offset := os.lseek(feed, 0, os.SEEK_CUR)):
            context.steps += 1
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
                assert process.stdin and not isinstance(feed, int)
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


def _doubt(shell: Shell, status: int, complained: bool) -> str | None:
    """Says why a status that --ok-exit names may be another command's crash, if it may."""
    if status == 1 and shell.has_grep:
        return "--ok-exit 1 covers only the grep; to accept another's, write { CMD || [ $? = 1 ]; }"
    if complained and (status == 1 or (status in _CRASH_STATUSES and shell.has_pipeline)):
        return (
            f"a crash also gives {status}, so --ok-exit accepts it only with nothing on stderr; "
            "send harmless messages to /dev/null"
        )
    return None


def _hint(command: str, shell: Shell, status: int) -> str:
    if script := next((name for name in _SCRIPT.findall(command) if not os.path.exists(name)), ""):
        return f"tasks run in a folder of their own: ship {script} with --file, and call ./{script}"
    if status == 1 and "grep" in command and not shell.has_grep:
        return 'if this is "no match" from a grep that another program started, add --ok-exit 1'
    if status == 126 and is_noexec("."):
        return "the work folder is mounted noexec: call an interpreter, or set another work_dir"
    if status == 126:
        return "a script needs execute permission, or an interpreter in front of it"
    if status == 127:
        return (
            f"the PATH that was searched is {os.environ.get('PATH', '')}\n"
            "ssh reads no ~/.profile; to add a folder, write --env 'PATH=FOLDER:$PATH'\n"
            "or ship the program with --file, and call it as ./NAME"
        )
    return ""
