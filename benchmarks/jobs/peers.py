"""What the other systems need to run sshmr's job files: their records, and a two-value reducer."""

import csv
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import add
from pathlib import Path
from typing import Any

COLUMNS = ["id", "user", "city", "amount", "time"]
CORES = int(os.environ["CORES"])
INPUT, OUTPUT = os.environ["INPUT"], os.environ["OUTPUT"]


def mapping(workload: str) -> Callable[[Iterable[str]], Iterator[tuple[Any, Any]]]:
    """From a partition's lines to the pairs of the workload's own mapper."""
    name = workload.partition("-")[0]
    source = (Path(__file__).parent / "functions" / f"{name}.py").read_text()

    def pairs(lines: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        exec(source, job := {})
        mapper = job["mapper"]
        if workload == "sales-csv":
            lines = (row for row in csv.DictReader(lines, COLUMNS) if row["id"] != "id")
        elif workload == "sales-jsonl":
            lines = map(json.loads, lines)
        for record in lines:
            yield from mapper("", record)

    return pairs


def merging(workload: str) -> Callable[[Any, Any], Any]:
    return (lambda a, b: (a[0] + b[0], a[1] + b[1])) if workload.startswith("sales") else add


def line(pair: tuple[Any, Any]) -> str:
    key, value = pair
    return "\t".join(map(str, (key, *value) if isinstance(value, tuple) else pair))


@contextmanager
def timed(repeats: int = 1) -> Iterator[None]:
    """Reports this block's time, for each repeat, in place of the whole process's."""
    began = time.perf_counter()
    yield
    Path("seconds").write_text(str((time.perf_counter() - began) / repeats))
