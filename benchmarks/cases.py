"""What is measured: each job through each of sshmr's interfaces, and through its peers."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import answers, hosts, queries
from benchmarks.data import AGGREGATES, Dataset
from benchmarks.measure import Usage, measure

Setup = Callable[[Path], AbstractContextManager[dict[str, str]]]


@dataclass(frozen=True)
class Case:
    """A bash script that reads the files in $INPUT and leaves its answer in the folder $OUTPUT.

    `setup` surrounds each run and is not timed. It gets the input folder and yields more
    variables for the script, such as the inventory of hosts that it has started. A script that
    writes a file named `seconds` has timed a part of itself.
    """

    workload: str
    system: str
    script: str
    setup: Setup = lambda _: nullcontext({})
    has_answer: bool = True  # or else the script checks its own
    needs_docker: bool = False
    data: str = ""  # where the input is another workload's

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
            if (own := Path(scratch, "seconds")).exists():
                usage = replace(usage, seconds=round(float(own.read_text()), 4))
        return usage


SSHMR = 'sshmr run -i "$INPUT" -o "$OUTPUT"'
ON_HOSTS = 'sshmr run -c "$CLUSTER" -i in -o "$OUTPUT"'
SORT = 'LC_ALL=C sort --parallel="$CORES" --buffer-size=1G'
SSH = 'ssh -F "$SSH_CONFIG"'
WORDS, LOGS, SALES = (f'"$JOBS/functions/{name}.py"' for name in ("words", "logs", "sales"))
UNPACKERS = {"gz": "zcat", "bz2": "bzcat", "xz": "xzcat", "zst": "zstdcat"}


def _awk(option: str, program: str) -> str:
    return f"""{option} "$AWK -f '$JOBS/{program}.awk'" """


def _shell(workload: str, system: str, command: str, **more: object) -> Case:
    return Case(workload, system, f'mkdir "$OUTPUT"; {command} >"$OUTPUT/part"', **more)


def _gnu_parallel(workload: str, reader: str = "") -> Case:
    awk = f'"$AWK" -f "$JOBS/{workload.partition("-")[0]}_totals.awk"'
    each = f"parallel -j \"$CORES\" '{reader} {{}} | {awk}'" if reader else ""
    each = each or f'parallel -q -X -j "$CORES" {awk}'
    command = f'{each} ::: "$INPUT"/* | "$AWK" -f "$JOBS/sum_unsorted.awk"'
    return _shell(workload, "gnu-parallel", command)


def _programs(workload: str, *systems: str) -> list[Case]:
    return [
        Case(workload, system, f'python "$JOBS/{system.replace("-", "_")}.py" {workload}')
        for system in systems
    ]


def _query(texts: dict[str, str], workload: str, files: str = "$INPUT/*") -> str:
    return (texts.get(workload) or texts[workload.partition("-")[0]]).format(files=files)


def _duckdb(workload: str, files: str = "$INPUT/*") -> str:
    query = _query(queries.DUCKDB, workload, files)
    copy = f"COPY ({query}) TO '$OUTPUT/part' (FORMAT csv, DELIMITER '\t', HEADER false)"
    return f'mkdir "$OUTPUT"; "$DUCKDB" -no-init -c "SET threads = $CORES; {copy}"'


def _sshmr_sql(workload: str, files: str = "$INPUT/*") -> str:
    return f'sshmr sql "{_query(queries.SSHMR, workload, files)}"'


def _sql(workload: str) -> list[Case]:
    ours = _shell(workload, "sshmr-sql", f"{_sshmr_sql(workload)} | tail -n +2")
    return [ours, Case(workload, "duckdb", _duckdb(workload))]


def _summing(workload: str, *peers: str) -> list[Case]:
    """The words and the logs, in every way that they can be summed."""
    mapper, totals = _awk("--mapper", f"{workload}_map"), _awk("--mapper", f"{workload}_totals")
    pipeline = f'"$AWK" -f "$JOBS/{workload}_map.awk" "$INPUT"/* | {SORT}'
    streaming = _awk("-mapper", f"{workload}_totals") + _awk("-reducer", "sum_sorted")
    return [
        Case(workload, "sshmr-python", f'{SSHMR} "$JOBS/functions/{workload}.py"'),
        Case(workload, "sshmr-awk", f"{SSHMR} {mapper} --aggregate sum"),
        Case(workload, "sshmr-awk-totals", f"{SSHMR} {totals} --aggregate sum"),
        Case(
            workload,
            "sshmr-streaming",
            f'sshmr streaming -input "$INPUT" -output "$OUTPUT" {streaming}',
        ),
        *_sql(workload),
        _shell(workload, "pipeline", f'{pipeline} | "$AWK" -f "$JOBS/sum_sorted.awk"'),
        _gnu_parallel(workload),
        *_programs(workload, *peers),
    ]


def _logs_stored_as(workload: str, reader: str = "") -> list[Case]:
    split = "--split" if workload == "logs-one-file" else ""
    awk = f"{SSHMR} {_awk('--mapper', 'logs_totals')} --aggregate sum {split}"
    return [
        Case(workload, "sshmr-python", f"{SSHMR} {LOGS}"),
        Case(workload, "sshmr-awk-totals", awk),
        _sql(workload)[0],
        _gnu_parallel(workload, reader),
    ]


def _small_files(workload: str) -> list[Case]:
    """A command for each file, and one for many, each beside its peer."""
    ours = f"{SSHMR} {_awk('--mapper', 'logs_totals')} --aggregate sum --split --ignore-names"
    awk, total = '"$AWK" -f "$JOBS/logs_totals.awk"', '"$AWK" -f "$JOBS/sum_unsorted.awk"'
    # Each prints less than a pipe takes in one piece, so their lines cannot mix.
    each = f'printf "%s\\0" "$INPUT"/* | xargs -0 -n 1 -P "$CORES" {awk} | {total}'
    return [
        Case(workload, "sshmr-awk-joined", ours),
        _shell(workload, "xargs", each),
        _shell(workload, "pipeline", f'cat "$INPUT"/* | {awk}'),
    ]


def _amounts(kind: str) -> list[Case]:
    workload, awk = f"amounts-{kind}", f'"$AWK" -v kind={kind} -f "$JOBS/amounts.awk" "$INPUT"/*'
    return [Case(workload, "sshmr", f"{SSHMR} --aggregate {kind}"), _shell(workload, "mawk", awk)]


def _function(workload: str, name: str, options: str = "") -> Case:
    script = f'{SSHMR} "$JOBS/functions/{name}.py" {options}'
    return Case(workload, f"sshmr-{name.replace('_', '-')}", script)


def _unchecked(workload: str, system: str, script: str, setup: Setup = Case.setup) -> Case:
    data = {"twenty": "day", "needle": "logs-half-gz"}.get(workload, "tiny")
    return Case(workload, system, script, setup, has_answer=False, data=data)


def _library(workload: str, system: str, function: str, setup: Setup = Case.setup) -> Case:
    return _unchecked(workload, system, f'python "$JOBS/library.py" {function}', setup)


def _on_all(command: str) -> str:
    return f'for host in $HOSTS; do {SSH} -n "$host" "cd $DATA/$host/data; {command}" & done; wait'


def _in_docker(workload: str, system: str, script: str, **limits: float) -> Case:
    return Case(workload, system, script, partial(hosts.containers, **limits), needs_docker=True)


def _copy_first(then: str) -> str:
    copy = 'scp -q -F "$SSH_CONFIG" "$host:/data/in/*" copies'
    return f"mkdir copies; for host in $HOSTS; do {copy} & done; wait; {then}"


PEERS = ("spark-rdd", "spark-sql", "dask-bag", "dask-dataframe")
TOP_URLS = """sshmr run -c "$CLUSTER" -i in --mapper 'cut -d" " -f7' --aggregate count --top 10"""
# Every host has the same file, so each count is a multiple of their number.
TOP_URLS += """ | awk -v n="$(wc -w <<<"$HOSTS")" '$2 % n { exit 1 } END { exit NR != 10 }'"""
SSH_AWK = _on_all("awk '{ n[\\$7]++ } END { for (u in n) print n[u], u }' in/*")
SSH_AWK = f"({SSH_AWK}) | awk '{{ n[$2] += $1 }} END {{ for (u in n) print n[u], u }}' | sort -rn"
TWENTY = partial(hosts.loopback, count=20, copies=True)
FOUR, FAR = partial(hosts.loopback, count=4), partial(hosts.loopback, round_trip=0.1)
RARE = "10.200.200.2"
NEEDLE = f'sshmr grep -c "$CLUSTER" -F {RARE} in >found; test -s found'
PARALLEL_SLEEPS = """ssh="ssh -F $SSH_CONFIG"; logins=$(printf "2/%s," $HOSTS); export HOME=$PWD
yes 0.01 | head -2000 | parallel --ssh "$ssh" --sshlogin "${logins%,}" --controlmaster sleep || :"""
# The environment is part of the cache's key, so the earlier run and the timed one get the same.
SAME_ENVIRONMENT = 'env -i PATH="$PATH" TMPDIR="$TMPDIR" XDG_STATE_HOME="$TMPDIR"'
INCREMENTAL = f'{SAME_ENVIRONMENT} sshmr run {LOGS} -i "$FILES" --incremental'
SQL_IN_PLACE = f"""{_sshmr_sql("tiny", "in/0.txt")} -c "$CLUSTER" --incremental >/dev/null
mkdir "$OUTPUT"
TIMEFORMAT=%R; {{ time {_sshmr_sql("logs", "in/*")} -c "$CLUSTER" -q |
    tail -n +2 >"$OUTPUT/part"; }} 2>seconds"""
TWICE = "TIMEFORMAT=%R; {0} >/dev/null; {{ time {0} >/dev/null; }} 2>seconds"
TINY_ON_HOSTS = f'sshmr run -q -c "$CLUSTER" -i in {WORDS}'

CASES = [
    *_summing("words", *PEERS),
    Case("words", "dask-frequencies", 'python "$JOBS/dask_bag.py" words built-in'),
    *_summing("logs", *PEERS),
    *(case for end, tool in UNPACKERS.items() for case in _logs_stored_as(f"logs-{end}", tool)),
    *_logs_stored_as("logs-one-file"),
    *_logs_stored_as("logs-small-files"),
    *_small_files("logs-small-files"),
    Case("sales-csv", "sshmr-python", f"{SSHMR} {SALES} --format csv"),
    *_sql("sales-csv"),
    *_programs("sales-csv", "plain-loop", *PEERS),
    Case("sales-jsonl", "sshmr-python", f"{SSHMR} {SALES} --format jsonl"),
    *_sql("sales-jsonl"),
    *_programs("sales-jsonl", "plain-loop", "spark-rdd", "dask-bag"),
    *(case for kind in AGGREGATES for case in _amounts(kind)),
    _function("amounts-sum", "floats", "--aggregate sum"),
    _function("amounts-sum", "tuples"),
    _function("amounts-sum", "two_steps"),
    _function("amounts-min", "secondary_sort", "--key-fields 1"),
    # Dask's bags have no total order.
    Case("sort", "sshmr", f"{SSHMR} --total-order"),
    _shell("sort", "gnu-sort", f'{SORT} "$INPUT"/*'),
    *_sql("sort"),
    *_programs("sort", "spark-rdd", "spark-sql"),
    Case("sort", "sshmr-ssh", f"{ON_HOSTS} --total-order", hosts.loopback),
    Case("words", "sshmr-python-ssh", f"{ON_HOSTS} {WORDS}", hosts.loopback),
    Case("tiny", "sshmr-python", f"{SSHMR} {WORDS}"),
    _unchecked("tiny", "sshmr-sql", _sshmr_sql("tiny")),
    Case("tiny", "sshmr-ssh", f"{ON_HOSTS} {WORDS}", hosts.loopback),
    _library("tiny", "sshmr-client", "tiny", hosts.loopback),
    _unchecked("tiny", "ssh-true", f"{SSH} node1 true", hosts.loopback),
    Case("tiny", "sshmr-ssh-100ms", f"{ON_HOSTS} {WORDS}", FAR),
    _library("tiny", "sshmr-client-100ms", "tiny", FAR),
    _unchecked("tiny", "ssh-true-100ms", f"{SSH} node1 true", FAR),
    _unchecked("tiny", "sshmr-again", TWICE.format(TINY_ON_HOSTS), hosts.loopback),
    _unchecked(
        "tiny",
        "sshmr-again-with-numpy",
        TWICE.format(f"{TINY_ON_HOSTS} --with numpy"),
        hosts.loopback,
    ),
    _unchecked("twenty", "sshmr", TOP_URLS, TWENTY),
    _unchecked("twenty", "sshmr-no-trust", TOP_URLS, partial(TWENTY, trust=False)),
    _library("twenty", "sshmr-client", "top_urls", TWENTY),
    _unchecked("twenty", "ssh-awk", SSH_AWK, TWENTY),
    *(
        _unchecked("twenty", f"{system}-{n}-hosts", script, partial(TWENTY, count=n, trust=False))
        for n in (100, 200, 500)
        for system, script in (("sshmr", TOP_URLS), ("ssh-awk", SSH_AWK))
    ),
    _unchecked("needle", "sshmr-grep", NEEDLE, FOUR),
    _unchecked("needle", "ssh-zgrep", _on_all(f"zgrep -Hn -F {RARE} in/*"), FOUR),
    _unchecked("needle", "sshmr-limit", 'sshmr grep -c "$CLUSTER" --limit 20 GET in', FOUR),
    _library("integers", "sshmr", "integers_sshmr"),
    _library("integers", "dask-bag", "integers_dask"),
    *(_library("k-means", system, f"k_means_{system}") for system in ("sshmr", "dask", "spark")),
    _library("short-items", "sshmr", "short_items", partial(hosts.loopback, slots=2)),
    _unchecked("short-items", "gnu-parallel", PARALLEL_SLEEPS, hosts.loopback),
    _library("uneven-items", "sshmr", "uneven_items", partial(hosts.loopback, slots=8)),
    _library("uneven-items", "ideal", "uneven_ideal"),
    Case(
        "logs",
        "sshmr-incremental",
        f'{INCREMENTAL} -o "$OUTPUT"',
        partial(hosts.one_new_file, earlier_run=INCREMENTAL),
    ),
    _in_docker("logs", "sshmr-python-100mbit", f"{ON_HOSTS} {LOGS} --slots 1", megabits=100),
    _in_docker("logs", "sshmr-sql-100mbit", SQL_IN_PLACE, megabits=100),
    _in_docker(
        "logs", "copy-first-100mbit", _copy_first(_duckdb("logs", "copies/*")), megabits=100
    ),
]

# Ratios worth a row of their own: a workload, a case, and the peers of which the fastest counts.
COMPARISONS = [
    *((w, "sshmr-python", "spark-rdd", "dask-bag") for w in ("words", "logs", "sales-csv")),
    ("sales-jsonl", "sshmr-python", "spark-rdd", "dask-bag"),
    *((w, "sshmr-python", "plain-loop") for w in ("sales-csv", "sales-jsonl")),
    *((w, "sshmr-awk-totals", "gnu-parallel") for w in ("words", "logs")),
    ("logs", "sshmr-awk", "pipeline"),
    ("logs-small-files", "sshmr-awk-totals", "xargs"),
    ("logs-small-files", "sshmr-awk-joined", "pipeline"),
    *((w, "sshmr-sql", "duckdb") for w in ("words", "logs", "sales-csv", "sales-jsonl")),
    *((w, "sshmr-sql", "spark-sql", "dask-dataframe") for w in ("words", "logs", "sales-csv")),
    *((w, "sshmr-sql", "gnu-parallel") for w in ("words", "logs-gz")),
    ("logs", "sshmr-sql-100mbit", "copy-first-100mbit"),
    *((f"amounts-{kind}", "sshmr", "mawk") for kind in AGGREGATES),
    ("amounts-sum", "sshmr-tuples", "mawk"),
    ("amounts-sum", "sshmr-two-steps", "mawk"),
    ("amounts-min", "sshmr-secondary-sort", "mawk"),
    *(("sort", system, "gnu-sort") for system in ("sshmr", "sshmr-sql")),
    ("sort", "sshmr-ssh", "sshmr"),
    *(("twenty", system, "ssh-awk") for system in ("sshmr", "sshmr-no-trust", "sshmr-client")),
    *(("twenty", f"sshmr-{n}-hosts", f"ssh-awk-{n}-hosts") for n in (200, 500)),
    ("tiny", "sshmr-client", "ssh-true"),
    ("needle", "sshmr-grep", "ssh-zgrep"),
    ("integers", "sshmr", "dask-bag"),
    *(("k-means", "sshmr", peer) for peer in ("dask", "spark")),
    ("short-items", "sshmr", "gnu-parallel"),
    ("uneven-items", "sshmr", "ideal"),
]
