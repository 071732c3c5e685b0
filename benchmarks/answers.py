"""Checks a system's output against the answer that the generator knows."""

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

    def add(self, lines: list[bytes]) -> None:
        self.lines += len(lines)
        self.checksum += sum(map(crc32, lines))


def check(output: Path, expected: Answer, *, ordered: bool) -> None:
    found = Answer()
    last: list[bytes] = []
    for lines in _blocks(sorted(output.glob("[!._]*"))):
        found.add(lines)
        if ordered and last + lines != sorted(last + lines):
            raise WrongAnswer("the output is not sorted")
        last = lines[-1:]
    if found.lines != expected.lines:
        raise WrongAnswer(f"the output has {found.lines:,} lines, not {expected.lines:,}")
    if found != expected:
        raise WrongAnswer("the output has the right number of lines, but not the right lines")


def _blocks(parts: Iterable[Path]) -> Iterator[list[bytes]]:
    for part in parts:
        with part.open("rb") as file:
            while lines := file.readlines(1 << 22):
                yield lines
