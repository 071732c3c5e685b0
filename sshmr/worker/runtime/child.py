"""The server's side of a child: a forked process group that runs one operation at a time.

The two talk over a socket, and the child's stdout and stderr come through a pipe. `slot` is the
child's own side.
"""

from __future__ import annotations

import os
import signal
import socket
from contextlib import ExitStack, suppress
from typing import Iterator

from sshmr.worker.errors import Failure, Refusal
from sshmr.worker.runtime import processes, protocol, slot
from sshmr.worker.runtime.calls import Outcome, outcome_of
from sshmr.worker.runtime.clock import WakingClock
from sshmr.worker.runtime.protocol import Frame
from sshmr.worker.runtime.tasklog import MAX_COUNTERS, TaskLog, Throttle
from sshmr.worker.spec import JobSpec

# A task that only waits still wakes a few times a second, and the clock ticks every 10 ms.
IDLE_CPU_SHARE, IDLE_CPU_SECONDS = 0.05, 0.035
OUTPUT_BYTES_PER_SECOND = 8 << 10
_WHAT_IS_PROGRESS = "reading, writing and computing are progress; --task-timeout 0 waits for ever"
_READ_BYTES = 1 << 18
_WRITE_SECONDS = 2  # a child that is stopped must not stop the server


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
                slot.serve(request.body, job, theirs)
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
        try:
            self._socket.sendall(protocol.encode(frame))
        except OSError:
            return False
        return True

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
