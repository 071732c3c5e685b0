"""Far more data than --memory. `python -m benchmarks.memory` does the same at full size."""

import random

import pytest

from sshmr.scheduler.messages import Won
from sshmr.store.record import JobRecord

MEMORY = 16 << 20


def peak(site):
    facts = JobRecord(site.record()).facts()
    return max(fact.report["peak_memory"] for fact in facts if isinstance(fact, Won))


@pytest.fixture
def allowance(local):
    local.run("--upload", "-", stdin=b"idle\n")
    return peak(local) + MEMORY


def test_a_sort_spills_and_merges_in_several_passes(local, allowance):
    rng = random.Random(4)
    lines = [rng.randbytes(30).hex().encode() + b"\n" for _ in range(1_200_000)]
    local.put(0, "a", b"".join(lines))
    for number in range(40):
        local.put(1, str(number), lines[number] * 2000)
    output = local.run("-i", "in", "--memory", MEMORY, "-n", 1, "--incremental").stdout
    assert output == b"".join(sorted(lines + lines[:40] * 2000))
    assert peak(local) < allowance


def test_one_key_may_have_more_values_than_fit(local, allowance):
    local.put(0, "a", "1\n")
    job = """
def mapper(path, line):
    for n in range(600_000):
        yield "key", f"{n:040}"
def reducer(key, values):
    yield key, sum(map(int, values))
"""
    outcome = local.run(local.write("job.py", job), "-i", "in", "--memory", MEMORY, "-n", 2)
    assert outcome.table == {"key": str(sum(range(600_000)))}
    assert peak(local) < allowance


def test_a_combiner_may_meet_more_keys_than_fit(local, allowance):
    local.put(0, "a", "".join(f"{n % 200_000:020}\t1\n" for n in range(400_000)))
    table = local.run("-i", "in", "--aggregate", "sum", "--memory", MEMORY, "--slots", 1).table
    assert (len(table), set(table.values())) == (200_000, {"2"})
    assert peak(local) < allowance


def test_counted_ones_and_the_mappers_own_garbage_stay_small(local, allowance):
    local.put(0, "a", "1\n")
    job = """
def mapper(path, line):
    for n in range(3000):
        cycle = [bytearray(b"x") * 10_000]
        cycle.append(cycle)
        yield from [("key", 1)] * 400
"""
    arguments = ("-i", "in", "--aggregate", "mean", "--memory", MEMORY)
    assert local.run(local.write("job.py", job), *arguments).table == {"key": "1"}
    assert peak(local) < allowance


def test_top_holds_a_huge_key_only_a_few_times(local, allowance):
    size = 20 << 20
    local.put(0, "a", b"k" * size + b"\t2\n" + b"k" * 5000 + b"\t2\nsmall\t1\n")
    lines = local.run("-i", "in", "--top", 2, "--memory", MEMORY).lines
    assert [(len(line), line[-3:]) for line in lines] == [(5002, "k\t2"), (size + 2, "k\t2")]
    assert peak(local) < allowance + 7 * size


def test_an_unclosed_quote_costs_no_more_than_the_longest_row(local, allowance):
    local.put(0, "a", 'key,text\n1,a\n2,b\n3,"open\n' + "4,some text\n" * 1_600_000)
    job = ("-i", "in", "--format", "csv", "--mapper", "wc -l", "--memory", "128M")
    assert local.run(*job, "--skip-bad").lines == ["1600002"]
    assert peak(local) < allowance + (96 << 20)


@pytest.mark.parametrize(("keys", "width"), [(7, 1), (3000, 400)])
def test_a_combiner_runs_early_when_values_are_many_or_large(local, keys, width):
    local.put(0, "a", "1\n")
    job = f"""
def mapper(path, line):
    for n in range(150_000):
        yield n % {keys}, (n, f"{{n:{width}}}")
def combiner(key, values):
    numbers, texts = zip(*values)
    yield key, (sum(numbers), max(texts))
def reducer(key, values):
    yield key, sum(number for number, _ in values)
"""
    table = local.run(local.write("job.py", job), "-i", "in", "--memory", MEMORY).table
    assert table == {str(key): str(sum(range(key, 150_000, keys))) for key in range(keys)}
