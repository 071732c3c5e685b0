"""A Python job computes what the caller wrote."""

import math
import random
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import sshmr
from tests.support.pythons import oldest_and_newest


def script(tmp_path, source, name="script.py"):
    (path := tmp_path / name).write_text(source)
    done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


LATE = "yield k, 1; yield k, 2; yield {}"
NO_PAIRS = {
    "shuffled": (f"def mapper(k, v): {LATE}", "'US'", ()),
    "written": (f"def mapper(k, v): {LATE}", "{'a': 1, 'b': 2}", ("-n", 0)),
    "aggregated": (f"def mapper(k, v): {LATE}", "{1, 2}", ("--aggregate", "sum")),
    "ranked": (f"def mapper(k, v): {LATE}", "(1, 2, 3)", ("-n", 0, "--top", 1)),
    "piped": (f"def mapper(k, v): {LATE}", "b'US'", ("--reducer", "cat")),
    "combined": (f"def combiner(k, v): {LATE}", "'a1'", ()),
    "mapped again": (
        f"import sshmr\ndef f(k, v): {LATE}\n"
        "steps = [sshmr.Step(reducer=f), sshmr.Step(lambda k, v: [(k, v)])]",
        "'US'",
        (),
    ),
}


@pytest.mark.parametrize(("source", "item", "options"), NO_PAIRS.values(), ids=NO_PAIRS)
def test_every_yield_must_be_a_pair(local, source, item, options):
    local.put(0, "a", "a\n")
    job = local.write("job.py", source.format(item))
    assert (
        f"gave {item}, which is not a pair" in local.run(job, "-i", "in", *options, status=1).stderr
    )


def test_a_second_pass_fails_a_reducer_or_a_combiner(local):
    local.put(0, "a", "a\t2\n")
    for part in ("reducer", "combiner"):
        job = local.write("job.py", f"def {part}(k, v):\n yield k, (max(v), [*v])")
        error = local.run(job, "-i", "in", status=1).stderr
        assert "can be read once" in error
        assert "job.py, line 2" in error


def test_captured_generators_differ_between_tasks_and_calls_and_repeat_from_a_seed():
    def draws(generators):
        def mapper(position, _):
            for name, generator in generators.items():
                yield name, getattr(generator, "random", generator)()

        sets = sshmr.map_reduce(range(200), mapper, lambda name, numbers: [(name, set(numbers))])
        assert {name: len(numbers) for name, numbers in sets} == dict.fromkeys(generators, 200)
        return dict(sets)

    def seeded():
        return {
            "Random": random.Random(1),
            "method": random.Random(1).random,
            "Generator": np.random.default_rng(1),
            "its method": np.random.Generator(np.random.Philox(1)).normal,
            "RandomState": np.random.RandomState(1),
        }

    shared = {"random": random.random, "rand": np.random.rand, "system": random.SystemRandom()}
    first = draws((generators := seeded()) | shared)
    assert all(numbers.isdisjoint(first[name]) for name, numbers in draws(generators).items())
    assert draws(seeded()).items() <= first.items()


def test_generators_in_the_data_and_seeds_in_a_function_are_left_alone():
    seed, draw = random.seed, random.random
    pairs = sshmr.map_reduce(
        [np.random.default_rng(n) for n in range(3)],
        lambda n, rng: [(n, (rng.random(), seed(n) or draw()))],
    )
    assert pairs == [
        (n, (np.random.default_rng(n).random(), random.Random(n).random())) for n in range(3)
    ]


def test_a_job_files_generators_differ_between_tasks(local):
    for host in range(4):
        local.put(host, "a", "a\n")
    local.write("noise.py", "import random\nrng = random.Random(3)")
    source = """import random, noise
random.seed(1)
rng = random.Random(2)
def mapper(path, line): return [(source.random(), 1) for source in (random, rng, noise.rng)]"""
    job = (local.write("job.py", source), "-i", "in", "--file", "noise.py")
    first, second = (local.run(*job).table for _ in range(2))
    assert len(first) == 12
    assert first == second
    local.run(*job, "--incremental")
    local.put(0, "0", "a\n")  # which becomes the first task
    assert len(local.run(*job, "--incremental").table) == 15


def test_a_changed_mapper_is_never_answered_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (folder := tmp_path / "r-packages").mkdir()
    (folder / "a").write_text("a\n")
    source = """import sshmr, logic
result = sshmr.run(input="a", mapper=logic.mapper, incremental=True)
print(result.pairs)"""
    for number in (1, 22):
        (folder / "logic.py").write_text(f"def mapper(k, v): yield v, {number}")
        assert script(folder, source) == f"[('a', {number})]\n"


def test_an_iterator_may_reuse_its_items():
    def reusing():
        flat, nested = {}, [[]]
        for n in range(600):
            flat["n"], nested[0][:] = n, [n]
            yield flat if n % 3 else nested

    assert [v for _, v in sshmr.map_reduce(reusing())] == [
        {"n": n} if n % 3 else [[n]] for n in range(600)
    ]


def test_a_frame_is_its_rows_as_data_and_itself_as_a_value(local):
    frame = pd.DataFrame({"city": ["a", "b", "a"], "n": [1, 2, 3]})
    [(_, back)] = sshmr.map_reduce(
        frame,
        lambda position, row: [(0, pd.DataFrame([row], index=[position]))],
        lambda key, rows: [(key, pd.concat(rows).sort_index())],
    )
    pd.testing.assert_frame_equal(back, frame)
    local.put(0, "a", "a\n")
    job = """import pandas as pd
def mapper(k, v): yield from [(1, pd.DataFrame({"n": [2]})), (2, pd.Series({"x": 3}, name="n"))]"""
    assert local.run(local.write("job.py", job), "-i", "in").table == {
        "1": '[{"n": 2}]',
        "2": '[{"index": "x", "n": 3}]',
    }


def test_arrays_are_combined_as_they_were_yielded():
    def mapper(position, row):
        for label in (np.int64(position % 2), 2):
            yield label, (row, 1)
        row[:] = 0

    def add(key, values):
        rows, counts = zip(*values, strict=True)
        yield key, (np.sum(rows, axis=0, dtype="f4"), sum(counts))

    points = np.arange(4000 * 600, dtype="f4").reshape(600, -1) % 7
    pairs = sshmr.map_reduce(points, mapper, add, combiner=add)
    assert [(type(key), key, count) for key, (_, count) in pairs] == [
        (int, 0, 300),
        (int, 1, 300),
        (int, 2, 600),
    ]
    np.testing.assert_array_equal(pairs[1][1][0], points[1::2].sum(axis=0), strict=True)


def mean(numbers):
    return float(sum(map(Fraction, numbers)) / len(numbers))


@pytest.mark.parametrize(("name", "fold"), [("sum", math.fsum), ("mean", mean), ("max", max)])
def test_aggregates_give_the_type_of_their_numbers(tmp_path, name, fold):
    rng = random.Random(3)
    floats = {k: [rng.random() * 10.0 ** rng.randrange(-9, 9) for _ in range(99)] for k in "abc"}
    floats |= {"whole": [1.5, 2.0, 2.5], "lost": [1e300, 1.0, -1e300, 2**-60]}
    for part in range(3):
        lines = (f"{key}\t{n!r}\n" for key in floats for n in floats[key][part::3])
        (tmp_path / f"{part}.tsv").write_text("".join(lines))

    def results(convert=None):
        mapper = convert and (lambda _, line: [(line.split()[0], convert(line.split()[1]))])
        return repr(sshmr.run(input=tmp_path / "*.tsv", mapper=mapper, aggregate=name).pairs)

    assert (
        results(float)
        == results(np.float64)
        == repr([(k, fold(floats[k])) for k in sorted(floats)])
    )
    exact_fold = {"sum": lambda numbers: float(sum(numbers)), "max": lambda ns: float(max(ns))}
    written = {key: [Fraction(repr(n)) for n in floats[key]] for key in sorted(floats)}
    expected = repr([(key, exact_fold.get(name, mean)(ns)) for key, ns in written.items()])
    assert results() == results(str) == expected
    if name != "mean":
        assert results(Decimal).count("Decimal(") == len(floats)


def test_numbers_beyond_floats(local):
    local.put(0, "a", "k\t1e400\nk\t0.5\n")
    assert local.run("-i", "in", "--aggregate", "mean").table == {"k": str(5 * 10**399)}
    job = "def mapper(k, v): yield from [('k', 1.7e308), ('k', 1.7e308), ('k', -1.6e308)]"
    mean_of_floats = local.run(local.write("job.py", job), "-i", "in", "--aggregate", "mean").table
    assert mean_of_floats == {"k": repr(mean([1.7e308, 1.7e308, -1.6e308]))}


def test_sums_stay_exact_from_one_step_to_the_next(local):
    local.put(0, "a", "k\ta\t0.1\nk\tb\t0.2\n")
    job = """import sshmr
steps = [sshmr.Step(aggregate="sum", key_fields=2), sshmr.Step(aggregate="sum", key_fields=1)]"""
    assert local.run(local.write("job.py", job), "-i", "in").lines == ["k\t0.3"]


@pytest.mark.parametrize("pool", ["multiprocessing", "multiprocessing.get_context('spawn')"])
def test_a_job_file_may_start_a_pool_under_the_newest_python(make_site, pool):
    site = make_site(1, settings={"python": oldest_and_newest()[1]})
    site.put(0, "a", "1 2 3\n")
    job = f"""import sshmr
def square(text): return int(text) ** 2
def mapper(path, line):
    import multiprocessing
    with {pool}.Pool(2) as pool:
        yield "sum", sum(pool.map(square, line.split()))"""
    assert site.run(site.write("job.py", job), "-i", "in").table == {"sum": "14"}
