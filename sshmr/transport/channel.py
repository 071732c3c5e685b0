"""What every transport provides, and the channel to a child process."""

import asyncio
import os
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from sshmr.errors import HostError

STDERR_TAIL_BYTES = 16 * 1024
READ_BYTES = 1 << 18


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
    """The standard streams of a running command.

    The thread that logs in uses `recv`. Then the event loop takes over, from `attach` to `detach`.
    """

    endpoint: Endpoint | None = None
    _stderr_tail: bytes = b""  # stderr is always read, since otherwise it would block stdout

    def recv(self, seconds: float) -> bytes:
        """Blocks for some bytes. Gives b"" at the end, whatever caused it, or after `seconds`."""

    def attach(self, receive: Callable[[bytes], None]) -> None:
        """Has the running loop call `receive` with whatever arrives, and with b"" at the end."""

    def send(self, data: bytes) -> None:
        """Sends or queues it, from any thread and without blocking. After the end it is lost."""

    def detach(self) -> None:
        """Takes the channel off the loop."""

    def close(self) -> None:
        """Ends the connection, which may block briefly. Bytes still in flight may be lost."""

    def stderr_text(self) -> str:
        """The last of the command's stderr."""
        return self._stderr_tail.decode(errors="replace")

    def _keep_stderr(self, data: bytes) -> None:
        self._stderr_tail = (self._stderr_tail + data)[-STDERR_TAIL_BYTES:]


class ProcessChannel(Channel):
    """A local worker, the system's ssh or a proxy command, as a channel. It needs no thread."""

    def __init__(self, argv: Sequence[str], *, grace: float, prompts: bool = True) -> None:
        """Without `prompts` no ssh that it starts, not even a jump host's, opens a dialog."""
        self.grace = grace  # the seconds for which `close` lets the process end by itself
        self._loop: asyncio.AbstractEventLoop | None = None
        self._sending, self._unsent = threading.Lock(), bytearray()
        self.has_ended = False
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
        self._stderr.setblocking(False)

    def recv(self, seconds: float, flags: int = 0) -> bytes:
        is_readable = not self.has_ended and self._await(seconds, self.stream)
        return self._read(flags) if is_readable else b""

    def _await(self, seconds: float, *streams: socket.socket) -> bool:
        """Reads stderr until one of the streams is readable, or with none until stderr ends."""
        deadline, poller, stderr = time.monotonic() + seconds, select.poll(), self._stderr.fileno()
        for stream in (self._stderr, *streams):
            poller.register(stream, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0:
            for descriptor, _ in poller.poll(left * 1000):
                if descriptor != stderr:
                    return True
                if not self._read_stderr():
                    if not streams:
                        return True
                    poller.unregister(stderr)
        return False

    def _read(self, flags: int = 0) -> bytes:
        data = b""
        with suppress(ConnectionError):
            data = self.stream.recv(READ_BYTES, flags)
        self.has_ended = not data
        return data

    def _read_stderr(self) -> bool:
        """Returns whether more may come."""
        with suppress(BlockingIOError):
            self._keep_stderr(data := self._stderr.recv(READ_BYTES))
            if not data and self._loop:
                self._loop.remove_reader(self._stderr)
            return bool(data)
        return True

    def attach(self, receive: Callable[[bytes], None]) -> None:
        def on_readable() -> None:
            if not (data := self._read()):
                self.detach()
            receive(data)

        self.stream.setblocking(False)
        self.attach_stderr().add_reader(self.stream, on_readable)

    def attach_stderr(self) -> asyncio.AbstractEventLoop:
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._stderr, self._read_stderr)
        return self._loop

    def send(self, data: bytes = b"") -> None:
        with self._sending:
            if self._loop:
                was_behind = bool(self._unsent)
                self._unsent += data
                with suppress(OSError):  # it is full, or it has ended, which the reader sees too
                    del self._unsent[: self.stream.send(self._unsent)]
                if was_behind != bool(self._unsent):
                    self._loop.call_soon_threadsafe(self._watch_backlog)

    def _watch_backlog(self) -> None:
        if self._loop and self._unsent:
            self._loop.add_writer(self.stream, self.send)
        elif self._loop:
            self._loop.remove_writer(self.stream)

    def detach(self) -> None:
        with self._sending:
            if loop := self._loop:
                loop.remove_reader(self._stderr)
                loop.remove_reader(self.stream)
                loop.remove_writer(self.stream)
            self._loop = None

    def stderr_text(self) -> str:
        if self.has_ended and self.process.returncode is None:
            self._await(1)  # the reason for the end may still be on its way
        return super().stderr_text()

    def close(self) -> None:
        if self.process.returncode is None:
            shut_down(self.stream, socket.SHUT_WR)
            if self._await(self.grace):  # stderr ends with the process, which `wait` sees late
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(self.grace)
            with suppress(ProcessLookupError, PermissionError):  # the group may be gone
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.stream.close()
            self._stderr.close()


def shut_down(sock: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    with suppress(OSError):  # the other end went first
        sock.shutdown(how)
