"""Writes a final task's records as one part of the result."""

from __future__ import annotations

import hashlib
import zlib
from contextlib import suppress
from itertools import starmap
from typing import Any, Callable, Iterator

from sshmr.worker.codec.values import encode_value
from sshmr.worker.errors import Damaged
from sshmr.worker.operators import streams
from sshmr.worker.operators.streams import Group, Pairs, Stream, Text, to_strict_json
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.protocol import Json
from sshmr.worker.shuffle.runs import count_lines, split_lines

_GZIP = 16 + zlib.MAX_WBITS  # zlib's gzip header holds no time, so equal parts have equal digests


def _json_line(key: Any, value: Any) -> str:
    # json would quote a Decimal, and an exact sum is a number.
    exact = type(value).__name__ == "Decimal" and value.is_finite()
    return (
        f'{{"key": {to_strict_json(key)}, "value": {value if exact else to_strict_json(value)}}}\n'
    )


def _library_line(key: Any, value: Any) -> str:
    return streams.decode(encode_value((key, value))) + "\n"


def _ranked(lines: Iterator[str], group: Group) -> Iterator[str]:
    """Puts the group and a serial number first, so that the coordinator can merge the parts."""
    for serial, line in enumerate(lines):
        yield f"{streams.decode(group.key)}\t{serial:012x}\t{line}"


def render(stream: Stream, output_format: str, ranked: bool = False) -> Iterator[bytes]:
    if isinstance(stream, Text) and output_format == "tsv":
        return stream.blocks
    line: Callable[[Any, Any], str] = {"jsonl": _json_line, "pairs": _library_line}.get(
        output_format
    ) or streams.renderer(isinstance(stream, Pairs) and stream.verbatim)
    lines: Iterator[str] = starmap(line, streams.as_pairs(stream))
    if ranked and isinstance(stream, Pairs) and stream.group:
        lines = _ranked(lines, stream.group)
    return streams.in_blocks(lines)


def write_part(context: Context, stream: Stream, path: str, interleaved: bool) -> Json:
    """`order` tells the coordinator how parts can be merged: "ranked", "sorted" or not at all."""
    merging = context.job["merge_parts"] and interleaved
    ranked = merging and isinstance(stream, Pairs) and stream.group is not None
    in_order = merging and isinstance(stream, Text)
    records, digest, last = 0, hashlib.sha256(), b""
    rules = context.job["hadoop"]
    packer = zlib.compressobj(wbits=_GZIP) if rules and rules["gzip"] else None
    with open(path, "xb") as part:

        def store(data: bytes) -> None:
            part.write(data)
            digest.update(data)

        for block in render(stream, context.job["output_format"], ranked):
            store(packer.compress(block) if packer else block)
            records += count_lines(block)
            context.steps += 1
            if in_order:
                lines = [last, *split_lines(block)]
                in_order, last = lines == sorted(lines), lines[-1]
        if packer:
            store(packer.flush())
        size = part.tell()
    order = "ranked" if ranked else "sorted" if in_order else None
    return {"produced": [records, size, digest.hexdigest()], "order": order}


def has_digest(path: str, digest: str, on_progress: Callable[[], None] = lambda: None) -> bool:
    found = hashlib.sha256()
    with suppress(FileNotFoundError), open(path, "rb") as part:
        while chunk := part.read(1 << 20):
            found.update(chunk)
            on_progress()
        return found.hexdigest() == digest
    return False


def is_whole(context: Context, path: str, digest: str) -> bool:
    def step() -> None:
        context.steps += 1

    return has_digest(path, digest, step)


def check_part(context: Context, path: str, digest: str) -> None:
    if not is_whole(context, path, digest):
        raise Damaged("a part is missing or damaged", file=path)
