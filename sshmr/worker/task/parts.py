"""Writes a final task's records as one part of the result."""

from __future__ import annotations

import hashlib
import zlib
from itertools import count
from typing import Any, Iterator, Sequence

from sshmr.worker.codec.columns import encode_values
from sshmr.worker.operators.batches import ordered_batches
from sshmr.worker.operators.records import Pairs, Records, Text, as_pairs
from sshmr.worker.operators.rendering import json_lines, tsv_lines
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.runs import count_lines, split_lines
from sshmr.worker.task.report import Report

_GZIP = 16 + zlib.MAX_WBITS  # zlib's gzip header holds no time, so equal parts have equal digests


def _library_lines(keys: Sequence[Any], values: Sequence[Any], verbatim: bool) -> bytes:
    return b"\n".join([*encode_values(list(zip(keys, values))), b""])


_WRITERS = {"tsv": tsv_lines, "jsonl": json_lines, "pairs": _library_lines}


def render(records: Records, output_format: str, ranked: bool = False) -> Iterator[bytes]:
    """Yields blocks of output. `ranked` starts lines with key and serial number, for merging."""
    if isinstance(records, Text) and output_format == "tsv":
        yield from records.blocks
        return
    pairs, serials = as_pairs(records), count()
    for batch in ordered_batches(pairs):
        block = _WRITERS[output_format](batch.keys, batch.values, pairs.verbatim)
        if ranked:
            fields = zip(batch.reduced_keys, serials, split_lines(block))
            block = b"".join(map(b"%b\t%012x\t%b".__mod__, fields))
        yield block


def write_part(context: Context, records: Records, path: str, interleaved: bool) -> Report:
    """Writes the part. Its keys are `interleaved` with other parts' if a hash dealt them out."""
    merging = context.job["merge_parts"] and interleaved
    ranked = merging and isinstance(records, Pairs) and records.current_key is not None
    in_order = merging and isinstance(records, Text)
    written, digest, last = 0, hashlib.sha256(), b""
    rules = context.job["hadoop"]
    packer = zlib.compressobj(wbits=_GZIP) if rules and rules["gzip"] else None
    with open(path, "xb") as part:

        def store(data: bytes) -> None:
            part.write(data)
            digest.update(data)

        for block in context.stepping(render(records, context.job["output_format"], ranked)):
            store(packer.compress(block) if packer else block)
            written += count_lines(block)
            if in_order:
                lines = [last, *split_lines(block)]
                in_order, last = lines == sorted(lines), lines[-1]
        if packer:
            store(packer.flush())
        size = part.tell()
    order = "ranked" if ranked else "sorted" if in_order else None
    return {"produced": (written, size, digest.hexdigest()), "order": order}
