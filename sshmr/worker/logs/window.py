"""Reads a log by time: groups its lines into records, and keeps those of --since and --until.

A record is never written before its time, but may be written long after. So --since may skip the
start of a file that is in order, and --until only filters.
"""

from __future__ import annotations

import itertools
import json
import math
import re
import time
from contextlib import suppress
from typing import Callable, Iterator, List, NamedTuple, Tuple

from sshmr.worker.inputs import InputFormat, SplitReader, limits
from sshmr.worker.inputs.model import Malformed
from sshmr.worker.inputs.planned import OpenFile
from sshmr.worker.logs.record_times import SECOND
from sshmr.worker.logs.years import starts_without_year, with_years

TimeOf = Callable[[bytes], "int | None"]
# The lines of some whole records, and the same with the year before each of syslog's stamps.
Stretch = Tuple[List[bytes], List[bytes]]

MARGIN_SECONDS = 60  # before the window, at which a file is entered
DISORDER_SECONDS = 10  # between the writers of one log
PROBE_BYTES = 2048
SPREAD_PROBES = 200
LEAST_SKIP_BYTES = 256 << 10
_NO_STAMP = "no time stamp that sshmr knows"
_NO_STAMP_FIX = "narrow the pattern, or choose files by their last change with --modified-since"
_JSON_DOCUMENT = re.compile(rb"\s*(?:\[\s*\{|\{\s*\n)")
_CRI = re.compile(rb"\S+ (stdout|stderr) ([PF])(?::\S*)?(?: (.*))?", re.S)


class TimedRecord(NamedTuple):
    line: int
    time: int | None
    text: bytes


def window_test(options: InputFormat) -> Callable[[int | None], bool]:
    """Returns a function that tells whether a record of that time is wanted."""
    since, until = options.get("since"), options.get("until")
    if since is None and until is None:
        return lambda _: True
    low = -math.inf if since is None else round(since * SECOND)
    high = math.inf if until is None else round(until * SECOND)
    return lambda instant: instant is not None and low <= instant < high


def stretches(reader: SplitReader, blocks: Iterator[bytes], time_of: TimeOf) -> Iterator[Stretch]:
    """Regroups the blocks so that no record is cut. Refuses a file that has no stamp."""
    first = list(itertools.islice(blocks, 1))
    blocks = itertools.chain(first, blocks)
    if first and starts_without_year(first[0]):
        blocks, twin = itertools.tee(blocks)
        pairs: Iterator[Stretch] = zip(map(_lines, blocks), map(_lines, with_years(reader, twin)))
    else:
        pairs = ((lines, lines[:]) for lines in map(_lines, blocks))
    held: list[bytes] = []
    held_dated: list[bytes] = []
    size, has_stamp = 0, False
    for lines, dated in pairs:
        cut = next((n for n in reversed(range(len(lines))) if time_of(dated[n]) is not None), None)
        if cut is None:
            held += lines
            held_dated += dated
            if (size := size + sum(map(len, lines))) > limits.LINE_BYTES:
                limit = f"{limits.LINE_BYTES // limits.MIB} MiB"
                raise Malformed(f"{limit} of the file have {_NO_STAMP}", _NO_STAMP_FIX)
            continue
        if not has_stamp and not reader.format.options.get("with_years"):
            # Lines above the first stamp, as of a record that a rotation has cut, take its time.
            (held_dated or dated)[0] = next(line for line in dated if time_of(line) is not None)
        if cut or held:
            yield held + lines[:cut], held_dated + dated[:cut]
        held, held_dated, size, has_stamp = lines[cut:], dated[cut:], 0, True
    is_one_line = len(held) == 1 and not (reader.lines or reader.split["start"])
    if is_one_line and any(map(time_of, held[0].split(b"\r")[1:])):
        raise Malformed("its stamped lines end in CR, but the file in LF", "turn each CR into LF")
    if has_stamp:
        yield held, held_dated
    elif any(map(bytes.strip, held)):
        raise Malformed(f"the file has {_NO_STAMP}", _NO_STAMP_FIX)


def _lines(block: bytes) -> list[bytes]:
    return block.split(b"\n")[:-1]


def timed_records(
    reader: SplitReader, blocks: Iterator[bytes], time_of: TimeOf
) -> Iterator[list[TimedRecord]]:
    """Yields the records of the window, and counts the reader's lines."""
    is_wanted = window_test(reader.format.options)
    for lines, dated in stretches(reader, blocks, time_of):
        times, first = list(map(time_of, dated)), reader.lines + 1
        starts = [n for n, instant in enumerate(times) if instant is not None or not n]
        reader.lines += len(lines)
        yield [
            TimedRecord(first + start, times[start], b"\n".join(lines[start:end]))
            for start, end in zip(starts, [*starts[1:], None])
            if is_wanted(times[start])
        ]


def within_window(reader: SplitReader, blocks: Iterator[bytes], time_of: TimeOf) -> Iterator[bytes]:
    """Yields each run of the window's lines, and counts those that lie between the runs."""
    options, is_inside = reader.format.options, False
    is_wanted = window_test(options)

    def belongs(line: bytes) -> bool:
        nonlocal is_inside
        if (instant := time_of(line)) is not None:
            is_inside = is_wanted(instant)
        return is_inside

    for lines, dated in stretches(reader, blocks, time_of):
        start, shown = 0, dated if options.get("with_years") else lines
        for is_kept, run in itertools.groupby(map(belongs, dated)):
            count = len(list(run))
            if is_kept:
                yield b"\n".join([*shown[start : start + count], b""])
            else:
                reader.lines += count
            start += count


def entry_offset(file: OpenFile, since: float, time_of: TimeOf) -> int:
    """Returns an offset before which no record of the window starts.

    It bisects on the newest stamp of a block, since single records may be late. Then it probes what
    it would skip, densely near the cut. Any sign of a backlog or of joined logs gives 0.
    """

    def newest(offset: int) -> float:
        for size in (PROBE_BYTES, 16 * PROBE_BYTES, limits.MIB):
            lines = file.at(offset, size).split(b"\n")[bool(offset) : -1]
            if found := [instant for instant in map(time_of, lines) if instant is not None]:
                # A longer probe reaches past its neighbours, so only its first stamp counts.
                return (max(found) if size == PROBE_BYTES else found[0]) / SECOND
        return math.inf

    if _JSON_DOCUMENT.match(file.at(0, PROBE_BYTES)):
        return 0
    target = since - MARGIN_SECONDS
    if len({time.localtime(max(0, since + hours * 3600)).tm_gmtoff for hours in (-3, 3)}) > 1:
        target -= 3 * 3600  # stamps without a zone may repeat an hour
    with suppress(Malformed):  # the map reports it
        low, high = 0, file.size
        while high - low > PROBE_BYTES:
            middle = (low + high) // 2
            low, high = (middle, high) if newest(middle) < target else (low, middle)
        if low < LEAST_SKIP_BYTES:
            return 0
        near = (low - int(PROBE_BYTES * 1.25**n) for n in range(100))
        places = {*range(0, low, max(2 * PROBE_BYTES, low // SPREAD_PROBES)), *near, low}
        found = [newest(offset) for offset in sorted(places) if offset >= 0]
        highest = itertools.accumulate(found, max)
        if all(top < since and top - one <= DISORDER_SECONDS for top, one in zip(highest, found)):
            return low
    return 0


def container_records(
    reader: SplitReader, blocks: Iterator[bytes], time_of: TimeOf
) -> Iterator[list[TimedRecord]]:
    """Yields the window's Docker or Kubernetes messages whole, each behind its stream's name."""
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
                stream, part, is_last = _container_line(line)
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


def _container_line(line: bytes) -> tuple[bytes, bytes, bool]:
    """Returns the stream, the text, and whether that ends a message."""
    if found := _CRI.fullmatch(line):
        return found[1], found[3] or b"", found[2] == b"F"
    entry = json.loads(line.decode(errors="surrogateescape"))
    text = entry["log"].encode(errors="surrogateescape")
    return entry["stream"].encode(), re.sub(rb"\r?\n\Z", b"", text), text.endswith(b"\n")
