import gzip
import random

STEPS = """
import sshmr

def words(path, line):
    shared = []
    for word in line.split():
        sshmr.count("words")
        shared[:] = [len(word)]
        yield word, shared

def total(word, lengths):
    yield word, sum(length for (length,) in lengths)

steps = [
    sshmr.Step(mapper=words, reducer=total),
    sshmr.Step(mapper="awk '{print $2, $1}' OFS='\\t'", reducer="cut -f1 | uniq"),
]
"""


def stages(outcome):
    """Each heading, with the records under it."""
    blocks = [block.split("\n") for block in outcome.stdout.decode().split("\n\n")]
    return [(heading, [line.strip() for line in lines]) for heading, *lines in blocks]


def rehearse(site, *arguments, **options):
    outcome = site.sshmr("run", *arguments, **options)
    assert site.leftovers() == []
    assert list((site.root / "state" / "sshmr" / "jobs").iterdir()) == []
    return outcome


def test_the_hosts_samples_meet_in_one_reduce_and_nothing_is_written(make_site):
    site = make_site(2)
    site.put(0, "a.gz", gzip.compress(b"x 1\n"))
    site.put(0, "b", "y 2\nunread 3\n")
    site.put(1, "a", "x 4\n\x1b[2J 5\nunread 6\n")
    job = ("-i", "in", "--mapper", "tr ' ' '\\t'", "--aggregate", "sum", "-o", "out")
    outcome = rehearse(site, *job, "--sample", 2)
    read, mapped, grouped, reduced, output, full = stages(outcome)
    assert read == (
        "read: 4 records",
        ["node1  x 1", "node1  y 2", "node2  x 4", r"node2  \x1b[2J 5"],
    )
    assert mapped[1][0] == r"node1  x\t1"
    assert "'x': [1, 4]" in grouped[1]
    assert "('x', 5)" in reduced[1]
    assert output[1] == [r"\x1b[2J\t5", r"x\t5", r"y\t2"]
    size = sum(path.stat().st_size for n in (0, 1) for path in site.data_dir(n).glob("in/*"))
    assert full[0].startswith(f"the full job would read {size} B in 3 files")
    assert "note" not in outcome.stderr
    assert list(site.folder.iterdir()) == []


def test_each_step_shows_on_the_start_of_a_large_compressed_upload(make_site):
    site = make_site(1)
    noise = random.Random(1).randbytes(6 << 20).hex("\n", 40).encode()
    archive = gzip.compress(b"a bb a\n" + noise, 1)
    site.write("big.gz", archive[:-9] + b"a bad end")  # which a read of all of it would find
    site.write("job.py", STEPS)
    outcome = rehearse(site, "job.py", "--upload", "big.gz", "--sample", 1)
    assert stages(outcome)[:-1] == [
        ("read: 1 record", ["'a bb a'"]),
        ("mapped: 3 records", ["('a', [1])", "('bb', [2])", "('a', [1])"]),
        ("grouped: 2 keys", ["'a': [[1], [1]]", "'bb': [[2]]"]),
        ("reduced: 2 records", ["('a', 2)", "('bb', 2)"]),
        ("mapped: 2 records", [r"2\ta", r"2\tbb"]),
        ("grouped: 1 key", ["'2': ['a', 'bb']"]),
        ("reduced: 1 record", ["2"]),
    ]
    assert "words: 3" in outcome.stderr


def test_silent_mappers_and_lines_without_a_tab_are_pointed_out(local):
    job = ("--upload", "-", "--sample", 5, "--mapper")
    silent = rehearse(local, *job, "sed -n /z/p", stdin=b"a b\n")
    assert "the mapper emitted nothing" in silent.stderr
    bare = rehearse(local, *job, "cat", "--aggregate", "distinct", stdin=b"a b\n")
    assert "lines have no tab" in bare.stderr
    assert "emitted nothing" not in bare.stderr


def test_whole_files_count_as_one_record_each_and_empty_input_is_pointed_out(local):
    for name in "abc":
        local.put(0, name, "1\n2\n3\n")
    job = ("--format", "whole", "--mapper", "wc -l", "-n", 0, "--sample", 2)
    read, mapped, _ = stages(rehearse(local, "-i", "in", *job))
    assert (read[0], mapped) == ("read: 2 records", ("mapped: 2 records", ["3", "3"]))
    assert "holds no records" in rehearse(local, "-i", local.write("empty", ""), *job).stderr


def test_a_failure_comes_with_what_led_to_it(local):
    local.put(0, "numbers", "1\nx\n" + "3\n" * 50)
    local.write("job.py", "def mapper(path, line):\n    yield 'n', int(line)\n")
    outcome = rehearse(local, "job.py", "-i", "in", "--sample", 3, status=1)
    assert stages(outcome)[1] == ("mapped: 1 record before the failure", ["('n', 1)"])
    assert "numbers, line 2\n" in outcome.stderr
    assert "ValueError: invalid literal" in outcome.stderr


def test_breakpoint_opens_a_debugger_in_a_rehearsal_and_says_so_elsewhere(local):
    local.put(0, "words", "first\n")
    local.write(
        "job.py",
        "def mapper(path, line):\n    breakpoint()\n    yield line, 1\n"
        "def reducer(word, ones):\n    breakpoint()\n    yield word, sum(ones)\n",
    )
    job = ("job.py", "-i", "in")
    typed = b"p line.upper()\nlist\nc\nprint(word[::-1])\nc\n"
    shown = rehearse(local, *job, "--sample", 1, stdin=typed).stdout.decode()
    assert "(Pdb) 'FIRST'" in shown and "(Pdb) tsrif" in shown
    assert "def mapper" in shown and "reduced: 1 record" in shown
    assert "BdbQuit" in rehearse(local, *job, "--sample", 1, stdin=b"", status=1).stderr
    assert "--sample" in local.run(*job, status=1).stderr
