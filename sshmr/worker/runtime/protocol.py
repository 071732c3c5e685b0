"""Frames: two lengths, a JSON object, and raw bytes. Nothing in a frame is ever executed."""

from __future__ import annotations

import json
import struct
from typing import Any, Dict, Iterator

Json = Dict[str, Any]

MAX_FRAME_BYTES = 256 << 20  # room for a listing of half a million files
_LENGTHS = struct.Struct("!II")


class ProtocolError(Exception):
    pass


def encode(message: Json, payload: bytes = b"") -> bytes:
    header = json.dumps(message, separators=(",", ":")).encode()
    return b"".join((_LENGTHS.pack(len(header), len(payload)), header, payload))


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[Json, bytes]]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTHS.size:
            header, payload = _LENGTHS.unpack_from(buffer)
            if header + payload > MAX_FRAME_BYTES:
                raise ProtocolError(f"a message is larger than {MAX_FRAME_BYTES >> 20} MiB")
            middle = _LENGTHS.size + header
            if len(buffer) < middle + payload:
                return
            try:
                message = json.loads(buffer[_LENGTHS.size : middle])
            except (ValueError, RecursionError):
                message = None
            if not isinstance(message, dict):
                raise ProtocolError("a message is not a JSON object")
            with memoryview(buffer) as view:
                body = bytes(view[middle : middle + payload])
            del buffer[: middle + payload]
            yield message, body
