"""What every transport provides."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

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


class StderrTail:
    """Drains a stream, since unread stderr would block stdout, and keeps its end."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._tail = b""
        self._thread = threading.Thread(
            target=self._drain, args=(read,), name="sshmr-stderr", daemon=True
        )
        self._thread.start()

    def text(self) -> str:
        return self._tail.decode(errors="replace")

    def wait(self, seconds: float | None = None) -> None:
        self._thread.join(seconds)

    def _drain(self, read: Callable[[int], bytes]) -> None:
        with suppress(OSError, EOFError):
            while data := read(65536):
                self._tail = (self._tail + data)[-STDERR_TAIL_BYTES:]
