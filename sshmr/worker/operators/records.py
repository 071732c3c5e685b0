"""The two forms that records take inside a task: lines of text, and Python pairs."""

from __future__ import annotations

from itertools import chain, repeat
from typing import Any, Iterable, Iterator, NamedTuple, Sequence, Tuple, Union

from sshmr.worker.errors import Refusal
from sshmr.worker.inputs import text as input_text
from sshmr.worker.inputs.limits import LINE_BYTES, MIB
from sshmr.worker.inputs.model import MalformedLine
from sshmr.worker.shuffle.runs import leading_fields, split_lines

Pair = Tuple[Any, Any]
LONG_LINE = 1000  # from here on, searching each line is quicker than scanning the block
_NOT_SEPARATORS = bytes(set(range(256)) - set(b"\t\n"))


class CurrentKey:
    """The key that is being reduced, as bytes that sort in key order."""

    encoded = b""


class Text(NamedTuple):
    blocks: Iterator[bytes]  # of whole lines
    key_fields: int = 1


class Pairs(NamedTuple):
    pairs: Iterator[Pair]
    verbatim: bool = False  # the strings are fields of text lines, and so need no escapes
    current_key: CurrentKey | None = None  # set where the pairs come from keys in order
    # The role of the function that yields them. Whoever reads them must check that they are pairs,
    # since a generator that did only that would cost as much as a simple mapper.
    unchecked: str = ""


Records = Union[Text, Pairs]


def decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def decode_all(fields: Sequence[bytes]) -> list[str]:
    return decode(b"\n".join(fields)).split("\n") if fields else []


def whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Regroups a command's output into blocks that end at LF, and ends its last line."""
    try:
        yield from input_text.whole_lines(chunks, LINE_BYTES + (1 << 17))  # and room for a key
    except MalformedLine:
        message = f"a record is longer than the limit of {LINE_BYTES // MIB} MiB"
        raise Refusal(message, next="end each record with a newline") from None


def split_block(block: bytes, key_fields: int = 1) -> tuple[list[bytes], list[bytes]]:
    """Returns each line's key and value. Where all lines are alike, no Python runs per line."""
    if b"\t" not in block:
        keys = block.split(b"\n")[:-1]
        return keys, [b""] * len(keys)
    first_end = block.find(b"\n")
    if first_end < LONG_LINE and block.count(b"\t", 0, first_end) == key_fields:
        separators, step = block.translate(None, _NOT_SEPARATORS), key_fields + 1
        if separators == (b"\t" * key_fields + b"\n") * (len(separators) // step):
            fields = block.replace(b"\n", b"\t").split(b"\t")
            keys = fields[0:-1:step]
            if key_fields > 1:
                columns = (fields[start::step] for start in range(1, key_fields))
                keys = list(map(b"\t".join, zip(keys, *columns)))
            return keys, fields[key_fields::step]
    if first_end < LONG_LINE and key_fields == 1:
        parts = list(chain.from_iterable(map(bytes.partition, block.split(b"\n"), repeat(b"\t"))))
        return parts[0:-3:3], parts[2:-3:3]
    lines = split_lines(block)
    keys = list(map(leading_fields(key_fields), lines))
    return keys, [line[len(key) + 1 : -1] for key, line in zip(keys, lines)]


def text_keys(keys: Sequence[bytes], fields: int) -> list[Any]:
    """Decodes lines' keys as a function gets them: strings, or tuples of several fields."""
    texts = decode_all(keys)
    return texts if fields == 1 else list(map(tuple, map(str.split, texts, repeat("\t"))))


def as_pairs(records: Records) -> Pairs:
    if isinstance(records, Pairs):
        return records
    fields = records.key_fields
    columns = (split_block(block, fields) for block in records.blocks)
    pairs = (zip(text_keys(keys, fields), decode_all(values)) for keys, values in columns)
    return Pairs(chain.from_iterable(pairs), verbatim=True)
