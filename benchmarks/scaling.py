"""Memory and time at sizes far past --memory: python -m benchmarks.scaling"""

import gzip
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click
import psutil

from benchmarks import answers, data
from benchmarks.hosts import environment
from sshmr.scheduler.messages import Won
from sshmr.store.record import JobRecord

MIB = 1 << 20
JOBS = Path(__file__).parent / "jobs"
MANY_VALUES = """
def mapper(path, line):
    for value in range(20_000_000):
        yield "key", value

def reducer(key, values):
    yield key, sum(values)
"""


class Figures(NamedTuple):
    seconds: float
    task_mib: float
    coordinator_mib: float


def run(scratch: Path, check: Callable[[Path], object], *arguments: object) -> Figures:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        output = Path(folder, "output")
        command = ["sshmr", "run", "--quiet", "--memory", "64M", "-o", output, *arguments]
        env = environment() | {"XDG_STATE_HOME": folder, "TMPDIR": folder}
        began, coordinator = time.perf_counter(), 0
        job = psutil.Popen(list(map(str, command)), env=env)
        while job.poll() is None:
            with suppress(psutil.Error):
                coordinator = max(coordinator, job.memory_info().rss)
            time.sleep(0.02)
        seconds = time.perf_counter() - began
        if job.returncode:
            raise subprocess.CalledProcessError(job.returncode, command)
        check(output)
        [record] = Path(folder).glob("sshmr/jobs/*")
        winners = (fact for fact in JobRecord(record).facts() if isinstance(fact, Won))
        task = max(won.report["peak_memory"] for won in winners)
    return Figures(seconds, task / MIB, coordinator / MIB)


def holding(*lines: bytes) -> Callable[[Path], None]:
    answer = answers.Answer()
    answer.add(list(lines))
    return lambda output: answers.check(output, answer, ordered=False)


@click.command()
@data.folder_option
def main(cache: Path) -> None:
    """Runs each job with --memory 64M, checks its answer, and prints the peaks."""
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        scratch = Path(folder)
        (one := scratch / "one").write_text("a\n")
        idle = run(scratch, holding(b"a\n"), "-i", one).task_mib
        click.echo(f"An idle task takes {idle:.0f} MiB.\n")
        click.echo("| Job | Time (s) | Largest task, above idle (MiB) | Coordinator (MiB) |")
        click.echo("| --- | --- | --- | --- |")

        def row(name: str, check: Callable[[Path], object], *arguments: object) -> None:
            seconds, task, coordinator = run(scratch, check, *arguments)
            click.echo(f"| {name} | {seconds:.1f} | {task - idle:.0f} | {coordinator:.0f} |")

        def workload_row(name: str, scale: float, *arguments: object) -> None:
            dataset = data.prepare(name, scale, scratch)
            size = sum(path.stat().st_size for path in dataset.folder.iterdir())
            row(
                f"{name}, {size / 1e9:.2g} GB",
                lambda output: answers.check(output, dataset.answer, ordered=dataset.ordered),
                *("-i", dataset.folder, *arguments),
            )

        for scale in (0.4, 4):
            workload_row("sort", scale, "--total-order")
        for scale in (0.4, 4):
            workload_row("logs", scale, JOBS / "functions/logs.py")

        (small := scratch / "small").mkdir()
        for number in range(20_000):
            (small / str(number)).write_text("a\n")
        counting = ("--aggregate", "count")
        row("20,000 files", holding(b"a\t20000\n"), "-i", small, "--mapper", "cat", *counting)

        records = b"".join(b"%d\t%097d\n" % (n % 2, n * 7919**9) for n in range(200_000))
        (archive := scratch / "large.gz").write_bytes(gzip.compress(records, 1) * 100)
        halves = holding(b"0\t10000000\n", b"1\t10000000\n")
        row("a gzip that unpacks to 2 GB", halves, "-i", archive, *counting)

        (job := scratch / "job.py").write_text(MANY_VALUES)
        row("one key, 20 million values", holding(b"key\t199999990000000\n"), job, "-i", one)


if __name__ == "__main__":
    main()
