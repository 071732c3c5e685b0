"""A child process as a channel: a local worker, the system's ssh, or a proxy command."""

import os
import signal
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from sshmr.errors import HostError
from sshmr.transport.channel import Endpoint, StderrTail


class ProcessChannel:
    """Talks to the child over sockets, since closing a pipe would not wake a blocked thread."""

    def __init__(
        self, argv: Sequence[str], *, grace: float, env: Mapping[str, str] | None = None
    ) -> None:
        self.endpoint: Endpoint | None = None
        self._grace = grace
        self._closing = threading.Lock()
        self._ended = False
        self.stream, child_stream = socket.socketpair()
        self._stderr, child_stderr = socket.socketpair()
        with child_stream, child_stderr:
            try:
                # In its own session, Ctrl-C reaches the coordinator alone, which then tidies up.
                self._process = subprocess.Popen(
                    argv,
                    stdin=child_stream.fileno(),
                    stdout=child_stream.fileno(),
                    stderr=child_stderr.fileno(),
                    env=env,
                    start_new_session=True,
                )
            except OSError as error:
                self.stream.close()
                self._stderr.close()
                raise HostError(
                    f"cannot start {argv[0]}: {error.strerror}",
                    next="check that it is installed, and this machine's limits (ulimit -a)",
                ) from None
        self._tail = StderrTail(self._stderr.recv)

    @property
    def exit_status(self) -> int | None:
        """Known after close."""
        return self._process.returncode

    def send(self, data: bytes) -> None:
        self.stream.sendall(memoryview(data))

    def recv(self, size: int) -> bytes:
        try:
            data = self.stream.recv(size)
        except OSError:
            data = b""
        self._ended = not data
        return data

    def stderr_text(self) -> str:
        if self._ended:
            self._tail.wait(1)  # the reason for the end may still be on its way
        return self._tail.text()

    def close(self) -> None:
        with self._closing:
            if self._process.returncode is not None:
                return
            shut_down(self.stream, socket.SHUT_WR)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(self._grace)
            with suppress(ProcessLookupError, PermissionError):  # the group may be gone
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            shut_down(self.stream)
            self._tail.wait(0.2)
            shut_down(self._stderr)  # a process that left the group may still hold it
            self._tail.wait()
            self.stream.close()
            self._stderr.close()


def shut_down(sock: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    with suppress(OSError):  # the other end went first
        sock.shutdown(how)
