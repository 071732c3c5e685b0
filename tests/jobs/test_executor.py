"""One set of tests for ProcessPoolExecutor and sshmr's executor, and then what only sshmr does."""

import asyncio
import collections
import concurrent.futures as futures
import dataclasses
import json
import logging
import os
import pathlib
import subprocess
import sys
import uuid
import warnings

import numpy
import pytest

import sshmr
from tests.support import calls
from tests.support.site import wait_for


@pytest.fixture(params=["processes", "local", "hosts"])
def make_pool(request):
    """Each pool has three workers."""
    if request.param == "processes":
        yield lambda **options: futures.ProcessPoolExecutor(3, **options)
    elif request.param == "local":
        yield lambda **options: sshmr.Executor(slots=3, **options)
    else:
        site = request.getfixturevalue("apart")
        with sshmr.connect(cluster=site.inventory, slots=1) as client:
            yield client.executor
        assert site.leftovers() == []


def test_results_exceptions_and_waiting(make_pool):
    with make_pool() as pool:
        assert isinstance(pool, futures.Executor)
        assert pool.submit(int, "11", base=2).result() == 3
        assert list(pool.map(pow, range(500), [2] * 400, chunksize=7)) == [
            n * n for n in range(400)
        ]
        for function, argument in (calls.look_up, "k"), (json.loads, "{"), (open, "/no/such"):
            with pytest.raises(Exception) as expected:
                function(argument)
            error = pool.submit(function, argument).exception()
            assert (type(error), str(error)) == (expected.type, str(expected.value))
        assert pool.submit(pathlib.Path("/dev/full").write_text, "x").exception().errno == 28
        error = pool.submit(calls.fail_in_its_own_way).exception()
        assert (type(error), error.args) == (calls.OwnError, (7,))
        assert "in fail_in_its_own_way" in str(error.__cause__)
        assert pool.submit(len, [(n for n in ())]).exception() is not None
        called, some = [], [pool.submit(abs, -n) for n in range(9)]
        some[0].add_done_callback(lambda future: called.append(future.result()))
        assert sorted(future.result() for future in futures.as_completed(some)) == list(range(9))

        async def in_asyncio():
            return await asyncio.get_running_loop().run_in_executor(pool, abs, -4)

        assert asyncio.run(in_asyncio()) == 4
        last = pool.submit(abs, -5)
    assert last.done() and called == [0]
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_cancelling(make_pool, tmp_path):
    pool, gate = make_pool(), tmp_path / "gate"
    waiting = [pool.submit(calls.wait_for_file, str(gate), n) for n in range(20)]
    wait_for(lambda: all(future.running() for future in waiting[:3]), "three calls to run")
    assert not waiting[0].cancel() and waiting[10].cancel()
    with pytest.raises(futures.TimeoutError):
        waiting[0].result(0.01)
    pool.shutdown(wait=False, cancel_futures=True)
    wait_for(waiting[-1].cancelled, "the rest to be cancelled")
    gate.touch()
    assert not futures.wait(waiting[:3]).not_done
    pool.shutdown()
    assert {int(path.name[4:]) for path in tmp_path.glob("ran-*")} <= set(range(9))


def test_max_workers_bounds_the_calls_that_run_at_once(apart, tmp_path):
    def alone(number):
        os.mkdir(tmp_path / "busy")  # which fails if another call is here
        with open(tmp_path / "order", "a") as order:
            subprocess.run(["echo", str(number)], stdout=order, check=True)
        os.rmdir(tmp_path / "busy")

    with sshmr.Executor(1, cluster=apart.inventory) as pool:
        waiting = [pool.submit(alone, n) for n in range(30)]
        waiting += [pool.submit(lambda n: alone(n), n) for n in range(30, 60)]  # in a second job
    assert [future.exception() for future in waiting] == [None] * 60
    assert (tmp_path / "order").read_text().split() == list(map(str, range(60)))

    with sshmr.connect(slots=3) as client, client.executor(max_workers=2) as pool:
        first = pool.submit(calls.wait_for_file, str(gate := tmp_path / "gate"), 7)
        pool.submit(lambda: gate.touch())
        assert first.result(60) == 7
        with pytest.raises(ValueError, match="greater than 0"):
            client.executor(0)


def test_an_initializer(make_pool):
    with make_pool(initializer=calls.initialize, initargs=(5,)) as pool:
        assert list(pool.map(calls.state, range(30))) == [[5, "set", "/usr"]] * 30
    with make_pool(initializer=calls.look_up, initargs=("k",)) as pool:
        assert isinstance(pool.submit(abs, 1).exception(), futures.BrokenExecutor)
        with pytest.raises(futures.BrokenExecutor):
            pool.submit(abs, 1)


def test_a_crash_or_a_lost_host_fails_at_most_one_call(apart, tmp_path):
    gate = tmp_path / "gate"
    with sshmr.Executor(cluster=apart.inventory, host_timeout=1) as pool:
        waiting = [pool.submit(calls.wait_for_file, str(gate), n) for n in range(3)]
        assert "exited with status 3" in str(pool.submit(os._exit, 3).exception())
        apart.cluster.servers[0].stop()
        gate.touch()
        assert [future.result() for future in waiting] == list(range(3))
        assert pool.submit(lambda: 6).result() == 6


def test_arrays_keep_their_order_and_results_what_they_share(tmp_path):
    by_columns = numpy.asfortranarray(numpy.arange(6).reshape(2, 3))
    with sshmr.Executor(slots=1) as pool:
        copy = pool.submit(numpy.copy, by_columns).result()
        assert copy.flags.fnc and (copy == by_columns).all()
        first, second = pool.submit(lambda: [[]] * 2).result()
        assert first is second
        shared = numpy.memmap(tmp_path / "shared", mode="w+", shape=4)
        assert "memmap" in str(pool.submit(len, shared).exception())


def test_views_in_the_code_stay_views():
    grid, days = numpy.arange(6).reshape(2, 3), numpy.zeros(2, "M8[D]")
    columns = numpy.zeros((2, 2), order="F")
    row, backwards, last, top = grid[1], grid[::-1, 0], days[1:], columns[0]

    def write_and_read(_):
        grid[1, 0], days[1], columns[0, 1] = 9, 5, 3
        return [view.astype(int).tolist() for view in (row, backwards, last, top)]

    assert next(sshmr.map(write_and_read, [0])) == [[9, 4, 5], [9, 0], [5], [0, 3]]


@dataclasses.dataclass(frozen=True)
class Pair:
    first: list
    second: tuple


def test_trusted_results_keep_what_their_parts_share():
    def tied(_):
        return Pair(weights := [0], ({"again": weights},))

    with sshmr.Executor(slots=1) as pool:
        for pair in pool.submit(tied, 0).result(), *sshmr.map(tied, [0]):
            assert pair.first is pair.second[0]["again"]


def test_even_one_call_is_warned_of_its_discarded_files():
    with pytest.warns(UserWarning, match="'made' were discarded"), sshmr.Executor(slots=1) as pool:
        pool.submit(os.mkdir, "made").result()


SCRIPT = """
import dataclasses, sshmr
class Model:
    def __init__(self, k): self.k = k
def fit(x): return Model(x * K + len(LOADED))
def load(): LOADED.append(1)
LOADED = []
pool = sshmr.Executor(cluster=%r, trusted=True, initializer=load)
for K in (2, 3):
    model = pool.submit(fit, 10).result()
    print(type(model) is Model, model.k)
print(pool.submit(lambda: fit).result() is fit)
pool.submit(fit, 1).add_done_callback(lambda future: print("at exit", future.result().k))
"""


def test_a_script_gets_its_own_classes_and_latest_values(apart):
    script = apart.write("script.py", SCRIPT % str(apart.inventory))
    output = subprocess.check_output([sys.executable, script], cwd=apart.folder, env=apart.env)
    assert output.decode().splitlines() == ["True 21", "True 31", "True", "at exit 4"]
    assert apart.leftovers() == []


def test_without_trust_a_host_cannot_run_code_here(apart, tmp_path):
    mark, runs = tmp_path / "unpickled", tmp_path / "runs"
    everyday = [pathlib.Path("a/b"), uuid.UUID(int=5), range(1, 9, 2)]
    everyday += [collections.defaultdict(list, a=[1]), OSError(2, "gone", "a.txt")]
    with sshmr.connect(cluster=apart.inventory) as client, client.executor() as pool:
        assert repr(pool.submit(list, everyday).result()) == repr(everyday)
        for function in (calls.return_a_trap, calls.raise_a_trap):
            error = pool.submit(function, (str(mark), str(runs))).exception()
            assert isinstance(error, sshmr.ItemFailed) and "trusted=True" in str(error)
        sweep = calls.return_a_trap, [(str(mark), str(runs))]
        with pytest.raises(sshmr.ItemFailed, match="trusted=True"):
            list(client.map(*sweep, checkpoint=tmp_path / "kept"))
        assert not mark.exists()
        before = runs.read_text()
        list(client.map(*sweep, checkpoint=tmp_path / "kept", trusted=True))
    assert mark.exists() and runs.read_text() == before


def test_large_arguments_and_files_cross_once(make_apart, tmp_path, monkeypatch):
    from sshmr.transport.link import Link

    site, sent, send = make_apart(1), [], Link.send
    matrix, words = numpy.random.default_rng(0).random(500_000), list(map(str, range(300_000)))
    (file := tmp_path / "big.bin").write_bytes(bytes(3 << 20))
    monkeypatch.setattr(
        Link, "send", lambda link, f: (sent.append(len(repr(f.body))), send(link, f))
    )
    with sshmr.connect(cluster=site.inventory, file=str(file), packages=["numpy"]) as client:
        for first in (1.0, 1.0, 1.0, 2.0):
            matrix[0], sent[:] = first, []
            with client.executor() as pool:
                results = pool.map(
                    lambda n, m, w: m[0] + n + len(w), range(9), [matrix] * 9, [words] * 9
                )
                assert list(results) == [first + n + 300_000 for n in range(9)]
                assert pool.submit(os.path.getsize, "big.bin").result() == 3 << 20
            sizes = [*locals().get("sizes", []), sum(sent)]
    assert sizes[1] < 2 << 20 and sizes[2] < 2 << 20 < sizes[3]


def test_output_is_seen(apart, capsys, monkeypatch, caplog):
    monkeypatch.setenv("XDG_STATE_HOME", apart.env["XDG_STATE_HOME"])
    caplog.set_level(logging.INFO)

    def talk(n):
        print(f"item {n}\x1b[2J")
        logging.getLogger("app").info("logged")
        warnings.warn("warned", stacklevel=1)
        for line in range(200_000 * (n == 2)):
            print(line)
        return 1 / (n - 1)

    results = list(
        sshmr.map(talk, range(3), cluster=apart.inventory, hosts="node2", errors="return")
    )
    assert "item 1" in str(results[1]) and "item 0" not in str(results[1])
    assert isinstance(results[1].__cause__, ZeroDivisionError)
    shown = capsys.readouterr().err
    for text in ("node2: item 0\\x1b[2J\n", "node2: INFO:app:logged\n", "warned", "lines left out"):
        assert text in shown
    assert shown.count("\n") < 190_000
    assert b"item 0" in apart.sshmr("logs").stdout


@pytest.mark.filterwarnings("default")
def test_scikit_learn(make_apart):
    import joblib
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV, cross_validate

    site, (x, y) = make_apart(2), make_classification(200, random_state=0)

    def study(between=lambda: None):
        search = GridSearchCV(LogisticRegression(), {"C": [0.01, 0.1, 1]}, n_jobs=-1).fit(x, y)
        folds = cross_validate(LogisticRegression(), x, y, return_estimator=True, n_jobs=-1)
        between()
        forest = RandomForestClassifier(8, random_state=0, n_jobs=-1).fit(x, y)
        found = search.cv_results_["mean_test_score"], folds["estimator"][2].coef_
        return [values.round(9).tolist() for values in (*found, forest.predict_proba(x))]

    with joblib.parallel_config("sequential"):
        expected = study()
    options = {"packages": ["scikit-learn"], "trusted": True, "slots": 1, "host_timeout": 1}
    with (
        sshmr.connect(cluster=site.inventory, **options) as client,
        joblib.parallel_config(backend=client.joblib(), n_jobs=-1),
    ):
        hosts = joblib.Parallel()(joblib.delayed(os.getenv)("SSHMR_HOST") for _ in range(9))
        assert set(hosts) <= {"node1", "node2"}
        with pytest.raises(KeyError):
            joblib.Parallel()(joblib.delayed(calls.look_up)(n) for n in range(9))
        assert study(site.cluster.servers[0].stop) == expected
