"""Frames between the coordinator and a worker. Nothing in a frame is ever executed.

A frame is two lengths, a JSON object and raw bytes. A `bytes` value anywhere in the object travels
among the raw bytes, and a marker takes its place in the JSON.
"""

from __future__ import annotations

import json
import struct
from typing import Any, Dict, Iterator

Json = Dict[str, Any]

MAX_FRAME_BYTES = 256 << 20  # room for a listing of half a million files
_LENGTHS = struct.Struct("!II")
_MARKER = "\0"
_MARKER_IN_JSON = b'{"\\u0000":['


class ProtocolError(Exception):
    pass


def encode(message: Json) -> bytes:
    attached: list[bytes] = []
    size = 0

    def attach(value: object) -> Json:
        nonlocal size
        if not isinstance(value, bytes):
            raise TypeError(f"a {type(value).__name__} cannot be sent")
        attached.append(value)
        size += len(value)
        return {_MARKER: [size - len(value), size]}

    header = json.dumps(message, separators=(",", ":"), default=attach).encode()
    return b"".join((_LENGTHS.pack(len(header), size), header, *attached))


def _decode(header: bytes, attached: bytes) -> Json:
    def detach(found: Json) -> object:
        span = found.get(_MARKER)
        return attached[span[0] : span[1]] if type(span) is list else found

    try:
        message = json.loads(header, object_hook=detach if _MARKER_IN_JSON in header else None)
    except (ValueError, TypeError, IndexError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise ProtocolError("a message is not a JSON object")
    return message


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Json]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTHS.size:
            header, attached = _LENGTHS.unpack_from(buffer)
            if header + attached > MAX_FRAME_BYTES:
                raise ProtocolError(f"a message is larger than {MAX_FRAME_BYTES >> 20} MiB")
            middle = _LENGTHS.size + header
            end = middle + attached
            if len(buffer) < end:
                return
            with memoryview(buffer) as view:
                message = _decode(bytes(view[_LENGTHS.size : middle]), bytes(view[middle:end]))
            del buffer[:end]
            yield message
