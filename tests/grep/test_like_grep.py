"""`sshmr grep` prints what GNU grep prints for the same files."""

import bz2
import gzip
import lzma
import os
import random
import re
import shutil
import subprocess

import pytest

from sshmr.cli.grep import refuse_perlisms
from sshmr.errors import UsageError

WORDS = [
    *(b"error", b"Error", b"errors", b"a.c", b"abc", b"x+y", b"(1)", b"-v", b"$(id)", b"it's"),
    *("caf\xe9".encode(), "CAF\xc9".encode(), b"caf\xe9", b"\0", b"\xff", b"\r", b"\x1b[31m", b""),
]
PACKERS = {"a.log": bytes, "b.gz": gzip.compress, "c.bz2": bz2.compress, "d.xz": lzma.compress}
SEARCHES = [
    ["error"],
    [""],
    ["-i", "caf\xe9"],
    [os.fsdecode(b"caf\xe9")],
    ["-w", "error"],
    ["-iw", "-B1", "k.*UNIQUE$"],
    ["-v", "a"],
    ["^a.c\\|x+y.$"],
    ["-E", "(abc|x\\+y) [[:upper:]]"],
    ["-F", "a.c"],
    ["-F", "$(id)\nit's"],
    ["-A", "2", "rare"],
    ["-B", "3", "rare"],
    ["-C", "0", "rare"],
    ["-iw", "-C", "2", "-A", "1", "ERROR"],
    ["-v", "-B1", "-E", "."],
    ["--", "-v"],
    ["-E", "\x01|^[^[:print:]] . ."],
]


def seeded_log(rng, lines):
    """Long enough to take several blocks, so that context crosses their edges."""
    pad = b"." * 400
    rows = [b" ".join(rng.choices(WORDS, k=rng.randrange(4))) for _ in range(lines)]
    rows = [pad + row if rng.random() < 0.5 else row for row in rows]
    for index in rng.sample(range(lines), lines // 300):
        rows[index] += b"rare"
    rows[-9] = "\N{KELVIN SIGN} unique\nK unique".encode()
    return b"\n".join(rows)  # the last line has no LF


def by_file(output, separators):
    lines = output.split(b"\n")[:-1]
    assert lines.count(b"--") >= separators
    rows = (line for line in lines if line != b"--")
    return sorted(rows, key=lambda line: re.match(rb"[^:]*:.*?/\w\.\w+", line)[0])


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """The same logs, as they are and unpacked."""
    rng, root = random.Random(15), tmp_path_factory.mktemp("logs")
    for folder in ("packed", "plain"):
        (root / folder).mkdir()
    for name, pack in PACKERS.items():
        content = seeded_log(rng, 6000 if name in ("a.log", "b.gz") else 300)
        if name == "a.log":  # blocks of plain ASCII, which a search may pass over
            content = (b"-" * 999 + b"\n") * 900 + content
        (root / "plain" / name).write_bytes(content)
        (root / "packed" / name).write_bytes(pack(content))
    return root


@pytest.mark.parametrize("words", SEARCHES, ids=lambda words: ascii(" ".join(words)))
def test_each_flag_against_gnu_grep(local, logs, words):
    files = sorted((logs / "plain").iterdir())
    gnu = subprocess.run(
        ["grep", "-aHn", *words, *files], env={"LC_ALL": "C.UTF-8"}, stdout=subprocess.PIPE
    )
    expected = gnu.stdout.replace(bytes(logs / "plain"), b"local:" + bytes(logs / "packed"))
    assert gnu.returncode == 0
    done = local.sshmr("grep", *words, logs / "packed" / "*")
    assert by_file(done.stdout, expected.split(b"\n").count(b"--")) == by_file(expected, 0)
    assert done.stderr == ""


@pytest.mark.parametrize(("limit", "after"), [(1, 2), (700, 3000), (2, 10_000)])
def test_the_limit_leaves_the_last_match_its_context_even_where_that_matches(
    local, logs, limit, after
):
    words = ["-A", str(after), "a", path := logs / "plain" / "a.log"]
    gnu = subprocess.check_output(["grep", "-aHn", f"-m{limit}", *words])
    shown = local.sshmr("grep", "--limit", str(limit), *words).stdout
    assert shown == gnu.replace(bytes(path), b"local:" + bytes(path))


def test_the_hole_that_copytruncate_leaves_hits_no_limit(local):
    with open(path := local.put(0, "a", "x\n"), "r+b") as log:
        log.seek(80 << 20)
        log.write(b"x\nhit\n")
    assert local.sshmr("grep", "hit", path).lines == [f"local:{path}:3:hit"]


TRACES = """\
banner
2026 INFO up
2026 ERROR one
  at Foo.bar
  Caused by: Timeout
2026 INFO fine
2026 ERROR two
  at Baz.qux
"""


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["Timeout"], ":3 :4 :5"),
        (["^  at"], ":3 :4 :5 :7 :8"),
        (["-v", "at "], ":1 :2 :6"),
        (["-B1", "fine"], "-3 -4 -5 :6"),
        (["-A1", "--limit", "1", "ERROR"], ":3 :4 :5 -6"),
        (["-A2", "--limit", "1", "INFO"], ":2 -3 -4 -5 -6"),
        (["-A1", "--limit", "1", "2026"], ":2 -3 -4 -5"),
    ],
)
def test_a_match_prints_its_whole_record(local, words, shown):
    path, lines = local.put(0, "a", TRACES), TRACES.splitlines()
    expected = [f"local:{path}{n}{n[0]}{lines[int(n[1:]) - 1]}" for n in shown.split()]
    assert local.sshmr("grep", "--record-start", "^2026", *words, path).lines == expected


def test_a_folder_stands_for_all_its_files(local):
    names = [".b", ".d/e", "_a", "c"]
    for name in names:
        local.write(f"logs/{name}", "x\n")
    expected = [f"local:{local.folder}/logs/{name}:1:x" for name in names]
    assert sorted(local.sshmr("grep", "x", "logs").lines) == expected


def test_a_grep_that_ends_lines_at_a_nul_still_finds_the_right_one(local):
    """BusyBox's does so without EXTRA_COMPAT, which Alpine leaves out and Debian does not."""
    script = f"#!/bin/sh\ntr '\\0' '\\n' | {shutil.which('grep')} \"$@\"\n"
    (grep := local.write("bin/grep", script)).chmod(0o755)
    local.env["PATH"] = f"{grep.parent}:{local.env['PATH']}"
    path = local.put(0, "a", "a\0b\nhit\0it\nmiss\nend\n")
    assert local.sshmr("grep", "-E", "^hi+t.it$", path).lines == [f"local:{path}:2:hit\0it"]


def test_perls_forms_are_refused_with_what_to_write(local):
    assert "[0-9]" in local.sshmr("grep", "-E", r"5\d\d", "in", status=2).stderr
    for pattern in r"a\tb", r"[\d.]+", r"[^\s]", r"\x41", r"\p{L}", "(?i)a", "a(?=b)", r"\\\d":
        with pytest.raises(UsageError, match="Perl"):
            refuse_perlisms(pattern, extended=True)
    for pattern in r"\\d", r"\w+\s\b\<\.\/(a)\1", r"[\]d", r"[\\d]", r"\(?", "[(?]", r"[]\.]":
        refuse_perlisms(pattern, extended=True)
    refuse_perlisms("(?)", extended=False)


@pytest.mark.parametrize(
    "words",
    [
        ["-o", "error"],
        ["-oiE", "e[a-z]+|c.f"],
        ["-l", "rare"],
        ["--count", "-v", "a"],
        ["-e", "rare", "-e", "-v"],
        ["-oP", r"(?<=\()\d"],
    ],
    ids=" ".join,
)
def test_other_reports(local, logs, words):
    files = [str(logs / "plain/a.log"), str(local.write("empty", ""))]
    command = ["grep", "-aHn", *words, *files]
    expected = subprocess.check_output(command, env={**os.environ, "LC_ALL": "C.UTF-8"})
    found = local.sshmr("grep", *words, *files).stdout.split(b"\n")[:-1]
    assert sorted(found) == sorted(b"local:" + line for line in expected.split(b"\n")[:-1])


def test_a_pattern_may_look_like_an_option(local):
    path = local.write("flags", "ls -count\nls\n")
    assert local.sshmr("grep", "--count", "-e", "-count", "-e", "-v", path).lines == [
        f"local:{path}:1"
    ]


@pytest.mark.parametrize(("words", "status"), [(["-q", "hit"], 0), (["-q", "no"], 1), (["no"], 3)])
def test_a_reader_that_has_left_does_not_make_it_say_that_nothing_matches(local, words, status):
    read, write = os.pipe()
    os.close(read)
    search = local.spawn("grep", *words, local.write("a", "hit\n"), stdout=write)
    os.close(write)
    assert local.finish(search, status=None).status == status
