"""Executors beside Dask and joblib, and sweeps with needs or without their caller."""

import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import click

import sshmr
from tests.support.sshd import LoopbackCluster

NIGHT = """
import sshmr, sys, time
def trial(n):
    with open(sys.argv[2] + ".log", "a") as log:
        print(n, file=log)
    time.sleep(2)
    return n
results = sshmr.map(trial, range(60), cluster=sys.argv[1], checkpoint=sys.argv[2], detach=True)
assert list(results) == list(range(60))
"""


@contextmanager
def hosts(count, slots):
    with tempfile.TemporaryDirectory() as folder, LoopbackCluster(Path(folder), count) as cluster:
        os.environ["XDG_STATE_HOME"] = folder
        yield cluster.inventory(slots=slots)


def timed(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def report(name, ours, theirs, peer):
    click.echo(f"{name}: {ours:.2f} s, {peer} {theirs:.2f} s, ratio {ours / theirs:.2f}")


def one_by_one(pool, count):
    assert [pool.submit(abs, -n).result() for n in range(count)] == list(range(count))


def at_once(pool, count):
    futures = [pool.submit(abs, -n) for n in range(count)]
    assert [future.result() for future in futures] == list(range(count))


@click.group()
def main():
    pass


@main.command()
def calls():
    """500 calls one after another and 20,000 at once, on three workers."""
    from distributed import Client

    cases, times = [(one_by_one, 500), (at_once, 20_000)], []
    with hosts(3, 1) as inventory, sshmr.Executor(cluster=inventory) as pool:
        at_once(pool, 9)
        times = [timed(work, pool, count) for work, count in cases]
    with Client(
        n_workers=3, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
    ) as dask:
        at_once(pool := dask.get_executor(pure=False), 9)
        for (work, count), ours in zip(cases, times, strict=True):
            report(work.__name__, ours, timed(work, pool, count), "Dask")


@main.command()
def million():
    """The caller's memory over a million calls."""
    with hosts(3, 1) as inventory, sshmr.Executor(cluster=inventory) as pool:
        for done in range(1, 101):
            at_once(pool, 10_000)
            if done in (10, 100):
                pages = int(Path("/proc/self/statm").read_text().split()[1])
                click.echo(
                    f"{done * 10_000:,} calls: {pages * os.sysconf('SC_PAGE_SIZE') >> 20} MiB"
                )


@main.command()
def search():
    """A grid search of 200 fits on a matrix of 50 MB, on two workers."""
    import joblib
    import numpy as np
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GridSearchCV

    x = np.random.default_rng(0).random((62_500, 100))
    scores = []

    def fit(backend, count):
        with joblib.parallel_config(backend=backend, n_jobs=2):
            grid = GridSearchCV(Ridge(), {"alpha": list(range(1, count + 1))}, refit=False)
            scores.append(grid.fit(x, x[:, 0] ** 2).cv_results_["mean_test_score"])

    options = {"packages": ["scikit-learn"], "trusted": True}
    with hosts(2, 1) as inventory, sshmr.connect(cluster=inventory, **options) as client:
        times = [[timed(fit, b, n) for n in (1, 40)][1] for b in (client.joblib(cpus=1), "loky")]
    assert np.allclose(scores[1], scores[3])
    report("search", *times, "joblib")


@main.command()
def needs():
    """200 waits of 1 to 5 s, in two jobs that need 1 and 4 of 24 slots."""
    draw = random.Random(0)
    waits = {cpus: [draw.uniform(1, 5) for _ in range(100)] for cpus in (1, 4)}
    with hosts(3, 8) as inventory, sshmr.connect(cluster=inventory) as client:
        jobs = [client.map(time.sleep, items, cpus=cpus) for cpus, items in waits.items()]
        seconds = timed(lambda: list(ThreadPoolExecutor().map(list, jobs)))
    report("needs", seconds, sum(cpus * sum(items) for cpus, items in waits.items()) / 24, "ideal")


@main.command()
def absence():
    """A detached sweep of 60 waits of 2 s on 6 slots, whose caller is away for 90% of it."""
    with hosts(3, 2) as inventory, tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", NIGHT, inventory]
        attended = timed(subprocess.check_call, [*command, f"{folder}/attended"])

        def leave_and_return():
            caller = subprocess.Popen([*command, f"{folder}/away"])
            time.sleep(0.1 * attended)
            caller.kill()
            time.sleep(0.9 * attended)
            subprocess.check_call(caller.args)

        report("absence", timed(leave_and_return), attended, "attended")
        click.echo(f"{len(Path(folder, 'away.log').read_text().split())} runs of 60 items")


if __name__ == "__main__":
    main()
