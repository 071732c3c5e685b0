import asyncio
import collections
import dataclasses
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import sshmr
from tests.support.pythons import oldest_and_newest
from tests.support.site import EXAMPLES

Point = collections.namedtuple("Point", "x y")


@pytest.fixture
def ssh(apart):
    return apart


def words(name, text):
    for word in text.split():
        yield word, 1


def total(key, counts):
    yield key, sum(counts)


def test_map_reduce_returns_pairs_in_key_order_and_prints_nothing(capfd):
    pairs = sshmr.map_reduce({"a.txt": "to be or not to be"}, words, total, combiner=total)
    assert pairs == [("be", 2), ("not", 1), ("or", 1), ("to", 2)]
    assert sshmr.map_reduce([], words, total) == []
    assert capfd.readouterr() == ("", "")


def test_an_iterable_is_keyed_by_position_and_spread_over_the_cores():
    numbers = (n * n for n in range(5000))
    pairs = sshmr.map_reduce(
        numbers,
        lambda position, square: [(position % 2, square), ("pid", os.getpid())],
        lambda key, values: [(key, len(set(values)) if key == "pid" else sum(values))],
    )
    assert pairs[:2] == [(rest, sum(n * n for n in range(rest, 5000, 2))) for rest in (0, 1)]
    assert pairs[2][1] > 1


def test_equal_keys_meet_and_values_keep_their_types():
    def mapper(position, key):
        reused = []
        for value in (Point(1, (2,)), {1: b"\n"}):
            reused[:] = [value]
            yield key, reused

    def reducer(key, values):
        yield key, list(values)

    (none, _), (one, values), (text, _) = sshmr.map_reduce(
        [1, 1.0, True, "1", None], mapper, reducer
    )
    assert (none, one, text) == (None, 1, "1")
    assert values == [[Point(1, (2,))]] * 3 + [[{1: b"\n"}]] * 3
    assert values[0][0].y == (2,)


@pytest.mark.parametrize("how", ["script", "repl"])
def test_closures_work_without_a_main_guard(tmp_path, how):
    source = """import sshmr
factor = 10
print(sshmr.map_reduce("abca", lambda i, c: [(c, factor)], lambda c, ns: [(c, sum(ns))]))
"""
    (script := tmp_path / "script.py").write_text(source)
    command = [sys.executable, script if how == "script" else "-i"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.stdout == "[('a', 20), ('b', 10), ('c', 10)]\n", done.stderr


def test_it_runs_inside_an_event_loop_as_in_a_notebook():
    async def cell():
        return sshmr.map_reduce(["a a"], words, total)

    assert asyncio.run(cell()) == [("a", 2)]


def test_closures_reach_hosts_with_any_python_or_are_refused_with_the_reason(ssh):
    oldest, newest = oldest_and_newest()
    ssh.configure({"node2": {"python": oldest}, "node3": {"python": newest}})
    pairs = sshmr.map_reduce(
        ["a b", "b"] * 20,
        lambda position, text: [(word, Point(1, sys.version_info[1])) for word in text.split()],
        lambda word, points: [(word, sum(point.x for point in points))],
        cluster=ssh.inventory,
    )
    assert pairs == [("a", 20), ("b", 40)]
    with pytest.raises(sshmr.UsageError, match=r"cannot run under Python 3\.\d+, because its sou"):
        sshmr.map_reduce(["a"], eval("lambda k, v: []"), cluster=ssh.inventory)
    assert ssh.leftovers() == []
    with pytest.raises(sshmr.JobFailed, match=r"\[\(1 / n, n\)\]"):
        sshmr.map_reduce([0], lambda position, n: [(1 / n, n)], cluster=ssh.inventory)


def test_run_takes_job_files_commands_and_steps(tmp_path):
    (text := tmp_path / "a.txt").write_text("b a b\n")
    written = sshmr.run(EXAMPLES / "wordcount.py", input=text, output=tmp_path / "out", reducers=1)
    assert (written.output / "part-00000").read_text() == "a\t1\nb\t2\n"
    assert (written.complete, written.pairs) == (True, None)
    assert sshmr.run(input=text, mapper="tr ' ' '\\n'", aggregate="count", top=1).pairs == [
        ("b", 2)
    ]
    counting = sshmr.Step(lambda path, line: sshmr.count("lines"))
    assert sshmr.run([counting], input=[text]).counters == {"lines": 1}


def test_errors_are_sshmrs_own():
    with pytest.raises(sshmr.JobFailed, match="ZeroDivisionError") as failure:
        sshmr.map_reduce([0], lambda position, n: [(1 / n, n)])
    assert "sshmr logs" not in str(failure.value)  # its record is gone
    lock = threading.Lock()
    with pytest.raises(sshmr.UsageError, match="cannot be sent"):
        sshmr.map_reduce([0], lambda position, n: [(lock, n)])
    with pytest.raises(sshmr.UsageError, match="slots"):
        sshmr.run(input="a", slots="many")


@pytest.mark.parametrize(
    ("call", "fix"),
    [
        (lambda: sshmr.map_reduce(words, total, ["a"]), "the data comes first"),
        (lambda: sshmr.map_reduce(["a"], words, cluster=["127.0.0.1:1"]), "as hosts="),
        (lambda: sshmr.run(words, input="a"), "as mapper= and reducer="),
        (lambda: sshmr.run(mapper=words, input=[("a", "b")]), "map_reduce takes data"),
        (lambda: sshmr.run(input="a", output_format="jsonl"), "needs output="),
    ],
)
def test_a_wrong_call_is_refused_with_its_fix(call, fix):
    with pytest.raises(sshmr.UsageError, match=fix):
        call()


def test_a_tilde_and_a_dash_mean_what_they_do_in_a_shell(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("b\n")
    assert sshmr.run(input="a", mapper=words, output="-", file=None).pairs == [("b", 1)]
    sshmr.run(input="a", output="~/out", reducers=0)
    assert (home / "out" / "part-00000").read_text() == "b\n"


def test_classes_of_one_name_are_told_apart():
    def swapped(fields):
        point = collections.namedtuple("Point", fields)
        return sshmr.map_reduce([0], lambda k, v: [(0, point(x=1, y=2)), (1, Point(x=1, y=2))])

    for fields in "x y", "y x":
        (_, local), (_, top) = swapped(fields)
        assert (local._fields, local.x, type(top), top.x) == (tuple(fields.split()), 1, Point, 1)


def test_a_class_of_the_data_reaches_the_reducers_and_comes_back():
    @dataclasses.dataclass
    class TaskSplit:
        value: int

    data = [TaskSplit(1), TaskSplit(2)]
    assert sshmr.map_reduce(data) == list(enumerate(data))
    assert sshmr.map_reduce(data, lambda k, v: [(k, TaskSplit(v.value))]) == list(enumerate(data))


def test_a_result_of_a_class_that_the_caller_lacks_fails_the_job(tmp_path):
    (tmp_path / "in").write_text("a\n")
    (job := tmp_path / "job.py").write_text(
        "import enum\nKind = enum.Enum('Kind', 'A')\ndef mapper(k, v): yield v, Kind.A"
    )
    with pytest.raises(sshmr.JobFailed, match="Kind, which is not loaded"):
        sshmr.run(job, input=tmp_path / "in")


def test_files_that_a_task_leaves_are_not_discarded_in_silence():
    with pytest.warns(UserWarning, match="discarded: .*out.txt"):
        sshmr.map_reduce([1], lambda key, _: [(key, Path("out.txt").touch())])


def test_a_query_with_an_output_folder_does_not_pass_for_an_empty_one(tmp_path):
    (lines := tmp_path / "lines").write_text("a\n")
    table = sshmr.sql(f"from read_lines('{lines}')", output=tmp_path / "out")
    with pytest.raises(sshmr.UsageError, match="in the output folder"):
        list(table)
