"""Cuts what a task sends into lines, and keeps a large result out of memory until it is decoded."""

import tempfile
import weakref

from sshmr.errors import JobFailed
from sshmr.worker.codec.ranges import FileRange
from sshmr.worker.task.sweep import RESULT

LARGE_BYTES = 16 << 20


class ResultLines:
    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._large: FileRange | None = None

    def feed(self, data: bytes) -> list[bytes | FileRange]:
        """The lines that the data completes. A large result comes in a file, without its mark."""
        *whole, rest = data.split(b"\n")
        lines: list[bytes | FileRange] = [*whole]
        if whole:
            self._add(whole[0])
            lines[0] = self._large or bytes(self._unfinished)
            self._unfinished, self._large = bytearray(), None
        self._add(rest)
        return lines

    def _add(self, data: bytes) -> None:
        self._unfinished += data
        is_large = len(self._unfinished) > LARGE_BYTES and self._unfinished.startswith(RESULT)
        try:
            if is_large and self._large is None:
                file = tempfile.TemporaryFile()  # noqa: SIM115 (it goes with its range)
                self._large = FileRange(file, len(RESULT), -len(RESULT))
                weakref.finalize(self._large, file.close)
            if self._large is not None:
                self._large.size += self._large.file.write(self._unfinished)
                self._large.file.flush()
                self._unfinished.clear()
        except OSError as error:
            raise JobFailed(
                f"cannot keep a large result in {tempfile.gettempdir()}: {error.strerror}",
                next="set TMPDIR to a folder with room",
            ) from None
