from collections.abc import Iterator

import sshmr


def by_user_and_digit(path: str, line: str) -> Iterator[tuple[tuple[str, str], float]]:
    user, amount = line.split("\t")
    yield (user, amount[-1]), float(amount)


def total(key: object, amounts: Iterator[float]) -> Iterator[tuple[object, float]]:
    yield key, sum(amounts)


steps = [
    sshmr.Step(by_user_and_digit, total, total),
    sshmr.Step(lambda key, amount: [(key[0], amount)], total, total),
]
