import hashlib
import json
import random
import subprocess
from pathlib import Path

import pytest


def parts_of(site, name="out"):
    return [path.read_bytes() for path in sorted((site.folder / name).glob("part-*"))]


def test_the_manifest_is_a_receipt(ssh):
    files = [ssh.put(host, "a.log", "x\ny\n" * (host + 1)) for host in range(3)]
    assert ssh.run("-i", "in", "--aggregate", "count", "-n", 4, "-o", "deep/out").stdout == b""
    out = ssh.folder / "deep/out"
    assert [path.name for path in out.parent.iterdir()] == ["out"]
    names = [f"part-0000{index}" for index in range(4)]
    assert sorted(path.name for path in out.iterdir()) == ["_MANIFEST.json", "_SUCCESS", *names]
    manifest = json.loads((out / "_MANIFEST.json").read_text())
    assert manifest["format"] == 1
    assert manifest["inputs"] == [
        {"host": f"node{n}", "path": str(path), "bytes": 4 * n, "records": 2 * n}
        for n, path in enumerate(files, 1)
    ]
    for name, part in zip(names, manifest["parts"], strict=True):
        content = (out / name).read_bytes()
        assert (part["name"], part["bytes"]) == (name, len(content))
        assert part["sha256"] == hashlib.sha256(content).hexdigest()
    [shuffle] = manifest["shuffles"]
    assert shuffle["sent"] == shuffle["received"]
    assert shuffle["sent"]["records"] == 6
    assert {"map", "shuffle", "reduce"} <= manifest["timings"].keys()


def test_keep_remote_leaves_only_the_parts(ssh):
    ssh.put(0, "a", "a\nb\nc\nd\n")
    ssh.run("-i", "in", "-n", 3, "--keep-remote", "-o", "out")
    assert parts_of(ssh) == []
    parts = json.loads((ssh.folder / "out/_MANIFEST.json").read_text())["parts"]
    paths = [Path(part["path"]) for part in parts]
    assert sorted(b"".join(path.read_bytes() for path in paths).split()) == [b"a", b"b", b"c", b"d"]
    assert {path for folder in ssh.leftovers() for path in folder.iterdir()} == set(paths)
    assert {part["host"] for part in parts} == {"node1", "node2", "node3"}


def test_head_ends_the_output_quietly(local):
    local.put(0, "a", "".join(f"{n:07}\n" for n in range(200_000)))
    job = local.spawn("run", "-i", "in", "--quiet")
    first = subprocess.check_output(["head", "-1"], stdin=job.stdout)
    job.stdout.close()
    assert (first, job.stderr.read(), job.wait()) == (b"0000000\n", b"", 0)
    assert local.leftovers() == []


def test_strings_cannot_make_fields_and_jsonl_keeps_types(local):
    local.put(0, "a", "x\n")
    job = r"""
def mapper(path, line):
    yield "a\tb", "c\nd\r"
    yield r"a\tb", r"C:\dir"
    yield (2, "two"), (1.5, None, ["\t"], {"k": True})
    yield True, "1"
"""
    arguments = (local.write("job.py", job), "-i", "in")
    assert local.run(*arguments).lines == [
        "true\t1",
        "a\\tb\tc\\nd\\r",
        "a\\\\tb\tC:\\dir",
        '2\ttwo\t1.5\tnull\t["\\t"]\t{"k": true}',
    ]
    assert list(map(json.loads, local.run(*arguments, "--output-format", "jsonl").lines)) == [
        {"key": True, "value": "1"},
        {"key": "a\tb", "value": "c\nd\r"},
        {"key": "a\\tb", "value": "C:\\dir"},
        {"key": [2, "two"], "value": [1.5, None, ["\t"], {"k": True}]},
    ]


def test_total_order(site):
    rng = random.Random(2)
    lines = [f"{rng.expovariate(1):.9f}\t{n}\n".encode() for n in range(30_000)]
    for host in range(3):
        site.put(host, "a", b"".join(sorted(lines)[10_000 * host :][:10_000]))
    site.run("-i", "in", "--total-order", "-n", 5, "-o", "out")
    parts = parts_of(site)
    assert b"".join(parts) == b"".join(sorted(lines))
    assert len(parts) == 5
    assert max(map(len, parts)) < 1.5 * min(map(len, parts))


def test_total_order_of_a_later_step(ssh):
    ssh.put(0, "a", "".join(f"{n}\n" for n in range(2000)))
    job = """
from sshmr import Step
steps = [
    Step(lambda path, line: [(line, 1)], aggregate="count"),
    Step(lambda line, count: [(-int(line), count)], total_order=True),
]
"""
    ssh.run(ssh.write("job.py", job), "-i", "in", "-n", 4, "-o", "out")
    parts = parts_of(ssh)
    assert b"".join(parts).decode() == "".join(f"{n}\t1\n" for n in range(-1999, 1))
    assert [part.count(b"\n") for part in parts] == [500] * 4


@pytest.mark.parametrize("kind", ["command", "python"])
def test_secondary_sort(local, kind):
    rng = random.Random(3)
    rows = [(f"user{rng.randrange(20)}", rng.randrange(10, 99)) for _ in range(500)]
    local.put(0, "a", "".join(f"{user}\t{time}\tevent\n" for user, time in rows))
    job = """
def mapper(path, line):
    user, time, event = line.split()
    yield (user, int(time)), event
"""
    script = [local.write("job.py", job)] * (kind == "python")
    local.run(*script, "-i", "in", "--key-fields", 2, "--partition-fields", 1, "-n", 4, "-o", "out")
    parts = [
        [line.split("\t")[:2] for line in part.decode().splitlines()] for part in parts_of(local)
    ]
    assert all(part == sorted(part) and part for part in parts)
    assert sum(len({user for user, _ in part}) for part in parts) == 20
    assert sum(map(len, parts)) == 500


def test_a_total_order_holds_on_stdout_whatever_the_reducer_prints(local):
    local.put(0, "a", "1\tc\n2\td\n3\ta\n4\tb\n")
    outcome = local.run("-i", "in", "--total-order", "-n", 2, "--reducer", "cut -f2")
    assert outcome.lines == ["c", "d", "a", "b"]


def test_several_key_fields_reach_python_as_a_tuple(local):
    local.put(0, "a", "a\tx\t1\n")
    fields = ("-i", "in", "--key-fields", 2)
    [line] = local.run(*fields, "--output-format", "jsonl").lines
    assert json.loads(line) == {"key": ["a", "x"], "value": "1"}
    job = local.write("job.py", "def reducer(key, values): yield key, len(key)")
    assert local.run(job, *fields).lines == ["a\tx\t2"]


def test_other_values_are_written_as_json(local):
    local.put(0, "a", "1\n")
    job = """
import collections, dataclasses, enum
Point = dataclasses.make_dataclass("Point", "xy")
def mapper(path, line):
    yield "set", {3, 1, "a"}
    yield "record", Point(1, [2])
    yield "deque", collections.deque([1, None])
    yield "member", enum.Enum("Colour", "RED").RED
"""
    assert local.run(local.write("job.py", job), "-i", "in", "-n", 0).table == {
        "set": '[1, 3, "a"]',
        "record": '{"x": 1, "y": [2]}',
        "deque": "[1, null]",
        "member": "RED",
    }
