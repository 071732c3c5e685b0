"""What is measured, and the ratios that sshmr aims for."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import answers, hosts
from benchmarks.data import Dataset
from benchmarks.measure import Usage, measure


@dataclass(frozen=True)
class Case:
    """A bash script that reads the files in $INPUT and leaves its answer in the folder $OUTPUT.

    `setup` surrounds each run and is not timed. It gets the input folder and yields more
    variables for the script, such as the inventory of hosts that it has started.
    """

    workload: str
    system: str
    script: str
    setup: Callable[[Path], AbstractContextManager[dict[str, str]]] = lambda _: nullcontext({})
    has_answer: bool = True
    needs_docker: bool = False

    @property
    def is_variant(self) -> bool:
        """Whether it runs under other conditions than the peers, and so compares with none."""
        return self.setup is not Case.setup

    @property
    def name(self) -> str:
        return f"{self.workload}/{self.system}"

    def run(self, dataset: Dataset) -> Usage:
        with (
            tempfile.TemporaryDirectory(dir=dataset.folder.parent) as scratch,
            self.setup(dataset.folder) as variables,
        ):
            output = Path(scratch, "output")
            env = hosts.environment() | {
                "INPUT": str(dataset.folder),
                "OUTPUT": str(output),
                "CORES": str(len(os.sched_getaffinity(0))),
                "AWK": shutil.which("mawk") or "awk",
                "SPARK_LOCAL_IP": "127.0.0.1",
                "XDG_STATE_HOME": scratch,  # keeps these runs out of `sshmr jobs`
            }
            usage = measure(self.script, env | variables, Path(scratch))
            if self.has_answer:
                answers.check(output, dataset.answer, ordered=dataset.ordered)
        return usage


@dataclass(frozen=True)
class Target:
    """The time of `system` should be at most `ratio` times that of `peer`."""

    workload: str
    system: str
    peer: str
    ratio: float | None  # None: measured for its own sake
    plus: tuple[str, str] | None = None  # a case whose time is allowed on top


SSHMR = 'sshmr run -i "$INPUT" -o "$OUTPUT"'
ON_HOSTS = 'sshmr run -c "$CLUSTER" -i in -o "$OUTPUT"'
SORT = 'LC_ALL=C sort --parallel="$CORES" --buffer-size=1G'


def _sshmr_awk(workload: str, options: str) -> Case:
    mapper = f"""--mapper "$AWK -f '$JOBS/{workload}_map.awk'" """
    return Case(workload, "sshmr-awk", f"{SSHMR} {mapper}{options}")


def _shell(workload: str, system: str, command: str) -> Case:
    return Case(workload, system, f'mkdir "$OUTPUT"; {command} >"$OUTPUT/part"')


def _pipeline(workload: str) -> Case:
    mapper = f'"$AWK" -f "$JOBS/{workload}_map.awk" "$INPUT"/*'
    return _shell(workload, "pipeline", f'{mapper} | {SORT} | "$AWK" -f "$JOBS/sum_sorted.awk"')


def _gnu_parallel(workload: str) -> Case:
    each = f'parallel -q -j "$CORES" "$AWK" -f "$JOBS/{workload}_totals.awk" ::: "$INPUT"/*'
    return _shell(workload, "gnu-parallel", f'{each} | "$AWK" -f "$JOBS/sum_unsorted.awk"')


def _mrjob(workload: str) -> Case:
    options = '--no-conf -r local --num-cores "$CORES" --output-dir "$OUTPUT"'
    return Case(workload, "mrjob", f'python "$JOBS/mrjob_{workload}.py" {options} "$INPUT"')


def _programs(workload: str, *systems: str) -> list[Case]:
    return [
        Case(workload, system, f'python "$JOBS/{system.replace("-", "_")}.py" {workload}')
        for system in systems
    ]


def _on_ssh(workload: str, system: str, job: str) -> Case:
    return Case(workload, f"{system}-ssh", f"{ON_HOSTS} {job}", hosts.loopback)


def _in_docker(workload: str, system: str, script: str, **limits: float) -> Case:
    return Case(workload, system, script, partial(hosts.containers, **limits), needs_docker=True)


WORDS, LOGS = '"$JOBS/sshmr_words.py"', '"$JOBS/sshmr_logs.py"'
# The environment is part of the cache's key, so the earlier run and the timed one get the same.
SAME_ENVIRONMENT = 'env -i PATH="$PATH" TMPDIR="$TMPDIR" XDG_STATE_HOME="$TMPDIR"'
INCREMENTAL = f'{SAME_ENVIRONMENT} sshmr run {LOGS} -i "$FILES" --incremental'
COPY_FIRST = f"""mkdir copies
for host in $HOSTS; do scp -q -F "$SSH_CONFIG" "$host:/data/in/*" copies & done; wait
sshmr run {LOGS} -i copies -o "$OUTPUT" """
WITHOUT_OVERLAP = ON_HOSTS.replace("sshmr", 'python "$JOBS/sshmr_without_overlap.py"')
TOTAL_ORDER = "--total-order --slots 1"

CASES = [
    Case("words", "sshmr-python", f"{SSHMR} {WORDS}"),
    _sshmr_awk("words", """--reducer "$AWK -f '$JOBS/sum_sorted.awk'" """),
    _pipeline("words"),
    _gnu_parallel("words"),
    *_programs("words", "spark-rdd", "spark-dataframe", "dask-bag", "duckdb-sql"),
    _mrjob("words"),
    Case("logs", "sshmr-python", f"{SSHMR} {LOGS}"),
    _sshmr_awk("logs", "--aggregate sum"),
    _pipeline("logs"),
    _gnu_parallel("logs"),
    *_programs("logs", "spark-rdd", "spark-dataframe", "dask-bag", "duckdb-sql"),
    _mrjob("logs"),
    # Dask's bags and mrjob have no total order.
    Case("sort", "sshmr", f"{SSHMR} --total-order"),
    _shell("sort", "gnu-sort", f'{SORT} "$INPUT"/*'),
    _shell("sort", "gnu-parallel", 'LC_ALL=C parsort "$INPUT"/*'),
    *_programs("sort", "spark-rdd", "spark-dataframe", "duckdb-sql"),
    Case("tiny", "sshmr-python", f"{SSHMR} {WORDS}"),
    _on_ssh("words", "sshmr-python", WORDS),
    _on_ssh("logs", "sshmr-python", LOGS),
    _on_ssh("sort", "sshmr", "--total-order"),
    _on_ssh("tiny", "sshmr-python", WORDS),
    Case("tiny", "ssh-true", 'ssh -F "$SSH_CONFIG" node1 true', hosts.loopback, has_answer=False),
    Case(
        "logs",
        "sshmr-incremental",
        f'{INCREMENTAL} -o "$OUTPUT"',
        partial(hosts.one_new_file, earlier_run=INCREMENTAL),
    ),
    Case("logs", "sshmr-incremental-first", f'{INCREMENTAL} -o "$OUTPUT"', hosts.one_new_file),
    _in_docker("words", "sshmr-1-container", f"{ON_HOSTS} {WORDS}", count=1, cores=0.4),
    _in_docker("words", "sshmr-4-containers", f"{ON_HOSTS} {WORDS}", cores=0.4),
    _in_docker("logs", "sshmr-100mbit", f"{ON_HOSTS} {LOGS} --slots 1", megabits=100),
    _in_docker("logs", "copy-first-100mbit", COPY_FIRST, megabits=100),
    _in_docker("sort", "sshmr-100mbit", f"{ON_HOSTS} {TOTAL_ORDER}", megabits=100),
    _in_docker(
        "sort", "sshmr-no-overlap-100mbit", f"{WITHOUT_OVERLAP} {TOTAL_ORDER}", megabits=100
    ),
]

TARGETS = [
    Target("words", "sshmr-python", "spark-rdd", 0.6),
    Target("words", "sshmr-python", "dask-bag", 0.35),
    Target("words", "sshmr-python", "mrjob", 0.1),
    Target("words", "sshmr-python", "pipeline", 1.0),
    Target("words", "sshmr-awk", "pipeline", 0.75),
    Target("logs", "sshmr-awk", "pipeline", 0.8),
    Target("logs", "sshmr-python", "spark-rdd", 0.3),
    Target("sort", "sshmr", "gnu-sort", 1.3),
    Target("sort", "sshmr", "spark-rdd", 0.25),
    Target("words", "sshmr-python-ssh", "sshmr-python", 1.25, plus=("tiny", "sshmr-python-ssh")),
    Target("logs", "sshmr-python-ssh", "sshmr-python", 1.25, plus=("tiny", "sshmr-python-ssh")),
    Target("sort", "sshmr-ssh", "sshmr", 2.0),
    Target("tiny", "sshmr-python-ssh", "ssh-true", 6),
    Target("words", "sshmr-4-containers", "sshmr-1-container", 0.3),
    Target("logs", "sshmr-incremental", "sshmr-python", 0.25),
    Target("logs", "sshmr-incremental", "sshmr-incremental-first", 0.25),
    Target("logs", "sshmr-100mbit", "copy-first-100mbit", None),
    Target("sort", "sshmr-100mbit", "sshmr-no-overlap-100mbit", None),
]
