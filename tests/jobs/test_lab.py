"""Sharing machines: needs, GPUs, a sick host, and sweeps that go on without their caller."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import sshmr
from sshmr.errors import UsageError
from sshmr.store.record import JobRecord
from tests.support.site import wait_for

NVIDIA_SMI = """#!/bin/sh
case $1 in
--query-gpu=index,uuid,name) for n in 0 1 2 3; do echo "$n, GPU-${n}abc-def, NVIDIA A100"; done ;;
--query-compute-apps=gpu_uuid,pid) echo "GPU-1abc-def, 4194999"; echo "GPU-2abc-def, $PPID" ;;
*) exit 2 ;;
esac
"""


def hold(seconds):
    began = time.monotonic()
    time.sleep(seconds)
    names = "SSHMR_HOST", "CUDA_VISIBLE_DEVICES", "OPENBLAS_NUM_THREADS"
    return began, time.monotonic(), *map(os.environ.get, names)


def at_once(calls):
    return [[other for other in calls if other[0] <= one[0] < other[1]] for one in calls]


def test_needs_over_several_jobs(make_site):
    site = make_site(2, {"slots": 4, "ram": "10G"})
    site.write(site.cluster.servers[0].bin_dir / "nvidia-smi", NVIDIA_SMI).chmod(0o755)
    needs, calls = [{"gpus": 1}, {"gpus": 2, "cpus": 2}, {"ram": "6G"}, {"cpus": 4}], []
    with sshmr.connect(cluster=site.inventory) as client:

        def sweep(need):
            calls.extend((*call, need) for call in list(client.map(hold, [0.1] * 6, **need)))

        threads = [threading.Thread(target=sweep, args=[need]) for need in needs]
        for method in ("start", "join"):
            for thread in threads:
                getattr(thread, method)()
        for need, has in ({"gpus": 4}, "3 GPUs"), ({"cpus": 5}, "4 cores"), ({"ram": "11G"}, "10"):
            with pytest.raises(UsageError, match=f"has .*{has}"):
                next(client.map(hold, [0], **need))
    assert len(calls) == 24
    for _, _, host, gpus, threads, need in calls:
        assert len(gpus.split(",") if gpus else ()) == need.get("gpus", 0)
        assert threads == (str(need["cpus"]) if "cpus" in need else None)
        assert host == "node1" or not gpus
    for host in ("node1", "node2"):
        for running in at_once([call for call in calls if call[2] == host]):
            gpus = [gpu for call in running if call[3] for gpu in call[3].split(",")]
            assert len(set(gpus)) == len(gpus) and set(gpus) <= {"0", "2", "3"}
            assert sum(call[5].get("cpus", 1) for call in running) <= 4
            assert sum("ram" in call[5] for call in running) <= 1


def test_which_gpus_a_command_gets(make_site):
    site = make_site(1, {"gpus": [1]})
    server = site.cluster.servers[0]
    site.write(server.bin_dir / "nvidia-smi", NVIDIA_SMI).chmod(0o755)
    site.put(0, "a", "x\n")
    job = "-i", "in", "--gpus", 1, "--mapper", "echo ${CUDA_VISIBLE_DEVICES?} ${CUDA_DEVICE_ORDER?}"
    assert site.run(*job).lines == ["1 PCI_BUS_ID"]
    assert "GPU 1   NVIDIA A100, in use" in site.sshmr("check").stdout.decode().replace(
        "    ", "   "
    )
    site.configure()
    server.login_script = "export CUDA_VISIBLE_DEVICES=1,GPU-3ab,7,0"
    server.restart()
    assert site.run(*job).lines == ["GPU-3ab FASTEST_FIRST"]
    (host,) = json.loads(site.sshmr("check", "--json").stdout)["hosts"]
    assert [gpu["index"] for gpu in host["gpus"]] == [1, 3]


@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize("why", ["CUDA out of memory", "something else"])
def test_a_sick_host_does_not_eat_the_sweep(ssh, tmp_path, why, detach):
    def trial(n):
        if os.environ["SSHMR_HOST"] == "node2" and n:
            raise RuntimeError(why)
        time.sleep(0.1)
        return 1 // -n

    items = [0, 0, 0, *range(1, 17), 0]  # so that each host's first is bad everywhere
    options = {"slots": 1, "errors": "return", "checkpoint": tmp_path / "kept", "detach": detach}
    with pytest.warns(UserWarning, match=f"node2 gets no more.*{why}"):
        results = list(sshmr.map(trial, items, cluster=ssh.inventory, **options))
    assert results[3:-1] == [-1] * 16
    assert all("ZeroDivisionError" in str(bad) for bad in (*results[:3], results[-1]))
    assert ssh.leftovers() == []


NIGHT = """
import os, sshmr, sys, time
def trial(n):
    with open(sys.argv[1] + "/began", "a") as log:
        print(n, os.environ["SSHMR_HOST"], file=log)
    while not os.path.exists(sys.argv[1] + "/gate") and n:
        time.sleep(0.02)
    return os._exit(7) if n == 9 else n * n
options = dict(cluster=sys.argv[2], slots=1, checkpoint="night", errors="return", retries=0)
for result in sshmr.map(trial, range(10), detach=True, **options):
    print(result, flush=True)
"""


class Night:
    def __init__(self, site, folder):
        self.site, self.folder = site, folder
        site.write("night.py", NIGHT)

    def call(self):
        command = [sys.executable, "night.py", self.folder, self.site.inventory]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.site.folder, env=self.site.env, **pipes)

    def began(self):
        path = self.folder / "began"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def leave(self, number):
        caller = self.call()
        assert caller.stdout.readline() == "0\n", caller.stderr.read()
        wait_for(lambda: len(self.began()) == 3, "each host to be at work")
        caller.send_signal(number)
        return caller.communicate()[1]

    def finish(self):
        *results, last = self.call().communicate()[0].split("\n")[:10]
        assert results == [str(n * n) for n in range(9)] and "status 7" in last
        assert self.site.leftovers() == []
        wait_for(lambda: not self.site.processes(), "the runners to end")


@pytest.fixture
def night(make_site, tmp_path):
    yield Night(site := make_site(2), tmp_path)
    site.sshmr("clean")


def test_the_hosts_go_on_without_the_caller(night):
    night.leave(signal.SIGKILL)
    assert b"detached" in night.site.sshmr("jobs").stdout
    (night.folder / "gate").touch()
    wait_for(lambda: len(night.began()) == 10, "the rest to run")
    wait_for(lambda: not night.site.processes(), "the runners to end with their items")
    night.finish()
    assert len(night.began()) == 10 and not list(night.site.folder.glob("night/*.detached"))


def test_a_reboot_restarts_only_what_was_running(night):
    assert "sshmr clean" in night.leave(signal.SIGINT)
    server = night.site.cluster.servers[0]
    for pid in sorted(night.site.processes(server)):
        subprocess.run(["kill", "-9", str(pid)], stderr=subprocess.DEVNULL)
    threading.Timer(2, (night.folder / "gate").touch).start()
    night.finish()
    assert sorted(int(n) for n, _ in night.began()) == sorted([2, *range(10)])


def test_clean_stops_it(night):
    night.leave(signal.SIGKILL)
    night.site.sshmr("clean")
    assert night.site.leftovers() == []
    wait_for(lambda: not night.site.processes(), "the runners to end")
    assert len(night.began()) == 3


def test_idle_hosts_take_over(ssh, tmp_path):
    def trial(n):
        deadline = time.monotonic() + 60
        while n == 0 and len(os.listdir(tmp_path / "done")) < 11 and time.monotonic() < deadline:
            time.sleep(0.02)
        (tmp_path / "done" / str(n)).touch(exist_ok=False)
        return os.environ["SSHMR_HOST"]

    (tmp_path / "done").mkdir()
    options = {"slots": 1, "checkpoint": tmp_path / "kept", "detach": True}
    assert list(sshmr.map(trial, range(12), cluster=ssh.inventory, **options)).count("node1") == 1


def test_a_host_that_kills_at_logout_is_named(make_site, tmp_path):
    site = make_site(2)
    site.write(site.cluster.servers[1].bin_dir / "busctl", "#!/bin/sh\necho b true").chmod(0o755)
    with pytest.raises(sshmr.HostError, match=r"node2: .* at logout"):
        next(sshmr.map(abs, [1], cluster=site.inventory, checkpoint=tmp_path / "kept", detach=True))
    assert site.leftovers() == []


def test_a_call_gets_nothing_stale_and_ends_no_other_calls_work(make_apart):
    site = make_apart(1)
    script = """
import sys, time, k, sshmr
def f(n): return time.sleep(0.2) or n + k.K
sweep = sshmr.map(f, range(int(sys.argv[2])), cluster=sys.argv[1], checkpoint="kept", detach=True)
print([next(sweep)] if sys.argv[3:] else list(sweep))
"""

    def call(*words):
        command = [sys.executable, site.write("s.py", script), site.inventory, *words]
        return subprocess.run(
            command, cwd=site.folder, env=site.env, capture_output=True, text=True
        )

    site.write("k.py", "K = 10")
    assert call("12", "leave").stdout == "[10]\n"
    assert "goes on" in call("5").stderr and site.leftovers()
    site.write("k.py", "K = 10")  # only its time changes
    assert call("7").stdout == f"{list(range(10, 17))}\n"
    site.write("k.py", "K = 10  # edited")
    assert "k.py has changed" in call("12").stderr
    site.sshmr("clean")
    assert call("2").stdout == "[10, 11]\n" and site.leftovers() == []


@pytest.mark.parametrize("named", [{}, {"gpus": [0, 2, 3]}])
def test_a_detached_sweep_keeps_what_it_holds(make_site, tmp_path, named):
    site = make_site(1, {"slots": 4, "ram": "10G", **named})
    site.write(site.cluster.servers[0].bin_dir / "nvidia-smi", NVIDIA_SMI).chmod(0o755)
    options = {"gpus": 2, "cpus": 2, "ram": "6G", "checkpoint": tmp_path / "kept", "detach": True}
    with sshmr.connect(cluster=site.inventory) as client:
        night = client.map(hold, [0, 60], **options)
        assert next(night)[3] == "0,2"
        night.close()
        assert next(client.map(hold, [0], gpus=1))[3] == "3"
        assert max(map(len, at_once(list(client.map(hold, [0.1] * 6, cpus=1))))) <= 2
        for need in {"gpus": 2}, {"cpus": 3}, {"ram": "5G"}:
            with pytest.raises(UsageError, match="until sshmr clean"):
                next(client.map(hold, [0], **need))
        with pytest.raises(UsageError, match="detached with other cpus"):
            list(client.map(hold, [0, 60], **options | {"gpus": 1}))
    subprocess.run([sys.executable, "-m", "sshmr", "clean"], check=True)
    assert site.leftovers() == []


def test_no_gpu_is_shared_after_a_sweep_is_left_or_taken_up(make_site, tmp_path):
    site = make_site(1, {"slots": 4, "gpus": [0, 1]})

    def trial(n):
        mark = tmp_path / f"gpu{os.environ['CUDA_VISIBLE_DEVICES']}"
        mark.touch(exist_ok=False)
        while n < 2 and not (tmp_path / f"gate{n}").exists():
            time.sleep(0.02)
        time.sleep(0.3)
        mark.unlink()
        return n

    options = {"gpus": 1, "checkpoint": tmp_path / "kept", "detach": True}
    with sshmr.connect(cluster=site.inventory) as client, client.executor(gpus=1) as earlier:
        first = earlier.submit(trial, 0)  # so that the sweep's first runner gets the second GPU
        wait_for((tmp_path / "gpu0").exists, "item 0 to run")
        for count in 2, 6:
            night = client.map(trial, [*range(2, count + 1), 1], **options)
            assert [next(night) for _ in range(count - 1)] == list(range(2, count + 1))
            wait_for((tmp_path / "gpu1").exists, "item 1 to run")
            night.close()
            (tmp_path / "gate0").touch()
            assert first.result() == 0
        calls = [earlier.submit(trial, n) for n in range(2, 8)]
        threading.Timer(1.5, (tmp_path / "gate1").touch).start()
        assert [call.result() for call in calls] == list(range(2, 8))
        assert list(client.map(trial, [*range(2, 7), 1], **options)) == [*range(2, 7), 1]
    assert site.leftovers() == []


def test_a_lost_hosts_queue_moves_to_the_others(make_site, tmp_path):
    site = make_site(2)

    def trial(n):
        while os.environ["SSHMR_HOST"] == "node2" and not (tmp_path / "gate").exists():
            time.sleep(0.02)
        return n

    options = {"slots": 1, "checkpoint": tmp_path / "kept", "detach": True, "host_timeout": 1}
    sweep = sshmr.map(trial, range(8), cluster=site.inventory, **options)
    assert next(sweep) == 0
    site.cluster.servers[1].stop()
    with pytest.warns(UserWarning, match="without node2"):
        assert list(sweep) == list(range(1, 8))
    (tmp_path / "gate").touch()
    assert JobRecord.all()[0].status().unclean == ("node2",)
