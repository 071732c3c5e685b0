"""Reads the logs that Docker and Kubernetes keep for a container, and joins their split lines."""

from __future__ import annotations

import json
import re
from typing import Iterator

from sshmr.worker.inputs import SplitReader
from sshmr.worker.logs.window import TimedRecord, TimeOf, window_test

_CRI = re.compile(rb"\S+ (stdout|stderr) ([PF])(?::\S*)?(?: (.*))?", re.S)


def container_records(
    reader: SplitReader, blocks: Iterator[bytes], time_of: TimeOf
) -> Iterator[list[TimedRecord]]:
    """Yields the window's messages, each behind its stream and a space."""
    is_wanted = window_test(reader.format.options)
    begun: dict[bytes, tuple[TimedRecord, list[bytes]]] = {}  # by stream

    def finished(stream: bytes) -> Iterator[TimedRecord]:
        first, parts = begun.pop(stream)
        if is_wanted(first.time):
            yield first._replace(text=stream + b" " + b"".join(parts))

    for block in blocks:
        records: list[TimedRecord] = []
        for line in block.split(b"\n")[:-1]:
            reader.lines += 1
            if not line.strip():
                continue
            try:
                stream, part, is_last = _parse(line)
            except (ValueError, KeyError, TypeError, AttributeError):
                problem = f"a line is in neither Docker's format nor the CRI's: {line[:100]!r}"
                reader.reject(reader.lines, problem, "read other logs with read_log")
                continue
            if stream not in begun:
                begun[stream] = TimedRecord(reader.lines, time_of(line), b""), []
            begun[stream][1].append(part)
            if is_last:
                records += finished(stream)
        yield records
    yield [record for stream in list(begun) for record in finished(stream)]


def _parse(line: bytes) -> tuple[bytes, bytes, bool]:
    """Returns the stream, the text, and whether that ends a message."""
    if found := _CRI.fullmatch(line):
        return found[1], found[3] or b"", found[2] == b"F"
    entry = json.loads(line.decode(errors="surrogateescape"))
    text = entry["log"].encode(errors="surrogateescape")
    return entry["stream"].encode(), re.sub(rb"\r?\n\Z", b"", text), text.endswith(b"\n")
