"""Frames between the coordinator and a worker. Nothing in a frame is ever executed.

A frame is two lengths, JSON and raw bytes. A `bytes` value anywhere in the body travels among the
raw bytes, and a marker takes its place in the JSON. A worker's children talk to it in frames too.
"""

from __future__ import annotations

import json
import struct
from contextlib import suppress
from typing import Any, Iterator, Literal, NamedTuple

MAX_FRAME_BYTES = 256 << 20  # room for a listing of half a million files
_LENGTHS = struct.Struct("!II")
_MARKER = "\0"
_JSON_MARKER = b'{"\\u0000":['


class Frame(NamedTuple):
    kind: Literal[
        "heartbeat",
        # From the coordinator
        "open",  # a session. The body is its JobSpec, and the lease in seconds
        "stop",  # the session's work
        "close",  # the session
        "call",  # an Invocation
        "cancel",  # the call
        "ack",  # it has dealt with a window of the call's messages
        "exit",
        # From the worker
        "loaded",  # its code has arrived
        "machine",  # what the host has to offer, at the start
        "progress",  # the bytes of input that the call has done
        "message",  # what the call streams
        "window",  # the end of a window of messages
        "reply",  # an Outcome, for a call or an opening
        "lost",  # the session's folder is gone
    ]
    session: int = 0
    call: int = 0
    body: Any = None


class ProtocolError(Exception):
    pass


def encode(frame: Frame) -> bytes:
    attached: list[bytes] = []
    size = 0

    def attach(value: object) -> object:
        nonlocal size
        if not isinstance(value, bytes):
            raise TypeError(f"a {type(value).__name__} cannot be sent")
        attached.append(value)
        size += len(value)
        return {_MARKER: [size - len(value), size]}

    header = json.dumps(frame, separators=(",", ":"), default=attach).encode()
    return b"".join((_LENGTHS.pack(len(header), size), header, *attached))


def _decode(header: bytes, attached: bytes) -> Frame:
    def detach(found: dict[str, object]) -> object:
        span = found.get(_MARKER)
        return attached[span[0] : span[1]] if type(span) is list else found

    with suppress(ValueError, TypeError, IndexError, RecursionError):
        frame = Frame(*json.loads(header, object_hook=detach if _JSON_MARKER in header else None))
        if type(frame.session) is type(frame.call) is int:
            return frame
    raise ProtocolError("a frame is malformed")


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Frame]:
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
                frame = _decode(bytes(view[_LENGTHS.size : middle]), bytes(view[middle:end]))
            del buffer[:end]
            yield frame
