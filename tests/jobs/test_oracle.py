"""One suite of jobs, over every transport, against the sequential oracle."""

import random

import pytest

from tests.support import oracle
from tests.support.site import EXAMPLES, real_data

AWK_MAPPER = """awk '{ for (i = 1; i <= NF; i++) print $i "\\t1" }'"""
AWK_REDUCER = """awk -F'\\t' '{ key = $1 "" } NR > 1 && key != last { print last "\\t" n; n = 0 }
    { last = key; n += $2 } END { if (NR) print last "\\t" n }'"""

WORD_COUNT = """
def mapper(path, line):
    for word in line.split():
        yield word, 1
def reducer(word, counts):
    yield word, sum(counts)
combiner = reducer
"""
FOLLOWERS = """
def mapper(path, line):
    words = line.split()
    for first, second in zip(words, words[1:]):
        yield (len(first), first), {"next": second}
def reducer(key, values):
    yield key[1], " ".join(sorted({value["next"] for value in values}))
"""


@pytest.fixture
def files(any_transport):
    rng = random.Random(1)
    words = [f"w{n}" for n in range(400)] + ["naïve", "日本"]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    made = {}
    for number in range(7):
        lines = (" ".join(rng.choices(words, weights, k=8)) for _ in range(rng.randrange(900)))
        made[f"{number}.txt"] = "".join(line + "\n" for line in lines)
        any_transport.put(number % 3, f"{number}.txt", made[f"{number}.txt"])
    return made


@pytest.mark.parametrize("source", [WORD_COUNT, FOLLOWERS], ids=["combined", "tuple-keys"])
def test_python_job(any_transport, files, source):
    outcome = any_transport.run(any_transport.write("job.py", source), "-i", "in")
    assert outcome.lines == [f"{k}\t{v}" for k, v in oracle.run_job_file(source, files)]


@pytest.mark.parametrize("combiner", [(), ("--combiner", AWK_REDUCER)], ids=["plain", "combined"])
def test_commands(any_transport, files, combiner):
    parts = ("--mapper", AWK_MAPPER, *combiner, "--reducer", AWK_REDUCER)
    outcome = any_transport.run("-i", "in", *parts)
    assert outcome.lines == oracle.run_commands(files, AWK_MAPPER, AWK_REDUCER)


def test_map_only_keeps_every_line(any_transport, files):
    outcome = any_transport.run("-i", "in", "--mapper", "tr a-z A-Z", "-n", "0")
    assert sorted(outcome.lines) == oracle.run_commands(files, "tr a-z A-Z", "cat")


def test_books_give_the_known_answer(any_transport):
    for number, book in enumerate(sorted(real_data("books").iterdir())):
        any_transport.put(number % 3, book.name, book.read_bytes())
    letters = """awk -F'[^A-Za-z]+' '{ for (i = 1; i <= NF; i++) if ($i != "") print $i "\\t1" }'"""
    by_awk = any_transport.run("-i", "in", "--mapper", letters, "--reducer", AWK_REDUCER)
    by_python = any_transport.run(EXAMPLES / "wordcount.py", "-i", "in")
    assert by_awk.stdout == by_python.stdout
    assert by_python.lines[:3] == ["A\t509", "ABOUT\t2", "ACT\t8"]
    assert len(by_python.table) == 22_107
    assert sum(map(int, by_python.table.values())) == 623_948

    routes = {transfer["route"] for transfer in any_transport.manifest()["transfers"]}
    if any_transport.cluster is None:
        assert routes == {"local"}
    elif "shuffle: direct" in any_transport.inventory.read_text():
        assert routes == {"local", "direct"}
        assert "by direct scp" in by_python.stderr
    else:
        assert routes == {"local", "relay"}
        assert "by relay" in by_python.stderr
