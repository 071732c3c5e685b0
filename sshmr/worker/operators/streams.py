"""The two forms that records take inside a task, text and pairs, and the ways between them."""

from __future__ import annotations

import json
import reprlib
from itertools import chain, islice, starmap
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Tuple, Union

from sshmr.worker.codec.escaping import escape
from sshmr.worker.errors import Failure, Refusal
from sshmr.worker.inputs.limits import LINE_BYTES, MIB
from sshmr.worker.jobapi import Function
from sshmr.worker.shuffle.runs import split_lines

Pair = Tuple[Any, Any]
BLOCK_CHARACTERS = 1 << 17
_GENERATOR_FLAG = 0x20  # inspect.CO_GENERATOR, from a module that is slow to import


class Group:
    """Which group a reducer is at, as bytes that sort in key order."""

    key = b""


class Text(NamedTuple):
    blocks: Iterator[bytes]  # of whole lines
    key_fields: int = 1


class Pairs(NamedTuple):
    pairs: Iterator[Pair]
    verbatim: bool = False  # the strings are fields of text lines, and so need no escapes
    group: Group | None = None  # set where the pairs come from groups in key order


Stream = Union[Text, Pairs]


def decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError as error:
        raise Refusal(
            "a string holds half a surrogate pair, which UTF-8 cannot express",
            string=ascii(text[max(0, error.start - 20) : error.end + 20]),
            next="use --output-format jsonl, or clean the string",
        ) from None


def whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Gathers a command's output into blocks that end at LF, and ends its last line."""
    held: list[bytes] = []
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if size >= BLOCK_CHARACTERS and (end := chunk.rfind(b"\n") + 1):
            yield b"".join([*held, chunk[:end]])
            held, size = [chunk[end:]], len(chunk) - end
        else:
            held.append(chunk)
        if size > LINE_BYTES + BLOCK_CHARACTERS:
            raise Refusal(
                f"a record is longer than the limit of {LINE_BYTES // MIB} MiB",
                next="end each record with a newline",
            )
    if rest := b"".join(held):
        yield rest if rest.endswith(b"\n") else rest + b"\n"


def leading_fields(count: int) -> Callable[[bytes], bytes]:
    """A function from a line to its first fields. A line with too few is all key."""
    if count == 1:
        return lambda line: line[: line.find(9)]
    return lambda line: b"\t".join(line[:-1].split(b"\t", count)[:count])


def split_text(blocks: Iterable[bytes], key_fields: int) -> Iterator[tuple[bytes, bytes]]:
    key_of = leading_fields(key_fields)
    for line in chain.from_iterable(map(split_lines, blocks)):
        key = key_of(line)
        yield key, line[len(key) + 1 : -1]


def text_key(key: bytes, fields: int) -> str | tuple[str, ...]:
    """A line's key as a function gets it."""
    return decode(key) if fields == 1 else tuple(decode(key).split("\t"))


def as_pairs(stream: Stream) -> Iterator[Pair]:
    if isinstance(stream, Pairs):
        return stream.pairs
    blocks, fields = stream
    return ((text_key(key, fields), decode(value)) for key, value in split_text(blocks, fields))


def as_text(stream: Stream) -> Iterator[bytes]:
    if isinstance(stream, Text):
        return stream.blocks
    return in_blocks(starmap(renderer(stream.verbatim), stream.pairs))


def in_blocks(lines: Iterable[str]) -> Iterator[bytes]:
    block: list[str] = []
    size = 0
    for line in lines:
        block.append(line)
        size += len(line) + 16
        if size > BLOCK_CHARACTERS:
            yield encode("".join(block))
            block, size = [], 0
    if block:
        yield encode("".join(block))


def renderer(verbatim: bool) -> Callable[[Any, Any], str]:
    """A function that writes a pair as one tab-separated line."""
    text: Callable[[str], str] = str.__str__ if verbatim else escape

    def field(item: Any) -> str:
        if isinstance(item, str):
            return text(str.__str__(item))
        if isinstance(item, (bytes, bytearray)):
            return text(decode(bytes(item)))
        if isinstance(item, float):
            return float.__repr__(item)
        if item is None or isinstance(item, (int, list, tuple, dict)):
            return to_json(item)  # which has its own escapes for tabs and newlines
        plain = _plain(item)
        return text(plain) if isinstance(plain, str) else to_json(plain)

    def render(key: Any, value: Any) -> str:
        if type(key) is str and type(value) is int:
            return f"{text(key)}\t{value}\n"
        parts = (part if isinstance(part, tuple) else (part,) for part in (key, value))
        return "\t".join(map(field, chain.from_iterable(parts))) + "\n"

    return render


def _plain(item: Any) -> Any:
    """The nearest thing that JSON has."""
    if isinstance(item, (bytes, bytearray)):
        return decode(bytes(item))
    if isinstance(item, (set, frozenset)):
        return sorted(item, key=lambda member: (type(member).__name__, member))
    if hasattr(item, "isoformat"):
        return item.isoformat()
    if hasattr(item, "tolist"):
        return item.tolist()
    if hasattr(item, "__dataclass_fields__"):
        return {name: getattr(item, name) for name in item.__dataclass_fields__}
    if type(item).__name__ == "deque":
        return list(item)
    if type(item).__name__ in ("Decimal", "Fraction", "complex", "timedelta", "UUID"):
        return str(item)
    if hasattr(type(item), "__members__"):
        return item.name
    hint = "list(...) of it" if hasattr(item, "__iter__") else "strings, numbers, lists or dicts"
    raise Refusal(f"a {type(item).__name__} cannot be written out", next=f"yield {hint}")


def _json_writer(**options: Any) -> Callable[[Any], str]:
    encoder = json.JSONEncoder(default=_plain, **options)

    def write(item: Any) -> str:
        try:
            return str(item) if type(item) is int else encoder.encode(item)
        except (TypeError, ValueError) as error:
            raise Refusal(f"JSON cannot hold a value: {error}", value=reprlib.repr(item)) from None

    return write


to_json = _json_writer(ensure_ascii=False)
to_strict_json = _json_writer(allow_nan=False)


def call_on_each(role: str, function: Function, arguments: Iterable[Pair]) -> Iterator[Pair]:
    """Everything that the function yields, with no Python frame between it and the consumer."""
    exhausted: list[bool] = []

    def note_end() -> Iterator[Pair]:
        exhausted.append(True)
        yield from ()

    def check_end() -> Iterator[Pair]:
        # The iterators in C take a function's own StopIteration for the end of the input.
        if not exhausted:
            raise Failure(f"the {role} raised StopIteration", hint="next() found no item")
        yield from ()

    def returning(key: Any, value: Any) -> Any:
        return series(role, key, function(key, value))

    yields = getattr(getattr(function, "__code__", None), "co_flags", 0) & _GENERATOR_FLAG
    call: Callable[[Any, Any], Any] = function if yields else returning
    pairs = chain.from_iterable(starmap(call, chain(arguments, note_end())))

    def first_checked() -> Iterator[Pair]:
        for pair in islice(pairs, 1):
            yield checked(role, pair)

    return chain(first_checked(), pairs, check_end())


def series(role: str, key: Any, result: Any) -> Any:
    """What a function returned, unless a bare pair or value could pass for a series of pairs."""
    if result is None:
        return ()
    if isinstance(result, dict):
        raise Refusal(f"the {role} returned a dict", next="return its .items()")
    is_two = type(result) is tuple and len(result) == 2
    is_one_pair = is_two and (result[0] is key or not all(map(_is_pair, result)))
    if is_one_pair or isinstance(result, (int, float, str, bytes)):
        raise Refusal(
            f"the {role} returned {reprlib.repr(result)}",
            next="write `yield key, value`, or return a list of such pairs, or None",
        )
    return result


def _is_pair(item: Any) -> bool:
    # A string of two characters would unpack without complaint.
    return isinstance(item, (tuple, list)) and len(item) == 2


def checked(role: str, pair: Any) -> Pair:
    if _is_pair(pair):
        return pair[0], pair[1]
    raise Refusal(
        f"the {role} gave {reprlib.repr(pair)}, which is not a pair",
        next="write `yield key, value`",
    )
