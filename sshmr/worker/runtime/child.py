"""One operation in a process group of its own, seen from both sides of the fork.

The coordinator names an operation as `module.function` within this package. It takes a Context
and the request's arguments, and returns a JSON object.
"""

from __future__ import annotations

import errno
import os
import signal
import sys
import threading
import traceback
from contextlib import ExitStack, suppress
from importlib import import_module

from sshmr.worker.errors import Failure, Refusal
from sshmr.worker.runtime import processes, protocol
from sshmr.worker.runtime.clock import WakingClock
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.protocol import Json
from sshmr.worker.runtime.tasklog import MAX_COUNTERS, TaskLog
from sshmr.worker.runtime.workspace import Workspace
from sshmr.worker.spec import JobSpec

_READ_BYTES = 1 << 16


def describe(error: BaseException, folder: str) -> Json:
    """An exception as the reply that the coordinator gets."""
    if isinstance(error, Failure):
        failure = {"kind": error.kind, "message": error.message, "details": error.details}
        return {"failure": {**failure, **error.culprit}}
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        details = {"folder": folder, "next": "free some space, or set another work_dir"}
        return {"failure": {"kind": "disk-full", "message": "the disk is full", "details": details}}
    trace = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    return describe(Failure(f"the worker failed: {error}", traceback=trace), folder)


class Child:
    def __init__(
        self, request: Json, job: JobSpec, workspace: Workspace, clock: WakingClock
    ) -> None:
        self.id: str = request["id"]
        self._timeout: float = request.get("timeout", 0)
        self._folder = workspace.work_dir
        self._clock, self._active = clock, clock.now()
        self._decoder = protocol.Decoder()
        self._log = TaskLog()
        self._outcome: Json | None = None
        self._status: int | None = None
        self.silent = False  # its end of the message pipe has closed
        with ExitStack() as undo:  # a host may be out of descriptors or processes
            self.messages, messages = _pipe(undo)
            self.stderr, stderr = _pipe(undo)
            lifeline, self._lifeline = _pipe(undo)
            self.pid = os.fork()
            undo.pop_all()
        if self.pid == 0:
            try:
                _isolate(messages, stderr, lifeline)
                _perform(request, job, workspace, messages)
            finally:
                os._exit(0)  # whatever happens, the child never returns to the server's loop
        with suppress(OSError):
            os.setpgid(self.pid, self.pid)  # on both sides, so that no kill can come too early
        for end in (messages, stderr, lifeline):
            os.close(end)
        os.set_blocking(self.stderr, False)

    def read_messages(self) -> list[Json]:
        """Returns the progress messages, and keeps the outcome."""
        data = os.read(self.messages, _READ_BYTES)
        self._active = self._clock.now()
        self.silent = not data
        progress = []
        for message, _ in self._decoder.feed(data):
            if "progress" in message:
                progress.append({"id": self.id, **message})
            else:
                self._outcome = message
        return progress

    def read_stderr(self) -> bytes:
        data = os.read(self.stderr, _READ_BYTES)
        self._active = self._clock.now()
        self._log.feed(data)
        return data

    def reaped(self) -> bool:
        if self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = status if pid else None
        return self._status is not None

    def reply(self, dead: bool) -> Json | None:
        """The reply, once there is one. `dead`: it has exited, and all that it sent was read."""
        if self._outcome is None:
            if dead:
                self._outcome = describe(_death(self._status or 0), self._folder)
            elif self._timeout and self._clock.now() - self._active > self._timeout:
                self._outcome = describe(_stall(self._timeout), self._folder)
            else:
                return None
        processes.kill_group(self.pid)
        with suppress(BlockingIOError):
            for _ in range(64):  # bounded, since an escaped process may write for ever
                if not self.read_stderr():
                    break
        log = self._log.finish()
        counters = self._log.counters
        for name, value in self._outcome.get("result", {}).pop("counters", {}).items():
            counters[name] = counters.get(name, 0) + value
        if len(counters) > MAX_COUNTERS:
            refusal = Refusal(
                f"a task has over {MAX_COUNTERS:,} counters", next="emit them as keys"
            )
            self._outcome, counters = describe(refusal, self._folder), {}
        if self._log.dropped_matches:
            refusal = Refusal(
                "grep took its input for binary, and left out matches", next="use grep -a"
            )
            self._outcome = describe(refusal, self._folder)
        return {"id": self.id, **self._outcome, "log": log, "counters": counters}

    def close(self) -> None:
        processes.kill_group(self.pid)
        for end in (self.messages, self.stderr, self._lifeline):
            os.close(end)


def _pipe(undo: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        undo.callback(os.close, end)
    return ends


def _death(status: int) -> Failure:
    if not os.WIFSIGNALED(status):
        return Failure(f"the task exited with status {os.WEXITSTATUS(status)} before it finished")
    number = os.WTERMSIG(status)
    hint = "if the host ran out of memory, lower --memory or --slots"
    return Failure(
        f"the task was killed by signal {number} ({signal.strsignal(number)})",
        hint=hint if number == signal.SIGKILL else "",
    )


def _stall(timeout: float) -> Failure:
    return Failure(
        f"the task made no progress for {timeout:g} s",
        hint="reading, writing or a line on stderr is progress; --task-timeout 0 waits for ever",
    )


def _isolate(messages: int, stderr: int, lifeline: int) -> None:
    os.setpgid(0, 0)
    os.dup2(stderr, 1)  # a stray print() must not become data
    os.dup2(stderr, 2)
    low, high = sorted((messages, lifeline))
    # A copy of the channel or of another task's lifeline would keep it open.
    highest = max(map(int, os.listdir("/dev/fd")))
    for start, end in ((3, low), (low + 1, high), (high + 1, highest + 1)):
        os.closerange(start, end)
    processes.hold_lifeline(lifeline)


def _perform(request: Json, job: JobSpec, workspace: Workspace, messages: int) -> None:
    pipe, lock = os.fdopen(messages, "wb"), threading.Lock()

    def send(message: Json) -> None:
        with lock:
            pipe.write(protocol.encode(message))
            pipe.flush()

    context = Context(job, workspace, lambda progress: send({"progress": progress}))
    try:
        module, function = request["op"].rsplit(".", 1)
        operation = getattr(import_module(f"sshmr.worker.{module}"), function)
        outcome = {"result": operation(context, **request["args"])}
    except BaseException as error:
        outcome = describe(error, workspace.work_dir)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    send(outcome)
