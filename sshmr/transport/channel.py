"""What every transport provides, and the channel to a child process."""

import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from sshmr.errors import HostError

STDERR_TAIL_BYTES = 16 * 1024


@dataclass(frozen=True)
class Endpoint:
    """How the coordinator reached a host, for workers that want to reach it too.

    `host_keys` are plain keys, as "type base64". For a host that is trusted through a certificate
    authority it is the key inside the verified certificate, which ssh accepts as a plain key. It
    is empty where ssh did not reveal a key, as over a ControlMaster with none on file.
    """

    hostname: str
    port: int
    user: str
    host_keys: tuple[str, ...]
    identity_files: tuple[str, ...]


class Channel(Protocol):
    """The standard streams of a running command. One thread may send while another receives."""

    endpoint: Endpoint | None

    def send(self, data: bytes) -> None:
        """Blocks until all is sent. Raises OSError once the channel has ended."""

    def recv(self, size: int) -> bytes:
        """Blocks for up to `size` bytes. Gives b"" at the end, whatever caused it."""

    def stderr_text(self) -> str:
        """The last of the command's stderr."""

    def close(self) -> None:
        """Releases blocked calls, from any thread. Bytes still in flight may be lost."""


class StderrTail(threading.Thread):
    """Drains a stream, since unread stderr would block stdout, and keeps its end."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        super().__init__(name="sshmr-stderr", daemon=True)
        self._read, self._tail = read, b""
        self.start()

    def run(self) -> None:
        with suppress(Exception):  # each transport has its own errors for a stream that has ended
            while data := self._read(65536):
                self._tail = (self._tail + data)[-STDERR_TAIL_BYTES:]

    def text(self, has_ended: bool) -> str:
        self.join(1 if has_ended else 0)  # the reason for the end may still be on its way
        return self._tail.decode(errors="replace")


class ProcessChannel:
    """A local worker, the system's ssh or a proxy command, as a channel.

    It talks over sockets, since closing a pipe would not wake a blocked thread.
    """

    def __init__(self, argv: Sequence[str], *, grace: float, prompts: bool = True) -> None:
        """Without `prompts` no ssh that it starts, not even a jump host's, opens a dialog."""
        self.endpoint: Endpoint | None = None
        self._grace = grace
        self._closing = threading.Lock()
        self._ended = False
        self.stream, child_stream = socket.socketpair()
        self._stderr, child_stderr = socket.socketpair()
        with child_stream, child_stderr:
            try:
                # In its own session, Ctrl-C reaches the coordinator alone, which then tidies up.
                self.process = subprocess.Popen(
                    argv,
                    stdin=child_stream.fileno(),
                    stdout=child_stream.fileno(),
                    stderr=child_stderr.fileno(),
                    env=None if prompts else {**os.environ, "SSH_ASKPASS_REQUIRE": "never"},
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
        return self._tail.text(self._ended)

    def close(self) -> None:
        with self._closing:
            if self.process.returncode is not None:
                return
            shut_down(self.stream, socket.SHUT_WR)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(self._grace)
            with suppress(ProcessLookupError, PermissionError):  # the group may be gone
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            shut_down(self.stream)
            self._tail.join(0.2)
            shut_down(self._stderr)  # a process that left the group may still hold it
            self._tail.join()
            self.stream.close()
            self._stderr.close()


def shut_down(sock: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    with suppress(OSError):  # the other end went first
        sock.shutdown(how)
