"""The seeded input of each workload, and its answer."""

import json
import math
import shutil
import string
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import cycle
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
URLS = USERS = 50_000
CITIES = 300
AGGREGATES = ("sum", "mean", "min", "max", "count", "distinct")
PACKERS = {"bz2": "bzip2", "xz": "xz -1", "zst": "zstd -q --rm"}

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
    files: int = FILES
    packers: tuple[str, ...] = ()  # programs that compress the files in turn; "true" leaves one


@dataclass(frozen=True)
class Dataset:
    folder: Path
    answer: Answer
    ordered: bool


def prepare(name: str, scale: float, cache: Path) -> Dataset:
    workload = WORKLOADS[name]
    lines_per_file = 1 if name == "tiny" else max(1, round(workload.lines * scale / workload.files))
    folder = cache / f"{name}-{lines_per_file * workload.files}"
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
    for index, block in enumerate(
        workload.generate(RandomState(SEED), sizes * workload.files, answer)
    ):
        with (folder / f"{index // len(sizes)}.txt").open("ab") as file:
            file.write(block)
    for path, packer in zip(sorted(folder.iterdir()), cycle(workload.packers)):
        subprocess.run([*packer.split(), path], check=True)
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


def records(random: RandomState, sizes: list[int], answer: Answer) -> Iterator[bytes]:
    alphabet = np.frombuffer((string.ascii_letters + string.digits).encode(), np.uint8)
    for size in sizes:
        records = alphabet[random.randint(0, len(alphabet), (size, 100), np.uint8)]
        records[:, 10] = ord("\t")
        records[:, -1] = ord("\n")
        block = records.tobytes()
        answer.add(block.splitlines(keepends=True))
        yield block


def _sales(form: str, random: RandomState, sizes: list[int], answer: Answer) -> Iterator[bytes]:
    """Counted and summed by city."""
    row = {
        "csv": b"%d,user%d,city%d,%d.%02d,2026-01-15T10:%02d:00\n",
        "jsonl": b'{"id": %d, "user": "user%d", "city": "city%d", "amount": %d.%02d, '
        b'"time": "2026-01-15T10:%02d:00"}\n',
    }[form]
    counts, cents, serial = np.zeros(CITIES, np.int64), np.zeros(CITIES, np.int64), 0
    for size in sizes:
        tops = (USERS, CITIES, 1000, 100, 60)
        _, city, whole, part, _ = columns = [random.randint(0, top, size) for top in tops]
        np.add.at(counts, city, 1)
        np.add.at(cents, city, 100 * whole + part)
        rows = zip(range(serial, serial + size), *(c.tolist() for c in columns), strict=True)
        header = b"id,user,city,amount,time\n" if form == "csv" and not serial else b""
        yield header + b"".join([row % values for values in rows])
        serial += size
    answer.total = 0
    totals = enumerate(zip(counts.tolist(), (cents / 100).tolist(), strict=True))
    answer.add([b"city%d\t%d\t%r" % (city, *total) for city, total in totals if total[0]])


def _amounts(kind: str, random: RandomState, sizes: list[int], answer: Answer) -> Iterator[bytes]:
    """Users with amounts such as 123.45, and one aggregate of each user's."""
    by_user: dict[int, list[int]] = {}
    for size in sizes:
        users, cents = (random.randint(0, top, size).tolist() for top in (USERS, 100_000))
        for user, amount in zip(users, cents, strict=True):
            by_user.setdefault(user, []).append(amount)
        rows = zip(users, cents, strict=True)
        yield b"".join([b"user%d\t%d.%02d\n" % (user, *divmod(c, 100)) for user, c in rows])
    fold = {
        "sum": lambda cents: sum(cents) / 100,
        "mean": lambda cents: sum(cents) / len(cents) / 100,
        "min": lambda cents: min(cents) / 100,
        "max": lambda cents: max(cents) / 100,
        "count": len,
        "distinct": lambda cents: len(set(cents)),
    }[kind]
    answer.total = 0
    answer.add([b"user%d\t%r" % (user, fold(cents)) for user, cents in by_user.items()])


WORKLOADS = {
    "words": Workload(4_000_000, _words),
    "logs": Workload(3_200_000, _logs),
    "logs-gz": Workload(3_200_000, _logs, packers=("gzip",)),
    **{f"logs-{end}": Workload(800_000, _logs, packers=(p,)) for end, p in PACKERS.items()},
    "logs-half-gz": Workload(3_200_000, _logs, packers=("gzip",) * 4 + ("true",) * 4),
    "logs-one-file": Workload(3_200_000, _logs, files=1),
    "logs-small-files": Workload(400_000, _logs, files=4000),
    "day": Workload(10_000, _logs, files=1),
    "sales-csv": Workload(2_000_000, partial(_sales, "csv"), files=1),
    "sales-jsonl": Workload(2_000_000, partial(_sales, "jsonl"), files=1),
    **{f"amounts-{k}": Workload(2_000_000, partial(_amounts, k), files=1) for k in AGGREGATES},
    "sort": Workload(5_000_000, records, ordered=True),
    "tiny": Workload(FILES, _words),
}
