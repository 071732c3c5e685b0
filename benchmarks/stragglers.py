"""What a slow host and a large partition cost. The tasks wait, and so do not compete for cores."""

import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

from tests.support.site import Site
from tests.support.sshd import LoopbackCluster

HOSTS = 8  # of one slot each. With n hosts, one at a tenth costs n / (n - 0.9) at the very least
FILES, KEYS, RECORDS = 192, 4000, 38_400
SLOWDOWN, LARGE_SHARE = 10, 0.7
SLOW_HOST_TARGET, SKEW_TARGET = 1.3, 1.5
JOB = """
import os, time

slowdown = float(open(os.path.expanduser("~/slowdown")).read())
owed = 0.0

def wait(variable):
    global owed
    owed += float(os.environ.get(variable, 0)) * slowdown
    if owed > 0.02:
        began = time.monotonic()
        time.sleep(owed)
        owed -= time.monotonic() - began

def mapper(path, line):
    wait("MAP_WAIT")
    yield line, 1

def reducer(key, ones):
    yield key, sum(wait("REDUCE_WAIT") or one for one in ones)
"""


class Bench:
    def __init__(self, site, runs):
        self.site, self.runs = site, runs
        self.script = site.write("job.py", JOB)
        self.slow_down(1)

    def slow_down(self, factor):
        for index, server in enumerate(self.site.cluster.servers):
            (server.home / "slowdown").write_text(str(1 if index else factor))

    def job(self, records):
        for number in range(FILES):
            text = "".join(f"{key}\n" for key in records[number::FILES])
            folder = self.site.write(f"in/{number}", text).parent
        return self.script, "--shared-input", folder

    def first_partition(self, keys):
        self.site.run(*self.job(keys), "-n", HOSTS, "-o", "partitions")
        return (self.site.folder / "partitions" / "part-00000").read_text().split()[::2]

    def seconds(self, label, records, *options, map_seconds=0, reduce_seconds=0):
        """The median time. `map_seconds` and `reduce_seconds` are each host's even share."""
        waits = {"MAP_WAIT": map_seconds, "REDUCE_WAIT": reduce_seconds}
        env = [f"--env={name}={share * HOSTS / len(records)}" for name, share in waits.items()]
        job, times = self.job(records), []
        for _ in range(self.runs):
            began = time.monotonic()
            outcome = self.site.sshmr("run", *job, *env, *options)
            times.append(time.monotonic() - began)
            if outcome.table != {key: str(count) for key, count in Counter(records).items()}:
                raise click.ClickException(f"{label}: wrong answer")
        median = statistics.median(times)
        click.echo(f"{label:<44}{median:6.1f} s  ({min(times):.1f} to {max(times):.1f})")
        return median


def spread(keys, count):
    return [keys[index % len(keys)] for index in range(round(count))]


def judge(ratio, target):
    click.echo(f"ratio {ratio:.2f}, target {target}: {'met' if ratio <= target else 'MISSED'}\n")
    return ratio <= target


def slow_host(bench, keys, seconds):
    records, work = spread(keys, RECORDS), {"map_seconds": seconds, "reduce_seconds": seconds / 10}
    even = bench.seconds("even hosts", records, **work)
    bench.slow_down(SLOWDOWN)
    label = f"one host {SLOWDOWN} times slower, --speculate"
    slow = bench.seconds(label, records, "--speculate", **work)
    bench.slow_down(1)
    return judge(slow / even, SLOW_HOST_TARGET)


def skew(bench, keys, seconds):
    large = bench.first_partition(keys)
    records = spread(large, LARGE_SHARE * RECORDS)
    records += spread(sorted(set(keys) - set(large)), RECORDS - len(records))
    even = bench.seconds("even partitions", spread(keys, RECORDS), reduce_seconds=seconds)
    label = f"{LARGE_SHARE:.0%} in one partition, in {len(large)} keys"
    return judge(bench.seconds(label, records, reduce_seconds=seconds) / even, SKEW_TARGET)


@click.command(context_settings={"show_default": True})
@click.option("--runs", type=click.IntRange(1), default=3, help="Runs of each case.")
@click.option("--seconds", default=12.0, help="Each host's wait in the even run's main phase.")
def main(runs, seconds):
    """Times whole jobs, start-up included, against the same work spread evenly.

    The slow host is slow in its maps and in its reduces, which are a tenth of the maps' work.
    """
    keys = [f"k{number}" for number in range(KEYS)]
    with tempfile.TemporaryDirectory() as folder, LoopbackCluster(Path(folder), HOSTS) as cluster:
        # By scp, since so few bytes would otherwise be gathered on one host.
        bench = Bench(Site(Path(folder, "site"), cluster, slots=1, shuffle="direct"), runs)
        met = [case(bench, keys, seconds) for case in (slow_host, skew)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
