from collections.abc import Iterator


def mapper(path: str, line: str) -> Iterator[tuple[str, float]]:
    user, amount = line.split("\t")
    yield user, float(amount)
