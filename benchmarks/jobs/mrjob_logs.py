from collections.abc import Iterator

from mrjob.job import MRJob
from mrjob.protocol import TextProtocol


class BytesByUrl(MRJob):
    OUTPUT_PROTOCOL = TextProtocol

    def mapper(self, _: None, line: str) -> Iterator[tuple[str, int]]:
        fields = line.split()
        yield fields[6], int(fields[9])

    def combiner(self, url: str, sizes: Iterator[int]) -> Iterator[tuple[str, int]]:
        yield url, sum(sizes)

    def reducer(self, url: str, sizes: Iterator[int]) -> Iterator[tuple[str, str]]:
        yield url, str(sum(sizes))


if __name__ == "__main__":
    BytesByUrl.run()
