"""Small inputs on which similar tools have gone wrong."""

import gzip
import hashlib
import json
import os

import pytest

from tests.support.pythons import oldest_and_newest
from tests.support.site import wait_for

COUNT = ("--aggregate", "count")


def test_hosts_with_other_pythons_and_hash_seeds_agree(make_site):
    site = make_site(4, login_script="export PYTHONHASHSEED=$$")
    oldest, newest = oldest_and_newest()
    site.configure({"node1": {"python": oldest}, "node2": {"python": newest}}, shuffle="relay")
    for host in range(4):
        site.put(host, "app.log", "foo\n")
    assert site.run("-i", "in", *COUNT, "-n", 7).table == {"foo": "4"}
    job = """
import datetime, decimal
def mapper(path, line):
    yield (line, 1.5, datetime.date(2020, 1, 2)), {"n": decimal.Decimal("0.1")}
def reducer(key, values):
    yield key, sum(value["n"] for value in values)
"""
    outcome = site.run(site.write("job.py", job), "-i", "in", "-n", 7)
    assert outcome.lines == ["foo\t1.5\t2020-01-02\t0.4"]


def test_equal_names_on_two_hosts_are_two_files(ssh):
    ssh.put(0, "app.log", "a\n")
    ssh.put(1, "app.log", "b\n")
    outcome = ssh.run("-i", "in/app.log", *COUNT)
    assert outcome.table == {"a": "1", "b": "1"}
    assert "no file matches in/app.log on node3" in outcome.stderr


def test_the_very_same_file_on_two_hosts(ssh):
    path = ssh.write("shared/app.log", "a\nb\na\n")
    assert "--shared-input" in ssh.run("-i", path, *COUNT, status=2).stderr
    assert ssh.run("--shared-input", path, "-i", path, *COUNT).table == {"a": "2", "b": "1"}


def test_copies_of_shared_input_are_read_once_and_must_agree(ssh):
    for host in (0, 1):
        ssh.put(host, "both", "a\n")
    ssh.put(2, "only", "b\n")
    patterns = ("--shared-input", "in", "--shared-input", "in/b*")
    assert ssh.run(*patterns, *COUNT).table == {"a": "1", "b": "1"}
    ssh.put(1, "both", "c\n")
    assert "in/both differs between" in ssh.run(*patterns, *COUNT, status=2).stderr


@pytest.mark.parametrize("kind", ["command", "function"])
def test_a_combiner_may_not_change_the_key(local, kind):
    local.put(0, "a", "k\t1\n")
    job = """
def mapper(path, line): yield line, 1
def combiner(key, values): yield key.upper(), sum(values)
"""
    parts = ("--combiner", "tr k K") if kind == "command" else (local.write("job.py", job),)
    assert "the combiner changed a key" in local.run(*parts, "-i", "in", status=1).stderr


@pytest.mark.parametrize("slow", ["edge", "NODE"])
def test_values_come_in_one_order_whichever_map_ends_first(site, slow):
    site.put(0, "a", "k\tedge\n")
    site.put(1, "b", "k\tNODE\n")
    other_done = site.root / "other-done"
    mapper = f"""line=$(cat); case $line in
        *{slow}) until [ -e {other_done} ]; do sleep 0.05; done;; *) touch {other_done};; esac
        echo "$line" """
    parts = ("--mapper", mapper, "--reducer", "cut -f2 | paste -s", "--slots", 2)
    assert site.run("-i", "in", *parts, "-n", 1).lines == ["NODE\tedge"]


def test_an_empty_file_is_reduced(site):
    site.put(0, "empty", "")
    site.put(1, "empty.gz", "")
    site.run("-i", "in", "--reducer", "wc -l", "-n", 1, "-o", "out")
    assert (site.folder / "out/part-00000").read_text().strip() == "0"
    assert (site.folder / "out/_SUCCESS").exists()


def test_no_tab_is_added_or_dropped(local):
    local.put(0, "a", "a\nb\t\n")
    assert local.run("-i", "in", "--mapper", "cat", "--reducer", "cat").stdout == b"a\nb\t\n"


def test_a_cut_archive(ssh):
    whole = gzip.compress(b"".join(b"%d\n" % n for n in range(200_000)))
    ssh.put(1, "cut.gz", whole[: len(whole) // 2])
    ssh.put(1, "good.gz", gzip.compress(b"a\na\n"))
    error = ssh.run("-i", "in", *COUNT, status=1).stderr
    assert "node2" in error
    assert "in/cut.gz" in error
    partial = ssh.run("-i", "in", *COUNT, "--allow-partial", "-o", "out", status=3)
    assert "in/cut.gz" in partial.stderr
    assert b"".join(p.read_bytes() for p in (ssh.folder / "out").glob("part-*")) == b"a\t2\n"
    assert not (ssh.folder / "out/_SUCCESS").exists()
    assert json.loads((ssh.folder / "out/_MANIFEST.json").read_text())["complete"] is False


@pytest.mark.parametrize("rotation", ["rename", "copytruncate"])
def test_rotation_after_planning(local, rotation):
    local.put(0, "first", "first, and the largest\n")
    log, older = local.put(0, "log", "new\n"), local.put(0, "log.1", "old\n")
    started, go = local.root / "started", local.root / "go"
    mapper = f"touch {started}; until [ -e {go} ]; do sleep 0.05; done; cat"
    job = local.spawn("run", "-i", "in", "--mapper", mapper, *COUNT, "--slots", 1)
    wait_for(started.exists, "the first map")
    older.rename(older.with_name("log.2"))
    if rotation == "rename":
        log.rename(older)
    else:
        older.write_bytes(log.read_bytes())
    log.write_text("x\n")
    go.touch()
    if rotation == "rename":
        assert local.finish(job).table == {"first, and the largest": "1", "new": "1", "old": "1"}
    else:
        error = local.finish(job, status=1).stderr
        assert "changed" in error
        assert f"{log}\n" in error


def test_bytes_line_endings_and_marks(local):
    local.env.update(LANG="C", LC_ALL="C")
    local.put(0, "bytes", b"caf\xc3\xa9\ncaf\xe9\nx\0y\nC:\\new\n")
    local.put(0, "crlf", b"a\r\na\n")
    local.put(0, "bom", b"\xef\xbb\xbfb\nb\n")
    expected = b"C:\\new\t1\na\t2\nb\t2\ncaf\xc3\xa9\t1\ncaf\xe9\t1\nx\0y\t1\n"
    assert local.run("-i", "in", *COUNT).stdout == expected
    assert local.run("-i", "in", "--mapper", "cat", *COUNT).stdout == expected


def test_grep_without_a_match(site):
    site.put(0, "a", "ERROR one\nfine\n")
    site.put(1, "b", "fine\n")
    assert site.run("-i", "in", "--mapper", "grep ERROR").lines == ["ERROR one"]
    accepting = ("-i", "in", "--ok-exit", 1, "--retries", 0, "--mapper")
    assert site.run(*accepting, "grep ERROR | cat").lines == ["ERROR one"]
    assert "cut: " in site.run(*accepting, "grep ERROR | cut -f0", status=1).stderr


def test_pipelines(local):
    local.put(0, "a", "".join(f"{n}\n" for n in range(300_000)))
    assert "status 1" in local.run("-i", "in", "--mapper", "false | cat", status=1).stderr
    assert local.run("-i", "in", "--reducer", "sort -rn | head -1", "-n", 1).lines == ["299999"]
    assert local.run("-i", "in", "--mapper", "head -1").lines == ["0"]
    assert local.manifest()["inputs"][0]["records"] == 300_000


def test_output_from_the_background_counts_and_a_sleeper_does_not_delay(local):
    local.put(0, "a", "a\n")
    mapper = "sleep 600 & (sleep 0.5; echo late) & cat"
    assert local.run("-i", "in", "--mapper", mapper).lines == ["a", "late"]


@pytest.mark.parametrize("kind", ["text", "int"])
def test_multiples_of_the_reducer_count_spread_evenly(local, kind):
    local.put(0, "a", "".join(f"{20 * n}\n" for n in range(10_000)))
    job = [local.write("job.py", "def mapper(path, line): yield int(line), 1")] * (kind == "int")
    local.run(*job, "-i", "in", "-n", 20, "-o", "out")
    sizes = [part["records"] for part in local.manifest()["parts"]]
    assert len(sizes) == 20
    assert 400 < min(sizes) <= max(sizes) < 600


@pytest.mark.parametrize("option", ["-i", "--upload"])
def test_file_names_are_only_names(ssh, option):
    names = ["a b", "it's", '"q"', "$(touch pwned)", "two\nlines", "host:file", "-n", "[x]*"]
    names.append(os.fsdecode(b"caf\xe9"))
    for name in names:
        ssh.put(0, name, "x\n") if option == "-i" else ssh.write(f"in/{name}", "x\n")
    mapper = 'cat > /dev/null; printf %s "${mapreduce_map_input_file##*/}" | sha256sum | cut -c1-64'
    outcome = ssh.run(option, "in", "--mapper", mapper)
    assert outcome.lines == sorted(hashlib.sha256(os.fsencode(n)).hexdigest() for n in names)
    assert list(ssh.root.parent.rglob("pwned")) == []


def test_grep_loses_no_match_to_an_odd_byte(local):
    local.put(0, "a", b"ERR a\nERR caf\xe9\nfine\nERR \0\n")
    assert local.run("-i", "in", "--mapper", "grep ERR").stdout == b"ERR \0\nERR a\nERR caf\xe9\n"
    assert "grep -a" in local.run("-i", "in", "--mapper", "sh -c 'grep ERR'", status=1).stderr
