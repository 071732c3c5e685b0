"""Jobs and checkpoints that a release began, finished or left, opened by today's code.

Each release's own code writes them here. These tests stay for as long as the project does.
"""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from collections import Counter
from decimal import Decimal

import pytest

from tests.faults import gates
from tests.faults.gates import JOB, history, repeated_tasks, wait_for_no_processes
from tests.support.site import REPOSITORY, wait_for
from tests.support.tiers import require
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.xdist_group("released")  # so each release is compiled once

FIRST, SECOND = "6796c7a", "d0ad670"
RECORD_FORMATS = {FIRST: 1, SECOND: 2}
FIRST_WITH_CHECKPOINTS_2 = "HEAD^{/^Import the caller.s modules on the hosts}"
FUNCTIONS = """
import subprocess
def mapper(path, line):
    if not mapper.__dict__.setdefault(path, False):
        mapper.__dict__[path] = not subprocess.call(["gate", "map"])
    for word in line.split():
        yield word, (1, 0.5)
def reducer(word, values):
    counts, halves = zip(*values)
    yield word, (sum(counts), sum(halves))
combiner = reducer
"""
STEPS = f"""{FUNCTIONS}
import sshmr
steps = [
    sshmr.Step(mapper, reducer, combiner),
    sshmr.Step(lambda word, total: [(total[0], 1)], aggregate="sum"),
]
"""
CENTS = "gate map; tr ' ' '\\n' | sed 's/$/\\t0.01/'"


@pytest.fixture(scope="module")
def code_of(tmp_path_factory):
    @functools.cache
    def unpack(commit):
        archive = subprocess.run(["git", "archive", commit, "sshmr"], cwd=REPOSITORY, stdout=-1)
        require("history", archive.stdout, "clone the repository with all its commits")
        folder = tmp_path_factory.mktemp("code")
        subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
        return folder

    return unpack


def start_python(site, code, *arguments):
    """Starts Python with the sshmr in the folder `code`."""
    env = {**site.env, "PYTHONPATH": os.pathsep.join([str(code), str(site.folder / "lib")])}
    return subprocess.Popen(
        [sys.executable, *arguments], cwd=site.folder, env=env, stdout=-1, stderr=-1
    )


def start_released(site, code, *arguments, command=("run", "-i", "in")):
    site.configure(shuffle="direct", transport="paramiko")
    start = "from sshmr.cli import main; main()"
    return start_python(site, code, "-c", start, *command, "-c", site.inventory, *arguments)


def interrupt(site, old, number, commit):
    old.send_signal(number)
    old.communicate()
    wait_for_no_processes(site)
    assert json.loads((site.record() / "job.json").read_text())["format"] == RECORD_FORMATS[commit]


@pytest.mark.parametrize(
    ("commit", "job", "stage", "number"),
    [
        (FIRST, "commands", "reduce", signal.SIGKILL),
        (FIRST, "functions", "map", signal.SIGINT),
        (FIRST, "decimals", "map", signal.SIGKILL),
        (SECOND, "commands", "reduce", signal.SIGINT),
        (SECOND, "steps", "map", signal.SIGKILL),
    ],
)
def test_an_interrupted_job_resumes_with_the_work_that_it_had_done(
    rig, code_of, commit, job, stage, number
):
    site, counts = rig.site, Counter("".join(rig.files.values()).split())
    options, expected = {
        "commands": (JOB, gates.answer(rig.files)),
        "functions": (
            [site.write("job.py", FUNCTIONS)],
            [f"{word}\t{n}\t{n / 2}" for word, n in counts.items()],
        ),
        "steps": (
            [site.write("steps.py", STEPS), "-n", "2"],
            [f"{n}\t{words}" for n, words in Counter(counts.values()).items()],
        ),
        "decimals": (
            ["--mapper", CENTS, "--aggregate", "sum"],
            [f"{word}\t{Decimal(n) / 100}" for word, n in counts.items()],
        ),
    }[job]
    rig.gates.close(stage)
    old = start_released(site, code_of(commit), *options)
    rig.gates.wait(stage)
    wait_for(lambda: history(site, "copy", outcome="done", route="direct"), "the first copy")
    interrupt(site, old, number, commit)

    rig.gates.open(stage)
    assert sorted(site.sshmr("resume").lines) == sorted(expected)
    assert len(repeated_tasks(site)) <= 1  # SIGKILL may fall just before a journal's write
    assert site.leftovers() == []


LIBRARY = """
import dataclasses, enum, random, subprocess, sys, sshmr, kit.loaded
kit.loaded.K = 1
class Unit(enum.Enum):
    WORD = 1
@dataclasses.dataclass
class Count:
    n: int
    unit: Unit = Unit.WORD
rng = random.Random(1)
def mapper(path, line):
    return [(word, Count(rng.randint(1, 1))) for word in line.split()]
def reducer(word, counts):
    if not reducer.__dict__:
        reducer.waited = subprocess.call(["gate", "reduce"])
    from kit import lazy
    yield word, lazy.one() * sum(count.n * count.unit.value for count in counts)
sshmr.run(mapper=mapper, reducer=reducer, input="in", output="out", reducers=2, cluster=sys.argv[1])
"""


def test_an_interrupted_job_of_pickled_functions_resumes(rig, code_of):
    site, counts = rig.site, Counter("".join(rig.files.values()).split())
    rig.gates.close("reduce")
    site.write("kit/__init__.py", "")
    site.write("kit/loaded.py", "K = 0")
    site.write("kit/lazy.py", "from . import loaded\ndef one(): return loaded.K")
    old = start_python(site, code_of(SECOND), site.write("script.py", LIBRARY), site.inventory)
    rig.gates.wait("reduce")
    interrupt(site, old, signal.SIGKILL, SECOND)
    rig.gates.open("reduce")
    site.sshmr("resume")
    lines = "".join(part.read_text() for part in site.folder.glob("out/part-*")).splitlines()
    assert sorted(lines) == sorted(f"{word}\t{n}" for word, n in counts.items())


def test_an_interrupted_query_resumes(rig, code_of):
    site = rig.site
    for host in range(2):
        site.put(host, "t.csv", "k,n\n" + "".join(f"key{n % 700},{n}\n" for n in range(2000)))
    query = "select k, sum(n), count(distinct n) from 'in/t.csv' group by k order by k"
    for gates_of_host in (rig.gates, rig.other_gates):
        gates_of_host.close("shuffle")
    old = start_released(site, code_of(SECOND), query, command=["sql"])
    wait_for(lambda: len(history(site, "attempt", outcome="done")) >= 2, "the maps")
    wait_for(lambda: rig.gates.held("shuffle") or rig.other_gates.held("shuffle"), "a copy")
    interrupt(site, old, signal.SIGINT, SECOND)
    for gates_of_host in (rig.gates, rig.other_gates):
        gates_of_host.open("shuffle")
    groups = {f"key{k}": range(k, 2000, 700) for k in range(700)}
    expected = [f"{key}\t{2 * sum(ns)}\t{len(ns)}" for key, ns in sorted(groups.items())]
    assert site.sshmr("resume").lines[1:] == expected
    assert repeated_tasks(site) == []


@pytest.mark.parametrize("commit", RECORD_FORMATS)
def test_a_finished_job_is_listed_and_has_its_logs_and_report(rig, code_of, commit):
    site = rig.site
    old = start_released(site, code_of(commit), "--mapper", "echo a remark >&2; cat", "-o", "out")
    old.communicate()
    assert old.returncode == 0
    [entry] = json.loads(site.sshmr("jobs", "--json").stdout)
    assert (entry["state"], entry["hosts"]) == ("done", ["node1", "node2"])
    assert "a remark" in site.sshmr("logs").stdout.decode()
    assert site.sshmr("report", "-o", "-").stdout.count(b'<rect class="map') == 6
    assert sum(map(int, site.run("--from", "out", "--reducer", "wc -l").lines)) == 1800


SWEEP = """
import collections, dataclasses, importlib, math, os.path, random, sys, sshmr
@dataclasses.dataclass
class Trial:
    rate: float
Score = collections.namedtuple("Score", "item value")
CALLS, TAGS = os.path.abspath("calls"), {{"a", "b"}}
{setup}
def root(n: float) -> float: return math.sqrt(n)
def score(item):
    with open(CALLS, "a") as file:
        file.write("x")
    return Score(repr(type(item)), [Trial(root(len(TAGS))), {value}])
items = [1, 1, "a", (1, 2.5), {{"a": [1]}}, Trial(0.5), {{3}}, random.Random(1), 2, 3]
print(list(sshmr.map(score, items[: int(sys.argv[1])], checkpoint="kept", slots=1, {options})))
"""


def sweep(site, code, items):
    """Returns the results, the number of calls, and how often the caller was told of old files."""
    calls = site.write("calls", "")
    stdout, stderr = (process := start_python(site, code, "sweep.py", str(items))).communicate()
    assert process.returncode == 0, stderr.decode()
    return stdout, len(calls.read_text()), stderr.count(b"the old files stay")


@pytest.mark.parametrize(
    ("setup", "value", "options"),
    [
        ("", "0", "env={'A': 'b'}, file='helper.py'"),
        (
            "import numpy, pandas\n"
            "DAYS = pandas.Series(numpy.ones(2), pandas.date_range('2026', periods=2))",
            "DAYS",
            "",
        ),
    ],
    ids=["plain", "pandas"],
)
def test_a_checkpoint_answers_for_a_scripts_function(local, code_of, setup, value, options):
    local.write("helper.py", "")
    local.write("sweep.py", SWEEP.format(setup=setup, value=value, options=options))
    results, calls, _ = sweep(local, code_of(SECOND), 8)
    assert calls == 8
    assert sweep(local, REPOSITORY, 8) == (results, 0, 0)
    grown, calls, told = sweep(local, REPOSITORY, 10)
    assert (grown.startswith(results[:-2]), calls, told) == (True, 2, 0)
    assert sweep(local, REPOSITORY, 10) == (grown, 0, 0)


@pytest.mark.parametrize(
    ("setup", "value", "options"),
    [
        ("", "importlib.import_module('foo').VERSION", ""),
        ("import foo", "foo.VERSION", ""),
        ("", "__import__('foo').VERSION", "packages=['foo']"),
    ],
    ids=["loaded by name", "installed", "packages"],
)
def test_a_checkpoint_that_proves_too_little_is_computed_again(
    local, code_of, setup, value, options
):
    def install(version):
        with zipfile.ZipFile(build_wheel(local.root / "wheels", "foo", version)) as wheel:
            shutil.rmtree(local.folder / "lib", ignore_errors=True)
            wheel.extractall(local.folder / "lib")

    local.write("sweep.py", SWEEP.format(setup=setup, value=value, options=options))
    install("1.0")
    results, _, _ = sweep(local, code_of(SECOND), 2)
    old_files = {path: path.read_bytes() for path in (local.folder / "kept").iterdir()}
    install("2.0")
    assert sweep(local, REPOSITORY, 2) == (new := results.replace(b"'1.0'", b"'2.0'"), 2, 1)
    assert sweep(local, REPOSITORY, 2) == (new, 0, 0)
    assert new != results and {path: path.read_bytes() for path in old_files} == old_files


def test_a_checkpoint_in_format_2_answers_for_a_module_and_the_values_set_in_it(local, code_of):
    """A change to how functions are pickled must not change the key."""
    local.write("cfg.py", "K = 1\ndef scaled(n): return K * n")
    script = SWEEP.format(setup="import cfg\ncfg.K = 7", value="cfg.scaled(2)", options="")
    local.write("sweep.py", script)
    results, calls, _ = sweep(local, code_of(FIRST_WITH_CHECKPOINTS_2), 10)
    assert (calls, sweep(local, REPOSITORY, 10)) == (10, (results, 0, 0))
    local.write("sweep.py", script.replace("= 7", "= 8"))
    assert sweep(local, REPOSITORY, 10) == (results.replace(b" 14]", b" 16]"), 10, 0)
