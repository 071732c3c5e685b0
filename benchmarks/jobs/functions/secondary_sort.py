"""With --key-fields 1, each user's amounts arrive in order."""

from collections.abc import Iterator


def mapper(path: str, line: str) -> Iterator[tuple[tuple[str, float], float]]:
    user, amount = line.split("\t")
    yield (user, float(amount)), float(amount)


def reducer(key: tuple[str], amounts: Iterator[float]) -> Iterator[tuple[str, float]]:
    yield key[0], next(amounts)
