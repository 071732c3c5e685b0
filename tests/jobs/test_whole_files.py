"""A command sees each file whole, unless its user says that files may be cut."""

import gzip
import random
import subprocess

import pytest

STATEFUL = [
    "tail -n1",
    "tail -n +2 | cksum",
    "head -n2",
    "uniq | wc -l",
    "grep -n 'k7 99' | cksum",
    "grep -c k3",
    "awk 'END { print NR }'",
    "awk '{ s += $2 } END { print s + 0 }'",
    "awk '$1 != last { runs++ } { last = $1 } END { print runs + 0 }'",
    "awk '!seen[$1]++'",
    "sed -n '1p;$p'",
    "tac | head -n1",
]


def seeded_lines(rng, size):
    lines = [f"k{rng.randrange(9)} {rng.randrange(999)} {'.' * 200}\n" for _ in range(500)]
    return "".join(rng.choices(lines, k=size // 208))


def at_a_prompt(command):
    return subprocess.run(
        command, shell=True, text=True, stdout=subprocess.PIPE
    ).stdout.splitlines()


def test_stateful_commands_equal_the_shell_at_every_size(site):
    rng = random.Random(11)
    sizes = [0, 208, 300 << 10, (4 << 20) + 9999, 20 << 20]
    files = [site.put(n % 2, f"f{n}", seeded_lines(rng, size)) for n, size in enumerate(sizes)]
    expected = [
        f"{file.name} {number} {line}"
        for file in files
        for number, command in enumerate(STATEFUL)
        for line in at_a_prompt(f"({command}) <{file}")
    ]
    # One job for all: each command reads a copy of exactly what the mapper was given.
    mapper = 'cat >"$TMPDIR/in"; name=${mapreduce_map_input_file##*/}' + "".join(
        f' && ({command}) <"$TMPDIR/in" | sed "s/^/$name {number} /"'
        for number, command in enumerate(STATEFUL)
    )
    assert sorted(site.run("-i", "in", "--mapper", mapper, "-n", 0).lines) == sorted(expected)


@pytest.mark.parametrize("option", ["--upload", "--incremental", "--speculate"])
def test_no_option_cuts_a_file(make_site, option):
    site = make_site(2)
    content = (b"x" * 999 + b"\n") * (34_000 if option == "--incremental" else 9000)
    if option == "--upload":
        where = ("--upload", site.write("big", content))
    else:
        where = ("--shared-input", site.put(0, "big", content), option)
    done = site.sshmr("run", *where, "--mapper", "wc -c")
    assert done.lines == [str(len(content))]


def test_split_shares_a_large_file_out_and_the_summary_suggests_it(local):
    local.put(0, "big", (b"x" * 99 + b"\n") * 60_000)
    job = ("-i", "in", "--mapper", "wc -l", "-n", 0)
    whole = local.run(*job, "--slots", 4)
    assert whole.lines == ["60000"]
    assert "--split" in whole.stderr
    assert "--split" not in local.run(*job, "--slots", 1).stderr
    cut = local.run(*job, "--slots", 4, "--split")
    assert (len(cut.lines) >= 4, sum(map(int, cut.lines))) == (True, 60_000)
    assert "--split" not in cut.stderr


@pytest.mark.parametrize("option", ["-i", "--upload"])
def test_split_lines_gives_each_task_so_many(make_site, option):
    site = make_site(1)
    content = "".join(f"{n:{n * 9000}}\r\n" for n in range(1, 11)) + "11"
    path = site.put(0, "a", content) if option == "-i" else site.write("a", content)
    done = site.run(option, path, "--split-lines", 3, "--mapper", "xargs", "-n", 0)
    assert done.lines == ["1 2 3", "4 5 6", "7 8 9", "10 11"]
    assert site.manifest()["tasks"]["maps"] == 4


def test_split_lines_counts_records_and_refuses_what_it_cannot_cut(local):
    job = ("--split-lines", 2, "--mapper", "cut -f1 | xargs", "-n", 0)
    table = local.write("t.csv", "n,m\n1,a\n2,b\n3,c\n4,d\n")
    assert local.run("-i", table, "--format", "csv", *job).lines == ["1 2", "3 4"]
    packed = local.write("a.gz", gzip.compress(b"1\n2\n3\n"))
    assert "cannot cut" in local.run("-i", packed, *job, status=2).stderr
    assert (
        "100,000 tasks" in local.run("-i", local.write("b", "\n" * 200_002), *job, status=2).stderr
    )
