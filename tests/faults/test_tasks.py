"""Tasks that fail, stall, flood stderr, leave processes behind, or are slow or large."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sshmr.scheduler.messages import Won
from sshmr.store.record import JobRecord
from tests.faults.gates import history, is_alive, wait_for_no_processes, worker_of
from tests.support.site import wait_for

LEAK_CHECK = """
import gc, os, pathlib, sys, threading, time
import sshmr

def census():
    gc.collect()
    tasks = pathlib.Path("/proc/self/task")
    children = "".join(path.read_text() for path in tasks.glob("*/children"))
    return [t.name for t in threading.enumerate()], children, len(os.listdir("/proc/self/fd"))

def run(mapper, **where):
    return sshmr.map_reduce(["a"], mapper, lambda key, values: [(key, sum(values))], **where)

before = census()
for where in ({}, {"cluster": sys.argv[1]}):
    print(run(lambda _, word: [(word, 1)], **where))
    try:
        run(lambda *_: 1 / 0, **where)
    except sshmr.JobFailed:
        print("failed")
deadline = time.monotonic() + 10  # a thread that has given its result may yet have to end
while census() != before:
    assert time.monotonic() < deadline, (before, census())
    time.sleep(0.02)
"""


def test_failed_and_stalled_attempts_count_for_nothing(local):
    local.put(0, "a", "a\n")
    mapper = f"""cat; echo reporter:counter:g,runs,1 >&2
        if mkdir {local.root}/first 2>/dev/null; then exit 7; fi
        if mkdir {local.root}/second 2>/dev/null; then sleep 600; fi
        for beat in 1 2 3 4 5 6 7 8; do echo slow but alive >&2; sleep 0.5; done"""
    outcome = local.run("-i", "in", "--mapper", mapper, "--aggregate", "count", "--task-timeout", 3)
    assert outcome.table == {"a": "1"}
    assert local.manifest()["counters"] == {"g.runs": 1}
    first, second = (entry["problem"] for entry in history(local, "attempt", outcome="failed"))
    assert "status 7" in first["details"]["status"]
    assert "no progress for 3 s" in second["message"]


def test_retries_are_bounded_and_a_job_that_did_nothing_leaves_nothing(local):
    local.put(0, "a", "a\n")
    local.run("-i", "in", "--mapper", "exit 7", "--retries", 3, status=1)
    assert len(history(local, "attempt", outcome="failed")) == 4
    assert local.leftovers() == []
    assert "nothing to resume" in local.sshmr("resume", status=2).stderr


def test_a_one_liner_that_fails_early_leaves_nothing_and_can_still_be_resumed(ssh):
    for host in range(3):
        ssh.put(host, "a", "a\n")
    broken = ssh.write("broken", "")
    reducer = f"[ ! -e {broken} ] && uniq -c"
    ssh.run("-i", "in", "--mapper", "cat", "--reducer", reducer, "--retries", 0, status=1)
    assert len(history(ssh, "attempt", outcome="done", stage=0)) == 3
    assert ssh.leftovers() == []
    broken.unlink()
    assert ssh.sshmr("resume").stdout.split() == [b"3", b"a"]


def test_a_record_that_is_deleted_during_its_job_is_named_as_the_cause(ssh):
    ssh.put(0, "a", "a\n")
    gate = ssh.write("gate", "")
    mapper = f"echo waiting >{gate}; while [ -e {gate} ]; do sleep 0.1; done; cat"
    job = ssh.spawn("run", "-i", "in", "--mapper", mapper, "--aggregate", "count")
    wait_for(gate.read_text, "the mapper")
    shutil.rmtree(ssh.root / "state")
    gate.unlink()
    error = ssh.finish(job, 1).stderr
    assert "record was deleted" in error and "space" not in error
    assert all(str(folder) in error for folder in ssh.leftovers())


def test_task_that_always_kills_its_worker_ends_the_job(local):
    local.put(0, "a", "a\n")
    source = (
        "import os\ndef mapper(path, line):\n    os.kill(os.getppid(), 9)\n    os.read(*os.pipe())"
    )
    local.run(local.write("job.py", source), "-i", "in", status=1)
    wait_for_no_processes(local)


def test_flood_on_stderr(local):
    local.put(0, "a", "a\n")
    mapper = "yes noise | head -n 1700000 >&2; echo reporter:counter:g,n,1 >&2; cat"
    assert local.run("-i", "in", "--mapper", mapper, "-n", 0).lines == ["a"]
    assert local.manifest()["counters"] == {"g.n": 1}
    (attempt,) = history(local, "attempt")
    assert "bytes left out" in attempt["log"]
    assert len(attempt["log"]) < 40_000


@pytest.mark.parametrize("end", ["finish", "SIGINT", "SIGKILL", "worker"])
def test_background_processes_end_with_the_job(local, end):
    local.put(0, "a", "a\n")
    pids = local.write("pids", "")
    # nohup ignores the polite signal, timeout leaves the process group, and setsid the session.
    mapper = f"""cat; for wrapper in nohup 'timeout 600' setsid; do
        $wrapper sleep 600 >/dev/null & echo $! >>{pids}; done
        (setsid timeout 600 sleep 600 >/dev/null & echo $! >>{pids})
        sleep 600 & echo $! >>{pids}; while [ -s {pids} ]; do sleep 0.1; done"""
    job = local.spawn("run", "-i", "in", "--mapper", mapper, "-n", 0)
    started = wait_for(lambda: len(found := pids.read_text().split()) == 5 and found, "the mapper")
    if end == "worker":
        os.kill(worker_of(int(started[0])), signal.SIGKILL)
        wait_for(lambda: not any(map(is_alive, started)), "the task's processes to end", 10)
        job.kill()
    elif end == "finish":
        pids.write_text("")
    else:
        job.send_signal(signal.Signals[end])
    local.finish(job, {"finish": 0, "SIGINT": 130}.get(end, -signal.SIGKILL))
    wait_for_no_processes(local)


def test_library_leaks_no_thread_process_or_descriptor(make_site):
    site = make_site(2)
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", LEAK_CHECK, site.inventory]
    done = subprocess.run(command, env=site.env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[('a', 1)]\nfailed\n" * 2, "")
    wait_for_no_processes(site)
    assert site.leftovers() == list(site.scratch.iterdir()) == []


def test_backups_outrun_a_stuck_host_and_the_losers_free_their_space(rig):
    for name, text in rig.files.items():
        folder = rig.site.write(f"all/{name}", text).parent
    rig.other_gates.close("reduce")
    job = rig.start("--speculate", hold=["map", "reduce"], source=("--upload", folder))
    rig.other_gates.wait("reduce")
    losers = [entry["id"] for entry in history(rig.site, "attempt", outcome="cancelled")]
    assert losers

    def remains():
        return [path for name in losers for path in rig.victim.work_dir.glob(f"*/*/{name}*")]

    wait_for(lambda: not remains(), "the losers' files to go")
    rig.other_gates.open("reduce")
    rig.finish(job)
    assert history(rig.site, "attempt", host="node2", outcome="done") == []


def test_work_cut_short_by_a_lost_connection_frees_its_space(rig):
    job = rig.start(hold=["reduce"])
    held = rig.gates.wait("reduce")
    folder = Path(f"/proc/{held}/cwd").resolve()
    assert folder.is_relative_to(rig.victim.work_dir)
    rig.victim.drop_connections()
    wait_for(lambda: not folder.exists(), "the task's folder to go")
    rig.gates.open("reduce")
    rig.finish(job)


def test_large_partition_is_split_with_each_key_whole(make_site):
    site = make_site(2, {"shuffle": "direct"})
    keys = [f"k{n}" for n in range(400)]
    site.put(0, "keys", "".join(f"{key}\n" for key in keys))
    site.run("-i", "in", "-n", 4, "-o", "where")
    crowded = set((site.folder / "where" / "part-00000").read_text().split())
    counts = {key: 70 if key in crowded else 10 for key in keys}
    site.put(0, "keys", "".join(f"{key}\n" * count for key, count in counts.items()))

    assert len(site.run("-i", "in", "--reducer", "wc -l").lines) == 4, "a command's are never cut"
    site.write("job.py", "def reducer(key, values):\n    yield key, sum(1 for _ in values)")
    outcome = site.run("job.py", "-i", "in")
    assert outcome.table == {key: str(count) for key, count in counts.items()}
    manifest = site.manifest()
    assert manifest["shuffles"][0]["divided"] == 1
    assert max(part["records"] for part in manifest["parts"]) <= 400 - len(crowded)
    assert len(manifest["parts"]) > 4
    assert "skew" not in outcome.stderr


def test_dominant_key_is_exact_in_bounded_memory_and_named(local):
    # 100 MB under one key, six times what a slot may hold.
    source = """
def mapper(path, line):
    for n in range(2500):
        yield "hot" if n % 100 else f"cold{n % 500}", line + str(n).ljust(10_000, "x")
def reducer(key, values):
    yield key, sum(1 for _ in values)
"""
    local.put(0, "a", "a\nb\nc\nd\n")
    outcome = local.run(local.write("job.py", source), "-i", "in", "--memory", "16M", "--slots", 2)
    cold = {f"cold{n}": "20" for n in range(0, 500, 100)}
    assert outcome.table == {"hot": "9900", **cold}
    assert re.search(r"'hot' has about 9\d%", outcome.stderr)  # from a random sample
    wins = [fact for fact in JobRecord(local.record()).facts() if isinstance(fact, Won)]
    assert max(won.report["peak_memory"] for won in wins) < 64 << 20


def test_a_process_that_is_killed_while_it_loads_the_job_is_replaced(local):
    local.put(0, "a", "a\n")
    killed = local.folder / "killed"
    job = f"""import os
if not os.path.exists("{killed}"):
    os.mkdir("{killed}")
    os.kill(os.getpid(), 9)
def mapper(path, line):
    yield line, 1
"""
    assert local.run(local.write("job.py", job), "-i", "in").table == {"a": "1"}
    assert killed.exists()


def test_a_host_returns_although_its_folder_could_not_be_made_at_the_first_try(make_site):
    site = make_site(1)
    site.put(0, "a", "a\n")
    gate, work_dir = site.write("gate", ""), site.cluster.servers[0].work_dir
    mapper = f"[ ! -e {gate} ] || {{ echo waiting >{gate}; sleep 600; }}; cat"
    job = site.spawn("run", "-i", "in", "--mapper", mapper, "--host-timeout", 30)
    wait_for(gate.read_text, "the mapper")
    gate.unlink()
    work_dir.rename(site.root / "wiped")
    work_dir.touch()
    wait_for(lambda: history(site, "host", state="down"), "the loss to be noticed")
    time.sleep(0.2)  # past the first try, and short of the last
    work_dir.unlink()
    assert site.finish(job).lines == ["a"]
