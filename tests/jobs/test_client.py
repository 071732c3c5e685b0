"""`sshmr.connect`: many jobs on one set of logins."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import sshmr
from sshmr.worker.runtime.machine import usable_cores
from tests.faults.gates import wait_for_no_processes
from tests.support.site import wait_for


def by_remainder(_, number):
    yield number % 3, number


def total(key, values):
    yield key, sum(values)


def sums(count):
    return [(rest, sum(range(rest, count, 3))) for rest in range(3)]


def logins(site):
    return [server.logged("Accepted publickey") for server in site.cluster.servers]


@pytest.fixture
def client(ssh):
    with sshmr.connect(cluster=ssh.inventory) as opened:
        yield opened
    assert ssh.leftovers() == []
    wait_for_no_processes(ssh)


def test_jobs_from_several_threads_share_one_login_per_host(ssh, client):
    for host in range(3):
        ssh.put(host, "a", "x\ny\nx\n")
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(client.map_reduce, range(n), by_remainder, total) for n in range(9, 17)]
        assert client.run(input="in", aggregate="count").pairs == [("x", 6), ("y", 3)]
    assert [job.result() for job in jobs] == list(map(sums, range(9, 17)))
    assert logins(ssh) == [1, 1, 1]


def test_it_survives_a_failed_job_an_interrupted_one_and_a_reboot(ssh, client):
    with pytest.raises(sshmr.JobFailed, match="ZeroDivisionError") as failure:
        client.map_reduce([0], lambda _, n: [(1 / n, 1)], retries=0)
    assert "resume" not in str(failure.value)

    ssh.put(0, "a", "x\n")
    begun = ssh.root / "begun"

    def interrupt():
        wait_for(begun.exists, "the task")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        client.run(input="in", mapper=f"touch {begun}; sleep 1000")
    wait_for(lambda: not ssh.leftovers(), "the job's folders to go")
    assert client.map_reduce(range(10), by_remainder, total) == sums(10)
    assert logins(ssh) == [1, 1, 1]

    ssh.cluster.servers[1].restart()
    assert client.map_reduce(range(11), by_remainder, total) == sums(11)
    assert logins(ssh) == [1, 2, 1]


def test_jobs_leave_no_daemon_descriptor_or_thread_behind(ssh, client):
    def descriptors():
        return sum(len(list(Path(f"/proc/{pid}/fd").glob("*"))) for pid in ssh.processes())

    def settle():
        """Each host is left with its worker, and the process that guards it."""
        wait_for(lambda: not ssh.leftovers() and len(ssh.processes()) == 6, "the jobs to end", 20)

    ssh.put(0, "a", "x\n")
    client.run(input="in")
    settle()
    there, here, threads = descriptors(), len(os.listdir("/dev/fd")), threading.active_count()
    job = {"input": "in", "mapper": "setsid sleep 1000 >/dev/null 2>&1 & cat", "reducers": 2}
    for _ in range(10):
        assert client.run(**job).pairs == [("x", "")]
    settle()
    wait_for(lambda: descriptors() <= there, "the workers' files to close", 10)
    assert len(os.listdir("/dev/fd")) <= here
    assert threading.active_count() <= threads + 1


def test_a_killed_process_leaves_nothing_on_the_hosts(ssh):
    program = f"""
import sshmr, time
client = sshmr.connect(cluster={str(ssh.inventory)!r})
data = client.scatter(range(100))
client.map_reduce(data, lambda *_: open({str(ssh.root / "begun")!r}, "w") and time.sleep(1000))
"""
    with subprocess.Popen([sys.executable, "-c", program], env=ssh.env) as process:
        wait_for((ssh.root / "begun").exists, "the task")
        process.kill()
    wait_for_no_processes(ssh)
    assert ssh.leftovers() == []


def test_scattered_data_is_sent_once_and_restored_where_it_was_lost(ssh, client):
    def stored():
        files = (path for folder in ssh.leftovers() for path in Path(folder).glob("uploads/*"))
        return {path: path.stat().st_mtime_ns for path in files}

    data = client.scatter(range(1000))
    before = stored()
    assert len({path.parent for path in before}) == 3
    for _ in range(2):
        assert client.map_reduce(data, by_remainder, total) == sums(1000)
    assert stored() == before

    min(before).write_bytes(b"")
    shutil.rmtree(*ssh.cluster.servers[1].work_dir.iterdir())
    assert client.map_reduce(data, by_remainder, total) == sums(1000)

    ssh.cluster.servers[2].stop()
    assert client.map_reduce(data, by_remainder, total) == sums(1000)
    ssh.cluster.servers[2].start()
    assert client.map_reduce(data, by_remainder, total) == sums(1000)


def test_a_closed_client_and_another_clients_data_are_refused():
    with sshmr.connect() as first, sshmr.connect() as second:
        data = first.scatter({"a": 1, "b": 2})
        assert first.map_reduce(data) == [("a", 1), ("b", 2)]
        with pytest.raises(sshmr.UsageError, match="another client"):
            second.map_reduce(data)
    with pytest.raises(sshmr.UsageError, match="closed"):
        first.map_reduce(range(3))


def test_numeric_libraries_get_a_slots_share_of_the_cores(client):
    def threads(_, __):
        yield os.environ["OMP_NUM_THREADS"], None

    cores = usable_cores()
    assert client.map_reduce([0], threads, slots=1)[0][0] == str(cores)
    assert client.map_reduce([0], threads, slots=cores + 1)[0][0] == "1"
    assert client.map_reduce([0], threads, env={"OMP_NUM_THREADS": "77"})[0][0] == "77"


FORKS = """
import multiprocessing, os, sys
import sshmr

def refusals(_=None):
    calls = [lambda: client.map(abs, [1]), lambda: client.sql("from t"), lambda: client.scatter([])]
    return [str(pytest.raises(sshmr.UsageError, call).value).count("fork") for call in calls]

import pytest
with sshmr.connect(cluster=sys.argv[1]) as client:
    begun = client.map(abs, range(-9, 0))
    first = next(begun)
    if not (child := os.fork()):
        sys.exit(0 if refusals() == [1, 1, 1] else 1)
    assert os.waitpid(child, 0)[1] == 0
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(refusals, [0]) == [[1, 1, 1]]
    print(first + sum(begun), *client.map(abs, [-2]))
"""


def test_a_fork_can_exit_and_cannot_use_the_client(ssh):
    command = [sys.executable, ssh.write("forks.py", FORKS), ssh.inventory]
    done = subprocess.run(command, env=ssh.env, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("45 2\n", "")
    assert logins(ssh) == [1, 1, 1]
    assert ssh.leftovers() == []


def test_the_jobs_of_a_client_share_its_slots(make_site):
    site = make_site(3, {"slots": 1})

    def occupy(_):
        """Ends once three hosts are busy, or were. Only one task at a time can make its folder."""
        os.mkdir(lock := site_root / f"lock-{os.environ['SSHMR_HOST']}")
        (site_root / f"seen-{os.environ['SSHMR_HOST']}").touch()
        while len(list(site_root.glob("seen-*"))) < 3:
            time.sleep(0.01)
        time.sleep(0.05)
        os.rmdir(lock)
        return os.environ["SSHMR_HOST"]

    site_root = site.root
    with sshmr.connect(cluster=site.inventory) as client, ThreadPoolExecutor(6) as pool:
        hosts = pool.map(lambda item: next(client.map(occupy, [item])), range(6))
        assert sorted(set(hosts)) == site.cluster.names


def test_sources_and_samples_take_slots_too(make_site, tmp_path):
    site, busy = make_site(1, {"slots": 1}), tmp_path / "busy"
    site.put(0, "a", "x\n")

    def alone(*_):
        busy.mkdir()  # which fails beside another
        time.sleep(0.1)
        busy.rmdir()
        return [("x", 1)]

    source = f"mkdir {busy} && sleep 0.1 && rmdir {busy} && echo y"
    with sshmr.connect(cluster=site.inventory, retries=0) as client, ThreadPoolExecutor(6) as pool:
        sweep = pool.submit(list, client.map(alone, range(12)))
        runs = [pool.submit(client.run, source=source, mapper="cat") for _ in range(3)]
        ordered = pool.submit(client.run, input="in", mapper=alone, total_order=True, reducers=2)
        assert [run.result().pairs for run in runs] == [[("y", "")]] * 3
        assert ordered.result().pairs == [("x", 1)] and len(sweep.result()) == 12


def test_no_result_counts_that_was_computed_in_a_wiped_folder(make_site, tmp_path):
    site = make_site(1, {"slots": 1})
    work_dir, wiped = site.cluster.servers[0].work_dir, tmp_path / "wiped"

    def sees_its_file(n):
        if n == 30 and not wiped.exists():
            wiped.touch()
            os.system(f"rm -r {work_dir}/*")
        return os.path.exists("side.txt")

    side = site.write("side.txt", "")
    assert list(sshmr.map(sees_its_file, range(99), cluster=site.inventory, file=side)) == [1] * 99
