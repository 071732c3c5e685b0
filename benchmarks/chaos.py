"""Kills something at random in each of many real jobs, on sshd hosts on loopback."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE

import click

from tests.faults import gates
from tests.support.site import Site, wait_for
from tests.support.sshd import LoopbackCluster

HOSTS = 3
HANG_SECONDS = 120
SIGNALS = ("SIGINT", "SIGTERM", "SIGKILL")
FAULTS = ("operation", "command", "worker", "connection", "sshd", "folder", *SIGNALS)
FLAWS = ("wrong answers", "failed jobs", "hangs", "processes left", "folders left")
FILES = gates.make_files(count=2 * HOSTS)
# Every attempt sends its lines to other partitions, so mixing two attempts loses and doubles some.
SCATTER = """
import os
def mapper(path, line):
    yield os.urandom(2), line
def reducer(key, lines):
    return ((line, 1) for line in lines)
"""
TWO_STEPS = """
import random, sshmr
def salted(path, line):
    return (((word, random.randrange(3)), 1) for word in line.split())
def total(key, counts):
    yield key, sum(counts)
steps = [sshmr.Step(salted, total), sshmr.Step(lambda key, count: [(key[0], count)], total)]
"""

# Its arguments are the inventory and the files.
CLIENT = """
import sys, sshmr
def words(_, text):
    return ((word, 1) for word in text.split())
def total(word, counts):
    yield word, sum(counts)
with sshmr.connect(cluster=sys.argv[1]) as client:
    texts = client.scatter([open(path).read() for path in sys.argv[2:]])
    print("ready", file=sys.stderr, flush=True)
    first, *others = (client.map_reduce(texts, words, total) for _ in range(4))
assert all(other == first for other in others)
for word, count in first:
    print(word, count, sep="\\t")
"""
# Its arguments are the inventory and the checkpoint.
SWEEP = """
import sys, time, sshmr
def square(n):
    time.sleep(0.03)
    return n * n
options = {"cluster": sys.argv[1], "checkpoint": sys.argv[2], "detach": True}
for result in sshmr.map(square, range(30), **options):
    print(result, flush=True)
"""
SWEEP_FAULTS = ("runner", "reboot", "worker", "connection", "sshd", "folder", *SIGNALS)


def workloads(site):
    """Each one's options and its sorted answer."""
    lines = "".join(FILES.values()).splitlines()
    counts = Counter(word for line in lines for word in line.split())
    return {
        "commands": (("--mapper", gates.MAPPER, "--reducer", gates.REDUCER), gates.answer(FILES)),
        "scatter": ((site.write("scatter.py", SCATTER),), sorted(f"{line}\t1" for line in lines)),
        "steps": (
            (site.write("steps.py", TWO_STEPS),),
            sorted(f"{word}\t{count}" for word, count in counts.items()),
        ),
    }


def processes_by_role(site):
    """A session's leader guards the worker, whose children are operations, which run commands."""
    roles = {"worker": [], "operation": [], "command": []}
    for pid in site.processes():
        with suppress(OSError):
            _, _, group, session = gates.stat_fields(pid)[:4]
            role = "worker" if group == session else "operation" if int(group) == pid else "command"
            roles[role].append(pid)
    return roles


def strike(site, job, fault, rng):
    """Whether there was something to kill."""
    server = rng.choice(site.cluster.servers)
    if fault in SIGNALS:
        job.send_signal(signal.Signals[fault])
        return True
    if fault == "sshd":
        server.restart()
        return True
    if fault == "folder":
        for folder in (folders := list(server.work_dir.iterdir())):
            shutil.rmtree(folder, ignore_errors=True)
        return bool(folders)
    pids = server.connection_pids() if fault == "connection" else processes_by_role(site)[fault]
    with suppress(ProcessLookupError, IndexError):
        os.kill(rng.choice(pids), signal.SIGKILL)
        return True
    return False


def events(site):
    """How far the job has come: the entries in its history."""
    histories = site.root.glob("state/sshmr/jobs/*/history")
    return sum(path.read_bytes().count(b"\n") for path in histories)


def finish(job):
    try:
        stdout, stderr = job.communicate(timeout=HANG_SECONDS)
    finally:
        job.kill()
    return job.returncode, stdout.decode(), stderr.decode()


def is_done(site):
    status = site.record() / "status.json"  # which a job writes when it ends
    return status.exists() and json.loads(status.read_text())["state"] == "done"


def run_job(site, arguments, answer, fault, moment, rng):
    """Returns the flaws and what sshmr said, or None if the job ended before it was struck."""
    job = site.spawn("run", *arguments)
    wait_for(lambda: job.poll() is not None or events(site) >= moment, "the job to get going")
    time.sleep(rng.uniform(0, 0.03))
    while not (struck := job.poll() is None and strike(site, job, fault, rng)):
        if job.poll() is not None:
            break
    try:
        status, stdout, stderr = finish(job)
        if status and fault in SIGNALS:
            status, stdout, stderr = (
                (0, stdout, stderr) if is_done(site) else finish(site.spawn("resume"))
            )
    except subprocess.TimeoutExpired:
        return ["hangs"], ""
    if not (struck or status):
        return None
    parts = (path.read_text() for path in site.folder.glob("out/part-*"))
    lines = sorted(("".join(parts) if "-o" in arguments else stdout).splitlines())
    flaws = ["failed jobs"] if status else ["wrong answers"] if lines != answer else []
    if fault in SIGNALS and remains(site) == ["folders left"]:
        finish(site.spawn("clean"))  # the coordinator was killed during the last tidying
    return flaws + remains(site), stderr


def run_client(site, answer, fault, rng):
    """A struck host must cost the client nothing, and a struck client must leave nothing."""
    command = [sys.executable, "-c", CLIENT, site.inventory, *site.folder.glob("all/*")]
    job = subprocess.Popen(command, env=site.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    job.stderr.readline()
    time.sleep(rng.uniform(0, 0.2))
    while not (struck := job.poll() is None and strike(site, job, fault, rng)):
        if job.poll() is not None:
            break
    try:
        status, stdout, stderr = finish(job)
    except subprocess.TimeoutExpired:
        return ["hangs"], ""
    if not (struck or status):
        return None
    flaws = []
    if not (status and fault in SIGNALS):
        wrong = sorted(stdout.splitlines()) != answer
        flaws = ["failed jobs"] if status else ["wrong answers"] if wrong else []
    return flaws + remains(site), stderr


def run_sweeps(site, seeds, faults):
    """Strikes detached sweeps, and makes the same call again where the caller has ended."""
    site.configure(slots=1)
    for seed in seeds:
        rng = random.Random(seed)
        command = [sys.executable, "-c", SWEEP, site.inventory, site.folder / "out"]
        call = partial(subprocess.Popen, command, env=site.env, stdout=PIPE, stderr=PIPE, bufsize=0)
        job, fault = call(), rng.choice(faults)
        first = job.stdout.readline().decode()
        time.sleep(rng.uniform(0, 0.15))
        if fault in ("runner", "reboot"):
            pids = site.processes(rng.choice(site.cluster.servers))
            for pid in pids if fault == "reboot" else sorted(pids)[-2:]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        else:
            strike(site, job, fault, rng)
        try:
            status, stdout, stderr = finish(job)
            if status and fault in SIGNALS:
                first, (status, stdout, stderr) = "", finish(call())
            is_right = (first + stdout).split() == [str(n * n) for n in range(30)]
            flaws = ["failed jobs"] if status else [] if is_right else ["wrong answers"]
            if fault in SIGNALS and remains(site) == ["folders left"]:
                finish(site.spawn("clean"))  # the caller was killed during the last tidying
            flaws += remains(site)
        except subprocess.TimeoutExpired:
            flaws, stderr = ["hangs"], ""
        if flaws:
            click.echo(f"seed {seed}: {fault}: {', '.join(flaws)}\n{stderr}", err=True)
        reset(site)
        yield fault, flaws


def remains(site):
    try:
        gates.wait_for_no_processes(site)
    except AssertionError:
        return ["processes left"]
    return ["folders left"] if site.leftovers() else []


def reset(site):
    for folder in (site.root / "state", site.folder / "out", *site.leftovers()):
        shutil.rmtree(folder, ignore_errors=True)
    for pid in site.processes():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def run_jobs(site, seeds, faults):
    """Yields each job's fault and flaws."""
    for number, (name, text) in enumerate(FILES.items()):
        site.put(number % HOSTS, name, text)
        everything = site.write(f"all/{name}", text).parent
    sources = [("-i", "in"), ("--shared-input", everything), ("--upload", everything)]
    jobs, lengths = workloads(site), {}
    site.configure(slots=1)
    for name, (options, _) in jobs.items():
        site.run(*options, *sources[0])
        lengths[name] = events(site)
        reset(site)
    for seed in seeds:
        rng = random.Random(seed)
        fault, name = rng.choice(faults), rng.choice(sorted(jobs))
        options, answer = jobs[name]
        extras = [*rng.choice([(), ("-o", "out")]), *rng.choice([(), (), ("--speculate",)])]
        arguments = [*options, *rng.choice(sources), *extras]
        shuffle = rng.choice(["auto", "direct", "relay"])
        if fault == "command" and name != "commands":
            shuffle = "direct"  # or there would be no command to kill, not even scp
        site.configure(slots=1, shuffle=shuffle, transport=rng.choice(["paramiko", "openssh"]))
        moment = rng.randint(1, lengths[name])
        outcome = None
        if fault != "command" and rng.random() < 1 / 3:
            name = "client"
            while (outcome := run_client(site, jobs["steps"][1], fault, rng)) is None:
                reset(site)
        while not outcome and not (outcome := run_job(site, arguments, answer, fault, moment, rng)):
            reset(site)
            moment = rng.randint(1, moment)
        flaws, said = outcome
        if flaws:
            job = f"{name}, shuffle {shuffle}, {fault} at event {moment}"
            click.echo(f"seed {seed}: {job}: {', '.join(flaws)}\n{said}", err=True)
        reset(site)
        yield fault, flaws


@click.command(context_settings={"show_default": True})
@click.option("--jobs", type=click.IntRange(1), default=300)
@click.option(
    "--seed", default=0, help="The first job's. It fixes the choices, but not the timing."
)
@click.option("--only", type=click.Choice(FAULTS), multiple=True, help="Default: every fault.")
@click.option("--detached", is_flag=True, help="Strikes detached sweeps in place of jobs.")
def main(jobs, seed, only, detached):
    """Kills something in each job, and counts wrong answers, hangs and processes left."""
    faults, flaws, began = Counter(), Counter(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, LoopbackCluster(Path(folder), HOSTS) as cluster:
        site = Site(Path(folder, "site"), cluster)
        run, kinds = (run_sweeps, SWEEP_FAULTS) if detached else (run_jobs, FAULTS)
        for fault, found in run(site, range(seed, seed + jobs), only or kinds):
            faults[fault] += 1
            flaws.update(found)
    click.echo(f"{jobs} jobs on {HOSTS} hosts in {time.monotonic() - began:.0f} s")
    click.echo("killed: " + ", ".join(f"{fault} {faults[fault]}" for fault in kinds))
    click.echo(", ".join(f"{flaw}: {flaws[flaw]}" for flaw in FLAWS))
    sys.exit(1 if flaws else 0)


if __name__ == "__main__":
    main()
