"""A child is a forked process group that runs one operation at a time.

`Child` is the server's side of it, and `_serve` its own. The two talk over a socket, and the
child's stdout and stderr come through a pipe.

Most children run one operation and end, so each task starts clean. One that has imported
packages such as numpy, or holds a DuckDB or the result of a `@sshmr.once` function, stays for the
next task with the same packages and variables. It first forgets all that it can of the task before.
"""

from __future__ import annotations

import gc
import os
import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from typing import Iterator

from sshmr.worker import jobapi
from sshmr.worker.errors import Failure, Refusal
from sshmr.worker.runtime import processes, protocol
from sshmr.worker.runtime.calls import Invocation, Outcome, outcome_of, perform
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.machine import WakingClock
from sshmr.worker.runtime.protocol import Frame
from sshmr.worker.runtime.tasklog import MAX_COUNTERS, TaskLog, Throttle
from sshmr.worker.runtime.workspace import Workspace
from sshmr.worker.spec import JobSpec

# A task that only waits still wakes a few times a second, and the clock ticks every 10 ms.
IDLE_CPU_SHARE, IDLE_CPU_SECONDS = 0.05, 0.035
OUTPUT_BYTES_PER_SECOND = 8 << 10
_WHAT_IS_PROGRESS = "reading, writing and computing are progress; --task-timeout 0 waits for ever"
_READ_BYTES = 1 << 18
_WRITE_SECONDS = 2  # a child that is stopped must not stop the server
WINDOW_BYTES = 1 << 19  # of streamed messages; at most two windows are unacknowledged

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class Child:
    def __init__(self, request: Frame, job: JobSpec, clock: WakingClock) -> None:
        self._clock = clock
        self._decoder = protocol.Decoder()
        self._throttle = Throttle(OUTPUT_BYTES_PER_SECOND)
        self._status: int | None = None
        self.silent = False  # its end of the socket has closed
        self._begin(request, job)
        with ExitStack() as undo:  # a host may be out of descriptors or processes
            self._socket, theirs = map(undo.enter_context, socket.socketpair())
            self.stderr, stderr = _pipe(undo)
            lifeline, self._lifeline = _pipe(undo)
            self.pid = os.fork()
            undo.pop_all()
        if self.pid == 0:
            try:
                os.setpgid(0, 0)
                os.dup2(stderr, 1)  # a stray print() must not become data
                os.dup2(stderr, 2)
                # A copy of the channel or of another task's lifeline would keep it open.
                processes.close_all_but([theirs.fileno(), lifeline])
                processes.hold_lifeline(lifeline)
                _serve(request.body, job, theirs)
            finally:
                os._exit(0)  # whatever happens, the child never returns to the server's loop
        with suppress(OSError):
            os.setpgid(self.pid, self.pid)  # on both sides, so that no kill can come too early
        theirs.close()
        os.close(stderr)
        os.close(lifeline)
        os.set_blocking(self.stderr, False)
        self._socket.settimeout(_WRITE_SECONDS)
        self.messages = self._socket.fileno()

    def _begin(self, request: Frame, job: JobSpec) -> None:
        self.session, self.id = request.session, request.call
        self.job = job
        self._shows_output = job["program"] == "sweep" and request.body.name == "run_map"
        self.active = self._clock.now()
        self.stays = False  # it has finished, and waits for another task
        self.modules: list[str] = []  # those of the worker's that it had to load
        self._timeout: float = request.body.timeout
        self._windows = 0  # of messages, unacknowledged. With two, the child waits
        self._halfway: processes.CpuUse | None = None
        self._log, self._output = TaskLog(), b""
        self._outcome: Outcome | None = None

    def take(self, request: Frame, job: JobSpec) -> bool:
        """Hands another task to a child that stayed. False if it has gone in the meantime."""
        self._begin(request, job)
        return not self.reaped() and self._write(Frame("call", body=(request.body, job)))

    def acknowledge(self, ack: Frame) -> None:
        self._windows -= 1
        self.active = self._clock.now()
        self._write(ack)

    def _write(self, frame: Frame) -> bool:
        with suppress(OSError):
            self._socket.sendall(protocol.encode(frame))
            return True
        return False

    def read_frames(self) -> Iterator[Frame]:
        """Yields what is for the coordinator, and keeps the outcome."""
        try:
            data = self._socket.recv(_READ_BYTES)
        except ConnectionResetError:
            data = b""
        self.active = self._clock.now()
        self.silent = not data
        for frame in self._decoder.feed(data):
            self._windows += frame.kind == "window"
            if frame.kind == "reply":
                self._outcome, self.stays, self.modules = frame.body
            else:
                yield frame._replace(session=self.session, call=self.id)

    def read_stderr(self) -> bytes:
        data = os.read(self.stderr, _READ_BYTES)
        self.active = self._clock.now()
        self._log.feed(data)
        self._output += data if self._shows_output else b""
        return data

    def output_frames(self, is_last: bool = False) -> Iterator[Frame]:
        """Yields what a sweep's task has printed, for the caller to see."""
        lines, self._output = self._throttle.admit(self._output, is_last), b""
        if lines:
            yield Frame("message", self.session, self.id, {"output": lines})

    def reaped(self) -> bool:
        if self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = status if pid else None
        return self._status is not None

    def reply(self, dead: bool) -> Outcome | None:
        """Returns the outcome, if there is one yet. A `dead` child has nothing left to be read."""
        if self._outcome is None:
            if dead:
                self._fail(death(self._status or 0))
            elif self._timeout and self._windows < 2 and self._has_stalled():
                message = f"the task made no progress for {self._timeout:g} s"
                self._fail(Failure(message, hint=_WHAT_IS_PROGRESS))
            else:
                return None
        assert self._outcome
        if not self.stays:
            processes.kill_group(self.pid)
        with suppress(BlockingIOError):
            for _ in range(16):  # bounded, since an escaped process may write for ever
                if not self.read_stderr():
                    break
        log = self._log.finish()
        counters = self._log.counters
        for name, value in self._outcome.pop("counters", {}).items():
            counters[name] = counters.get(name, 0) + value
        if len(counters) > MAX_COUNTERS:
            counters, message = {}, f"a task has over {MAX_COUNTERS:,} counters"
            self._fail(Refusal(message, next="emit them as keys"))
        if self._log.dropped_matches:
            message = "grep took its input for binary, and left out matches"
            self._fail(Refusal(message, next="use grep -a"))
        return {**self._outcome, "log": log, "counters": counters}

    def _has_stalled(self) -> bool:
        """Whether it was silent for the timeout, and did not compute in the second half of it."""
        now = self._clock.now()
        if now - self.active < self._timeout / 2:
            self._halfway = None
        elif self._halfway is None:
            self._halfway = processes.cpu_use_of(self.pid)
        elif now - self.active > self._timeout:
            cpu, runnable = processes.cpu_use_of(self.pid)
            idle = max(IDLE_CPU_SECONDS, IDLE_CPU_SHARE * self._timeout / 2)
            # On a busy host, a task of low priority mostly waits for a core.
            if abs(cpu - self._halfway.cpu) < idle and not runnable & self._halfway.runnable:
                return True
            self.active, self._halfway = now, None
        return False

    def _fail(self, failure: Failure) -> None:
        self._outcome = outcome_of(failure, self.job["work_dir"])

    def close(self) -> None:
        processes.kill_group(self.pid)
        self._socket.close()
        os.close(self.stderr)
        os.close(self._lifeline)


def _pipe(undo: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        undo.callback(os.close, end)
    return ends


def death(status: int) -> Failure:
    if not os.WIFSIGNALED(status):
        return Failure(f"the task exited with status {os.WEXITSTATUS(status)} before it finished")
    number = os.WTERMSIG(status)
    hint = "if the host ran out of memory, lower --memory or --slots"
    return Failure(
        f"the task was killed by signal {number} ({signal.strsignal(number)})",
        hint=hint if number == signal.SIGKILL else "",
    )


class _Server:
    """The connection to the server."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._lock = connection, threading.Lock()
        self._incoming = self._read()
        self._streamed, self._awaits_ack = 0, False

    def write(self, frame: Frame) -> int:
        data = protocol.encode(frame)
        with self._lock:
            self._socket.sendall(data)
        return len(data)

    def report(self, progress: int) -> None:
        self.write(Frame("progress", body=progress))

    def stream(self, message: object) -> None:
        self._streamed += self.write(Frame("message", body=message))
        if self._streamed >= WINDOW_BYTES:
            self.write(Frame("window"))
            if self._awaits_ack:  # for the window before this one
                next(self._incoming)
            self._streamed, self._awaits_ack = 0, True

    def next_task(self) -> tuple[Invocation, JobSpec]:
        self._streamed, self._awaits_ack = 0, False
        call, job = next(frame.body for frame in self._incoming if frame.kind == "call")
        return Invocation(*call), job

    def _read(self) -> Iterator[Frame]:
        decoder = protocol.Decoder()
        while data := self._socket.recv(1 << 20):
            yield from decoder.feed(data)
        raise EOFError


def _serve(call: Invocation, job: JobSpec, connection: socket.socket) -> None:
    gc.freeze()  # or the first collection would copy every page that is shared with the server
    server, pid = _Server(connection), os.getpid()
    variables, path, inherited = dict(os.environ), list(sys.path), set(sys.modules)
    installed: set[str] = set()
    while True:
        workspace = Workspace(job["work_dir"], job["folder"])
        context = Context(job, workspace, server.report, server.stream)
        threading.Thread(target=context.report_progress, daemon=True).start()
        outcome = perform(call, context)
        outcome["counters"] = jobapi.counters
        if os.getpid() != pid:
            return  # the job's code has forked, and this is its copy
        context.ended.set()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        new = sys.modules.keys() - inherited - installed
        own = _sort_modules(new, installed, workspace)
        has_done_a_task = call.slot and "result" in outcome
        stays = has_done_a_task and (context.keeps_slot or _may_stay(installed, own))
        ours = [name for name in new if name.startswith("sshmr.")]
        server.write(Frame("reply", body=(outcome, stays, ours)))
        if not stays:
            return
        inherited |= new - own.keys() - installed
        earlier, (call, job) = job, server.next_task()
        if job["id"] != earlier["id"]:
            jobapi.once_results.clear()
        if not jobapi.once_results:  # whose objects may belong to the job's own modules
            for name in own:
                sys.modules.pop(name, None)
        jobapi.counters.clear()
        sys.path[:] = path
        sys.path_importer_cache.clear()
        if tempfile := sys.modules.get("tempfile"):
            vars(tempfile)["tempdir"] = None  # it remembers the TMPDIR of the task before
        if os.environ != variables:
            os.environ.clear()
            os.environ.update(variables)


def _sort_modules(names: set[str], installed: set[str], workspace: Workspace) -> dict[str, str]:
    """Adds the modules of packages to `installed`. Returns the job's own, with their files."""
    own, caches = {}, os.path.join(workspace.work_dir, "sshmr-cache-")
    for name in names:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.startswith("sshmr."):
            continue
        if file.startswith(workspace.root + os.sep):
            own[name] = file
        elif {"site-packages", "dist-packages"} & {*file.split(os.sep)} or file.startswith(caches):
            installed.add(name)
        elif not file.startswith(_STANDARD_LIBRARY):
            own[name] = file
    return own


def _may_stay(installed: set[str], own: dict[str, str]) -> bool:
    if jobapi.once_results:
        return True
    if not installed or any(file.endswith(".so") for file in own.values()):
        return False  # an extension module cannot be loaded a second time
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return True
    return False  # what the task left running ends with this process group
