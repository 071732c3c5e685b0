"""The seeded input of each workload, and its answer."""

import json
import math
import shutil
import string
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import click
import numpy as np
from numpy.random import RandomState  # unlike Generator, the same stream in every release
from platformdirs import user_cache_path

from benchmarks.answers import Answer

FILES = 8
SEED = 1
BLOCK_LINES = 100_000
WORDS_PER_LINE = 10
VOCABULARY = 200_000
URLS = 50_000

folder_option = click.option(
    "--data",
    "cache",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=user_cache_path("sshmr-bench"),
    envvar="SSHMR_BENCH_DATA",
    show_envvar=True,
    help="Where the input is kept.",
)


@dataclass(frozen=True)
class Workload:
    lines: int
    # Yields a block for each size, and has filled in the answer once it is exhausted.
    generate: Callable[[RandomState, list[int], Answer], Iterator[bytes]]
    ordered: bool = False


@dataclass(frozen=True)
class Dataset:
    folder: Path
    answer: Answer
    ordered: bool


def prepare(name: str, scale: float, cache: Path) -> Dataset:
    workload = WORKLOADS[name]
    lines_per_file = 1 if name == "tiny" else max(1, round(workload.lines * scale / FILES))
    folder = cache / f"{name}-{lines_per_file * FILES}"
    answer_file = folder.with_suffix(".json")
    if not (answer_file.exists() and folder.exists()):
        answer_file.unlink(missing_ok=True)  # written last, it marks the data as complete
        answer = _write_files(workload, lines_per_file, folder)
        answer_file.write_text(json.dumps(asdict(answer)))
    return Dataset(folder, Answer(**json.loads(answer_file.read_text())), workload.ordered)


def _write_files(workload: Workload, lines_per_file: int, folder: Path) -> Answer:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    starts = range(0, lines_per_file, BLOCK_LINES)
    sizes = [min(BLOCK_LINES, lines_per_file - start) for start in starts]
    answer = Answer()
    for index, block in enumerate(workload.generate(RandomState(SEED), sizes * FILES, answer)):
        with (folder / f"{index // len(sizes)}.txt").open("ab") as file:
            file.write(block)
    return answer


def _zipf(random: RandomState, ranks: int, count: int) -> np.ndarray:
    cumulative = np.cumsum(1 / np.arange(1, ranks + 1))
    return np.searchsorted(cumulative, random.random_sample(count) * cumulative[-1])


def _vocabulary(random: RandomState, size: int) -> list[bytes]:
    """Distinct words. The common ones are short, as in a language."""
    words: dict[bytes, None] = {}
    while len(words) < size:
        for letters in random.randint(ord("a"), ord("z") + 1, (size - len(words), 12), np.uint8):
            words[letters.tobytes()[: round(2.25 + math.log10(len(words) + 1))]] = None
    return list(words)


def _add_totals(answer: Answer, keys: list[bytes], totals: np.ndarray) -> None:
    answer.add([b"%s\t%d\n" % pair for pair in zip(keys, totals.tolist(), strict=True) if pair[1]])


def _words(random: RandomState, sizes: list[int], answer: Answer) -> Iterator[bytes]:
    words = _vocabulary(random, VOCABULARY)
    padded = np.array(words, "S13").view(np.uint8).reshape(VOCABULARY, -1)
    counts = np.zeros(VOCABULARY, np.int64)
    for size in sizes:
        ranks = _zipf(random, VOCABULARY, size * WORDS_PER_LINE)
        counts += np.bincount(ranks, minlength=VOCABULARY)
        text = padded[ranks]
        text[:, -1] = ord(" ")
        text[WORDS_PER_LINE - 1 :: WORDS_PER_LINE, -1] = ord("\n")
        yield text.tobytes().translate(None, b"\0")
    _add_totals(answer, words, counts)


def _logs(random: RandomState, sizes: list[int], answer: Answer) -> Iterator[bytes]:
    urls = [b"/articles/%s.html" % word for word in _vocabulary(random, URLS)]
    entry = (
        b'10.%d.%d.%d - - [15/Jan/2026:%02d:%02d:%02d +0000] "GET %s HTTP/1.1" 200 %d'
        b' "-" "Mozilla/5.0 (X11; Linux x86_64) Gecko"\n'
    )
    totals = np.zeros(URLS, np.int64)
    for size in sizes:
        ranks = _zipf(random, URLS, size)
        sent = random.randint(100, 50_000, size)
        np.add.at(totals, ranks, sent)
        columns = [random.randint(0, top, size).tolist() for top in (256, 256, 256, 24, 60, 60)]
        rows = zip(*columns, [urls[rank] for rank in ranks.tolist()], sent.tolist(), strict=True)
        yield b"".join([entry % row for row in rows])
    _add_totals(answer, urls, totals)


def _records(random: RandomState, sizes: list[int], answer: Answer) -> Iterator[bytes]:
    alphabet = np.frombuffer((string.ascii_letters + string.digits).encode(), np.uint8)
    for size in sizes:
        records = alphabet[random.randint(0, len(alphabet), (size, 100), np.uint8)]
        records[:, 10] = ord("\t")
        records[:, -1] = ord("\n")
        block = records.tobytes()
        answer.add(block.splitlines(keepends=True))
        yield block


WORKLOADS = {
    "words": Workload(4_000_000, _words),
    "logs": Workload(3_200_000, _logs),
    "sort": Workload(5_000_000, _records, ordered=True),
    "tiny": Workload(FILES, _words),
}
