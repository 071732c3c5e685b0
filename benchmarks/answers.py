"""Checks a system's output against the answer that the generator knows."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32


class WrongAnswer(Exception):
    pass


@dataclass
class Answer:
    """A checksum of lines that ignores their order and how they are divided into files."""

    lines: int = 0
    checksum: int = 0
    total: float | None = None  # set where values are floats, which systems round differently

    def add(self, lines: list[bytes]) -> None:
        self.lines += len(lines)
        if self.total is None:
            self.checksum += sum(map(crc32, lines))
            return
        for key, *values in (line.split(b"\t") for line in lines):
            self.checksum += crc32(key)
            self.total += (1 + crc32(key) % 1000) * sum(map(float, values))

    def matches(self, other: "Answer") -> bool:
        close = math.isclose(self.total or 0, other.total or 0, rel_tol=1e-11)
        return self.checksum == other.checksum and close


def check(output: Path, expected: Answer, *, ordered: bool) -> None:
    found = Answer(total=None if expected.total is None else 0)
    last: list[bytes] = []
    for lines in _blocks(sorted(output.glob("[!._]*"))):
        found.add(lines)
        if ordered and last + lines != sorted(last + lines):
            raise WrongAnswer("the output is not sorted")
        last = lines[-1:]
    if found.lines != expected.lines:
        raise WrongAnswer(f"the output has {found.lines:,} lines, not {expected.lines:,}")
    if not found.matches(expected):
        raise WrongAnswer("the output has the right number of lines, but not the right lines")


def _blocks(parts: Iterable[Path]) -> Iterator[list[bytes]]:
    for part in parts:
        with part.open("rb") as file:
            while lines := file.readlines(1 << 22):
                yield lines
