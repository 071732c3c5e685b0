"""Jobs that the first release began, finished or left, opened by today's code."""

import json
import signal
import subprocess
import sys
from collections import Counter
from decimal import Decimal

import pytest

from tests.faults import gates
from tests.faults.gates import JOB, history, repeated_tasks, wait_for_no_processes
from tests.support.site import REPOSITORY, wait_for
from tests.support.tiers import require

RELEASE = "6796c7a"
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
CENTS = "gate map; tr ' ' '\\n' | sed 's/$/\\t0.01/'"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE, "sshmr"], cwd=REPOSITORY, stdout=-1)
    require("history", archive.stdout, "clone the repository with all its commits")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def start_released(site, release, *arguments):
    site.configure(shuffle="direct", transport="paramiko")
    start = f"import sys; sys.path.insert(0, {str(release)!r}); from sshmr.cli import main; main()"
    command = [sys.executable, "-c", start, "run", "-c", site.inventory, "-i", "in", *arguments]
    return subprocess.Popen(command, cwd=site.folder, env=site.env, stdout=-1, stderr=-1)


@pytest.mark.parametrize(
    ("job", "stage", "number"),
    [
        ("commands", "reduce", signal.SIGKILL),
        ("functions", "map", signal.SIGINT),
        ("decimals", "map", signal.SIGKILL),
    ],
)
def test_an_interrupted_job_resumes_with_the_work_that_it_had_done(
    rig, release, job, stage, number
):
    site, counts = rig.site, Counter("".join(rig.files.values()).split())
    options, expected = {
        "commands": (JOB, gates.answer(rig.files)),
        "functions": (
            [site.write("job.py", FUNCTIONS)],
            [f"{word}\t{n}\t{n / 2}" for word, n in counts.items()],
        ),
        "decimals": (
            ["--mapper", CENTS, "--aggregate", "sum"],
            [f"{word}\t{Decimal(n) / 100}" for word, n in counts.items()],
        ),
    }[job]
    rig.gates.close(stage)
    old = start_released(site, release, *options)
    rig.gates.wait(stage)
    wait_for(lambda: history(site, "copy", outcome="done", route="direct"), "the first copy")
    old.send_signal(number)
    old.communicate()
    wait_for_no_processes(site)
    assert json.loads((site.record() / "job.json").read_text())["format"] == 1

    rig.gates.open(stage)
    assert sorted(site.sshmr("resume").lines) == sorted(expected)
    assert len(repeated_tasks(site)) <= 1  # SIGKILL may fall just before a journal's write
    assert site.leftovers() == []


def test_a_finished_job_is_listed_and_has_its_logs_and_report(rig, release):
    site = rig.site
    old = start_released(site, release, "--mapper", "echo a remark >&2; cat", "-o", "out")
    old.communicate()
    assert old.returncode == 0
    [entry] = json.loads(site.sshmr("jobs", "--json").stdout)
    assert (entry["state"], entry["hosts"]) == ("done", ["node1", "node2"])
    assert "a remark" in site.sshmr("logs").stdout.decode()
    assert site.sshmr("report", "-o", "-").stdout.count(b'<rect class="map') == 6
    assert sum(map(int, site.run("--from", "out", "--reducer", "wc -l").lines)) == 1800
