"""Two runs that are too long for the tests: a wide shuffle, and a long-lived client."""

import gc
import os
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import click
import psutil

import sshmr
from benchmarks import answers, data
from tests.support.site import Site, wait_for
from tests.support.sshd import LoopbackCluster


@click.group()
def main():
    """Checks sshmr at a size that the tests leave out."""


@main.command()
@click.option("--hosts", default=50, show_default=True)
@click.option("--gigabytes", default=2.0, show_default=True)
def shuffle(hosts, gigabytes):
    """Sorts random records, of which every host sends some to every other."""
    with tempfile.TemporaryDirectory() as folder, LoopbackCluster(Path(folder), hosts) as cluster:
        site = Site(Path(folder, "site"), cluster, slots=1)
        data.WORKLOADS["wide"] = data.Workload(int(gigabytes * 1e7), data.records, True, hosts)
        dataset = data.prepare("wide", 1, Path(folder))
        for server, path in zip(cluster.servers, dataset.folder.iterdir(), strict=True):
            path.rename(server.data_dir / "in")
        job = site.spawn("run", "-i", "in", "--total-order", "--memory", "64M", "-o", "out")
        click.echo(job.communicate()[1].decode())
        answers.check(site.folder / "out", dataset.answer, ordered=True)
        routes = Counter(copy["route"] for copy in site.manifest()["transfers"])
        click.echo(f"The answer is right. Pairs by route: {dict(routes)}")
        assert site.leftovers() == []


def holdings(site):
    """What this process and the hosts' workers hold."""
    gc.collect()
    wait_for(lambda: not site.leftovers(), "the jobs' folders to go")
    workers = list(map(psutil.Process, site.processes()))
    here = psutil.Process()
    return {
        "threads": threading.active_count(),
        "descriptors": here.num_fds(),
        "MiB": here.memory_info().rss >> 20,
        "records": len(list(site.root.glob("state/sshmr/jobs/*"))),
        "hosts' processes": len(workers),
        "hosts' descriptors": sum(worker.num_fds() for worker in workers),
        "hosts' MiB": sum(worker.memory_info().rss for worker in workers) >> 20,
    }


@main.command()
@click.option("--jobs", default=1000, show_default=True)
def client(jobs):
    """Shows what is held after a tenth of the jobs, and after all. Every tenth job fails."""
    with tempfile.TemporaryDirectory() as folder, LoopbackCluster(Path(folder), 3) as cluster:
        site = Site(Path(folder, "site"), cluster)
        os.environ["XDG_STATE_HOME"] = site.env["XDG_STATE_HOME"]
        began = time.monotonic()
        with sshmr.connect(cluster=site.inventory, retries=0, aggregate="sum") as opened:
            for number in range(1, jobs + 1):
                try:
                    pairs = opened.map_reduce([number % 10] * 6, lambda _, n: [("k", 2520 // n)])
                    assert pairs == [("k", 6 * 2520 // (number % 10))]
                except sshmr.JobFailed:
                    assert number % 10 == 0
                if number in (jobs // 10, jobs):
                    click.echo(f"{number} jobs, {time.monotonic() - began:.0f} s: {holdings(site)}")
        wait_for(lambda: not site.processes(), "the workers to end")


if __name__ == "__main__":
    main()
