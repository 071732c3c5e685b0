"""Questions about the last minutes of long logs, and the delay and cost of following one."""

import gzip
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

import sshmr
from benchmarks import data
from benchmarks.delay import Bandwidth, delayed
from benchmarks.hosts import variables_of
from tests.support.site import SSHMR, Site
from tests.support.sshd import LoopbackCluster

DAY, PER_SECOND = 86_400, 6  # which gives 94 MB a day
LINE = f'10.0.0.1 - - [{{}} +0000] "GET /item HTTP/1.1" {{}} 512 "-" "Mozilla/5.0 {"x" * 90}"\n'
QUERY = "select status, count(*) from read_access_log('{}') group by 1 order by 1"


@contextmanager
def site_of(count, cache):
    cache.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=cache) as root,
        LoopbackCluster(Path(root), count, True, {"KexAlgorithms": None}) as hosts,
    ):
        os.environ["XDG_STATE_HOME"] = root
        yield Site(Path(root, "site"), hosts, slots=1)


def log_of(start, end):
    stamps = (time.strftime("%d/%b/%Y:%T", time.gmtime(second)) for second in range(start, end))
    lines = (LINE.format(s, 200) * (PER_SECOND - 1) + LINE.format(s, 500) for s in stamps)
    return "".join(lines).encode()


def median_of(work):
    times = []
    for _ in range(6):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


@click.group()
def main():
    pass


@main.command()
@click.option("--days", default=4, show_default=True)
@data.folder_option
def window(days, cache):
    """Counts by status over 15 minutes, on four hosts with a log for each day."""
    with site_of(4, cache) as site:
        now = int(time.time())
        for day in range(days):
            path, end = site.root / f"access.log.{day}", now - day * DAY
            content = log_of(end - DAY, end)
            path.write_bytes(gzip.compress(content, 1) if day > 1 else content)
            os.utime(path, (end, end))
            for host in range(4):
                shutil.copy2(path, site.data_dir(host))
        for host in range(4):
            site.write(site.data_dir(host) / "tiny", log_of(now - 1, now))
        since = time.strftime("%Y-%m-%dT%TZ", time.gmtime(now - 900))
        rows = [(200, 4 * 900 * (PER_SECOND - 1)), (500, 4 * 900)]

        def run(command, *words):
            return site.sshmr(command, "-c", site.inventory, *words).lines

        site.send_duckdb(site.cluster.names)
        assert run("sql", "--since", since, QUERY.format("access*"))[1:] == [
            f"{s}\t{n}" for s, n in rows
        ]
        assert len(run("grep", "--since", since, '" 500 ', "access*")) == rows[1][1]
        for command, words in (
            ("sql", lambda p: [QUERY.format(p)]),
            ("grep", lambda p: ['" 500 ', p]),
        ):
            tiny = median_of(lambda: run(command, *words("tiny")))  # noqa: B023
            recent = median_of(lambda: run(command, "--since", since, *words("access*")))  # noqa: B023
            click.echo(f"{command}: {recent:.2f} s, tiny {tiny:.2f} s, ratio {recent / tiny:.2f}")
        with sshmr.connect(cluster=site.inventory) as client:
            ours = median_of(lambda: client.sql(QUERY.format("access*"), since=since))
            tiny = median_of(lambda: client.sql(QUERY.format("tiny")))
        awk = f"tail -n {900 * PER_SECOND} {site.root}/access.log.0 | awk '{{n[$9]++}}'"
        config = variables_of(site.inventory)["SSH_CONFIG"]
        logins = [["ssh", "-F", config, name, awk] for name in site.cluster.names]
        theirs = median_of(lambda: list(ThreadPoolExecutor(4).map(subprocess.check_call, logins)))
        click.echo(f"open client: {ours:.2f} s, tiny {tiny:.2f} s, ssh with awk {theirs:.2f} s")


@main.command()
@data.folder_option
def first(cache):
    """The window's query on 20 hosts that never had DuckDB, over one link of 20 Mbit/s."""
    link, random_, now = (Bandwidth(20), Bandwidth(20)), random.Random(1), int(time.time())
    # Clients and URLs vary as in a real log, or the window would pack to nearly nothing.
    varied = b"".join(
        line.replace(b"0.0.1", b"%d.%d.%d" % (*random_.randbytes(3),)).replace(
            b"/item", b"/item/%x" % random_.getrandbits(48)
        )
        for line in log_of(now - 1000, now).splitlines(keepends=True)
    )
    with site_of(20, cache) as site, ExitStack() as stack:
        ports, content = {}, log_of(now - DAY, now - 1000) + varied
        for host, server in enumerate(site.cluster.servers):
            site.put(host, "access.log", content)
            port = stack.enter_context(delayed(server.port, 0, link))
            ports[server.name] = {"port": port}
            with site.cluster.known_hosts.open("a") as file:
                file.write(server.known_hosts_line.replace(f":{server.port} ", f":{port} "))
        site.configure(ports, slots=1)
        since = time.strftime("%Y-%m-%dT%TZ", time.gmtime(now - 900))
        began = time.perf_counter()
        outcome = site.sshmr("sql", "-c", site.inventory, "--since", since, QUERY.format("in/*"))
        seconds, (out, back) = time.perf_counter() - began, (way.carried / 1e6 for way in link)
        assert outcome.lines[1:] == [f"200\t{20 * 900 * (PER_SECOND - 1)}", f"500\t{20 * 900}"]
        click.echo(f"{seconds:.1f} s, with {out:.1f} MB out and {back:.1f} MB back")


@main.command()
@data.folder_option
def tiny(cache):
    """A query of six lines on each of three hosts, before and after they have DuckDB."""
    with site_of(3, cache) as site:
        for host in range(3):
            site.put(host, "tiny", log_of(0, 1))
        query, config = QUERY.format("in/tiny"), variables_of(site.inventory)["SSH_CONFIG"]
        login = ["ssh", "-F", config, site.cluster.names[0], "true"]
        for state in ("without", "with"):
            theirs = median_of(lambda: subprocess.check_call(login))
            command = median_of(lambda: site.sshmr("sql", "-c", site.inventory, query))
            with sshmr.connect(cluster=site.inventory) as client:
                ours = median_of(lambda: client.sql(query))
            times = f"command {command:.3f} s, open client {ours:.3f} s, ssh true {theirs:.3f} s"
            click.echo(f"{state} DuckDB: {times}")
            site.send_duckdb(site.cluster.names)


@main.command()
@data.folder_option
def follow(cache):
    """The delay of 300 lines, an idle host's CPU, and a log of 200,000 lines a second."""

    def cpu():
        stats = (
            Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2] for pid in site.processes()
        )
        return sum(sum(map(int, s.split()[11:13])) for s in stats) / os.sysconf("SC_CLK_TCK")

    def write(rounds, pause, filler):
        began = time.time()
        with open(log, "ab", buffering=0) as file:
            for number in range(rounds):
                time.sleep(max(0, began + number * pause - time.time()))
                file.write(filler + b"mark %f\n" % time.time())

    with site_of(1, cache) as site:
        log = site.put(0, "app.log", "start\n")
        command = [*SSHMR, "grep", "-c", site.inventory, "--follow", "mark", "in/*.log"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            time.sleep(3)
            before = cpu()
            time.sleep(20)
            click.echo(f"idle: {(cpu() - before) / 20:.1%} of a core")
            for name, pause, filler in ("quiet", 0.03, b""), ("busy", 0.02, log_of(0, 667)):
                threading.Thread(target=write, args=(300, pause, filler)).start()
                lines = (process.stdout.readline() for _ in range(300))
                delays = sorted(-float(line.split()[-1]) + time.time() for line in lines)
                click.echo(f"{name}: 99 in 100 within {delays[296]:.2f} s")
            process.terminate()


if __name__ == "__main__":
    main()
