from collections.abc import Iterator


def mapper(path: str, line: str) -> Iterator[tuple[str, int]]:
    fields = line.split()
    yield fields[6], int(fields[9])


def reducer(url: str, sizes: Iterator[int]) -> Iterator[tuple[str, int]]:
    yield url, sum(sizes)


combiner = reducer
