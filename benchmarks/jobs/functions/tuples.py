"""Every record crosses the shuffle, as a tuple."""

from collections.abc import Iterator


def mapper(path: str, line: str) -> Iterator[tuple[str, tuple[int, float]]]:
    user, amount = line.split("\t")
    yield user, (1, float(amount))


def reducer(user: str, values: Iterator[tuple[int, float]]) -> Iterator[tuple[str, float]]:
    yield user, sum(amount for _, amount in values)
