"""sshmr.map and sshmr.once, on this machine and on real sshd."""

import collections
import dataclasses
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy
import pytest

import sshmr
from tests.support.site import wait_for


@pytest.fixture
def ssh(apart):
    return apart


@pytest.fixture
def where(site, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(site.scratch))
    yield {"cluster": site.inventory} if site.cluster else {"slots": 6}
    assert site.leftovers() == []


class Log:
    """Where a function notes each of its calls. The hosts share this machine's disk."""

    def __init__(self, folder):
        self.path = str(folder / "calls")

    def __call__(self, item):
        with open(self.path, "a") as file:
            file.write(f"{item}\n")

    def take(self):
        with open(self.path, "a+") as file:
            file.seek(0)
            lines = file.read().split()
            file.truncate(0)
        return lines


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


def await_file(path):
    deadline = time.monotonic() + 60
    while not os.path.exists(path):
        if time.monotonic() > deadline:  # an assert would need pytest on the hosts
            raise TimeoutError(path)
        time.sleep(0.01)


def test_results_come_in_order_or_with_their_items(where):
    with sshmr.connect(**where) as client:
        assert list(client.map(lambda n: n * n, range(200_000))) == [n * n for n in range(200_000)]
        items = [{"n": n} for n in range(50)]
        pairs = list(client.map(lambda d: (d["n"], b"\n\t"), iter(items), ordered=False))
        assert sorted(result for _, result in pairs) == [(n, b"\n\t") for n in range(50)]
        assert all(item is items[result[0]] for item, result in pairs)
        assert list(client.map(len, [])) == []
        large = [os.urandom(3 << 20) for _ in range(2)]
        assert list(client.map(lambda data: data[::-1], large)) == [data[::-1] for data in large]


def test_short_items_share_tasks():
    tasks = set(sshmr.map(lambda _: os.environ["TMPDIR"], range(50_000), slots=2))
    assert 2 <= len(tasks) < 500


def test_slow_items_among_quick_ones_get_a_slot_each(where, tmp_path):
    """The last six can only end together, so they must leave the batch that they began in."""

    def meet(n):
        if n >= 3000:
            (tmp_path / f"met{n}").touch()
            for other in range(3000, 3006):
                await_file(tmp_path / f"met{other}")
        return n

    assert list(sshmr.map(meet, range(3006), **where)) == list(range(3006))


def test_results_arrive_while_others_run_and_leaving_ends_those(site, where, tmp_path):
    results = sshmr.map(lambda n: n < 40 or await_file(tmp_path / "never"), range(99), **where)
    assert [next(results) for _ in range(40)] == [True] * 40
    del results
    assert site.leftovers() == []
    assert not [thread for thread in threading.enumerate() if thread.name == "sshmr-loop"]


def test_a_client_outlives_a_sweep_that_was_left_and_not_the_reverse(tmp_path):
    with sshmr.connect(slots=2) as client:
        for _ in client.map(lambda n: n == 0 or time.sleep(60), range(9)):
            break
        assert list(client.map(abs, [-1])) == [1]
        unfinished = client.map(lambda n: n == 0 or time.sleep(60), range(9))
        next(unfinished)
    with pytest.raises(sshmr.UsageError, match="closed"):
        list(unfinished)


def fragile(n):
    if n == 700:
        os.kill(os.getpid(), signal.SIGKILL)
    if n == 800:
        sys.exit(3)
    return threading.Lock() if n == 900 else 1 / (n - 600)


def test_a_failure_names_its_item_and_costs_no_other(where):
    items = [*range(1000), (n for n in ())]
    outcomes = list(sshmr.map(fragile, items, errors="return", **where))
    failed = {o.position: o for o in outcomes if isinstance(o, sshmr.ItemFailed)}
    assert list(failed) == [600, 700, 800, 900, 1000]
    assert all(o == 1 / (n - 600) for n, o in enumerate(outcomes) if n not in failed)
    assert failed[600].item == 600 and "1 / (n - 600)" in failed[600].traceback
    assert "signal 9" in str(failed[700])
    assert "SystemExit: 3" in str(failed[800])
    assert "lock" in str(failed[900])
    assert "cannot be sent" in str(failed[1000])

    seen = []
    with pytest.raises(sshmr.ItemFailed, match=r"the item 600 failed on .*ZeroDivisionError"):
        seen.extend(sshmr.map(fragile, range(1000), **where))
    assert len(seen) == 600


def test_an_exception_is_retried_only_on_request_and_a_stall_only_with_a_timeout(log):
    def fail(n):
        log(n)
        return 1 / n

    for options, attempts in ({}, 1), ({"retries": 3}, 4):
        outcomes = list(sshmr.map(fail, [1, 0, 2], errors="return", **options))
        assert outcomes[::2] == [1, 0.5] and outcomes[1].item == 0
        assert sorted(log.take()) == ["0"] * attempts + ["1", "2"]
    stalled, _ = sshmr.map(time.sleep, [60, 0], errors="return", task_timeout=1, retries=0)
    assert "no progress" in str(stalled)


def test_a_sweep_survives_a_lost_connection(ssh, tmp_path):
    def wait(n):
        if n % 10 == 9:
            await_file(tmp_path / "go")
        return n

    results = sshmr.map(wait, range(100), cluster=ssh.inventory)
    first = [next(results) for _ in range(9)]
    for pid in ssh.processes(ssh.cluster.servers[0]):
        os.kill(pid, signal.SIGKILL)
    (tmp_path / "go").touch()
    assert [*first, *results] == list(range(100))


def test_options(tmp_path):
    (tmp_path / "side").write_text("text")
    look = lambda _: (os.environ["NAME"], os.path.getsize("side"))  # noqa: E731
    assert list(sshmr.map(look, [0], env={"NAME": "a"}, file=tmp_path / "side")) == [("a", 4)]
    for wrong in ({"reducers": 2}, {"errors": "ignore"}, {"slots": 0}):
        with pytest.raises(sshmr.UsageError):
            sshmr.map(abs, [1], **wrong)


def test_files_that_the_function_writes_are_not_lost_in_silence():
    def write(folder):
        Path(os.environ.get(folder, "."), "plot.png").touch()

    with pytest.raises(sshmr.JobFailed, match="return their bytes"):
        next(sshmr.map(write, ["SSHMR_OUTPUT_DIR"]))
    with pytest.warns(UserWarning, match=r"plot\.png"):
        list(sshmr.map(write, ["here"]))


def test_a_checkpoint_tells_apart_items_that_are_merely_equal(tmp_path):
    items = [1, 1.0, True, "1", b"1", (1,), [1], {1: 1}, {1}, [[1]], 0.0, -0.0, numpy.float32(1)]
    with sshmr.connect(slots=1) as client:
        for item in items:
            assert list(client.map(repr, [item], checkpoint=tmp_path)) == [repr(item)]
    changing = [[1], [2]]
    results = sshmr.map(lambda item: item[0], changing, checkpoint=tmp_path, slots=1)
    next(results)
    changing[1][0] = 3
    list(results)
    assert list(sshmr.map(lambda item: item[0], [[1], [2]], checkpoint=tmp_path)) == [1, 2]


@dataclasses.dataclass
class Setting:
    rate: int


Other = collections.namedtuple("Other", "rate")


def test_a_checkpoint_answers_only_for_the_same_function_and_item(tmp_path, log):
    def sweep(items, factor=2, **options):
        def scale(item):
            log(item.rate)
            return type(item)(factor * item.rate)

        results = list(sshmr.map(scale, items, checkpoint=tmp_path / "kept", **options))
        assert results == [type(item)(factor * item.rate) for item in items]
        assert list(map(type, results)) == list(map(type, items))
        return sorted(map(int, log.take()))

    assert sweep([Setting(1), Other(2), Setting(1)]) == [1, 1, 2]
    assert sweep([Other(2), Setting(1), Setting(1)]) == []
    assert sweep([Setting(3), Other(1), *[Setting(1)] * 3]) == [1, 1, 3]
    assert sweep([Setting(1)], factor=3) == [1]
    assert sweep([Setting(1)], env={"A": "b"}) == [1]
    for path in (tmp_path / "kept").iterdir():
        path.write_bytes(path.read_bytes()[:-2])
    assert sweep([Setting(1)], factor=3) == [1]


def stored(checkpoint):
    contents = [path.read_bytes() for path in checkpoint.glob("*")]
    return sum(content.count(b"\n") - content.count(b"\tcode\t") for content in contents)


def test_a_failure_loses_no_result_that_was_waiting_for_its_turn(tmp_path):
    kept, mended = tmp_path / "kept", tmp_path / "mended"

    def first_fails_last(n):
        with open(tmp_path / "calls", "a") as calls:
            print(n, file=calls)
        while n == 0 and stored(kept) < 499:
            time.sleep(0.01)
        return n or mended.stat().st_size

    with pytest.raises(sshmr.ItemFailed):
        next(sshmr.map(first_fails_last, range(500), checkpoint=kept, slots=2))
    mended.touch()
    assert list(sshmr.map(first_fails_last, range(500), checkpoint=kept)) == list(range(500))
    assert sorted(map(int, Log(tmp_path).take())) == [0, *range(500)]


SWEEP = """
import sys, time, sshmr
def square(n):
    with open(sys_log, "a") as file:
        file.write(f"{n}\\n")
    time.sleep(0.02)
    return n * n
sys_log = sys.argv[1]
for result in sshmr.map(square, range(300), cluster=sys.argv[2], checkpoint="kept", progress=True):
    print(result, flush=True)
"""


def test_a_sweep_killed_at_random_redoes_only_what_was_running(ssh, log):
    command = [sys.executable, ssh.write("sweep.py", SWEEP), log.path, ssh.inventory]
    rng = random.Random(14)
    signals = [signal.SIGKILL, signal.SIGINT, signal.SIGKILL]
    seen = set()
    for number, lines in zip(signals, sorted(rng.sample(range(1, 250), 3)), strict=True):
        with subprocess.Popen(command, cwd=ssh.folder, env=ssh.env, stdout=-1, stderr=-1) as run:
            printed = {round(int(run.stdout.readline()) ** 0.5) for _ in range(lines)}
            run.send_signal(number)
            run.wait()
        wait_for(lambda: not ssh.processes() and not ssh.leftovers(), "the hosts to be left")
        begun = list(map(int, log.take()))
        assert seen.isdisjoint(begun) and len(begun) == len(set(begun))
        seen |= printed
    kept = stored(ssh.folder / "kept")
    last = subprocess.run(command, cwd=ssh.folder, env=ssh.env, capture_output=True, text=True)
    assert list(map(int, last.stdout.split())) == [n * n for n in range(300)]
    assert len(log.take()) == 300 - kept
    assert "300/300" in last.stderr


def test_a_script_may_end_with_results_unread(local):
    code = "import sshmr, time; results = sshmr.map(time.sleep, [0, 60]); print(next(results))"
    done = subprocess.run([sys.executable, "-c", code], env=local.env, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"None\n", b"")
    assert local.leftovers() == []


ONCE = """
import dataclasses, os, sshmr
@dataclasses.dataclass
class Model:
    pid: int
@sshmr.once
def model():
    open(os.environ["LOG"], "a").write("loaded\\n")
    return Model(os.getpid())
def mapper(path, line):
    yield os.environ["mapreduce_task_id"], model()
def reducer(task, models):
    yield task, all(isinstance(each, Model) for each in [model(), *models])
"""


def test_once_in_a_job_file(site, log):
    for n in range(12):
        site.put(0, f"file{n}", "x\n")
    site.write("job.py", ONCE)
    table = site.run("job.py", "-i", "in", "--slots", 1, "--env", f"LOG={log.path}").table
    assert len(table) > 1 and set(table.values()) == {"true"}
    assert 1 <= len(log.take()) <= len(site.work_dirs())


def test_once_leaves_a_seeded_job_repeatable():
    def draws(load):
        rng = random.Random(1)
        return sshmr.map_reduce(range(40), lambda k, _: [(k, load() + rng.random())], slots=1)

    assert draws(sshmr.once(lambda: 0)) == draws(lambda: 0)


def test_once_in_the_library(log):
    def loader(name):
        return sshmr.once(lambda: log(name) or name)

    first, second = loader("a"), loader("b")
    assert first() == first() == "a" and log.take() == ["a"]
    with sshmr.connect(slots=2) as client:
        pairs = client.map_reduce(range(40), lambda k, _: [(k, first() + second())])
        assert {value for _, value in pairs} == {"ab"}
        assert max(collections.Counter(log.take()).values()) <= 2
        assert set(client.map(lambda _: time.sleep(0.05) or second(), range(20))) == {"b"}
        assert log.take() in (["b"], ["b", "b"])
    with pytest.raises(TypeError, match="without arguments"):
        sshmr.once(lambda path: path)
