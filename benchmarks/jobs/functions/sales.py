from collections.abc import Iterator

Totals = tuple[int, float]


def mapper(path: str, row: dict[str, str]) -> Iterator[tuple[str, Totals]]:
    yield row["city"], (1, float(row["amount"]))


def reducer(city: str, totals: Iterator[Totals]) -> Iterator[tuple[str, Totals]]:
    counts, amounts = zip(*totals, strict=True)
    yield city, (sum(counts), sum(amounts))


combiner = reducer
