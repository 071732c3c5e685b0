"""What runs at once, what waits for what, and what a task finds around it."""

import os
import stat
from collections import Counter

import pytest

from tests.support.site import wait_for


def barrier(folder, count):
    """Shell code that ends only once `count` tasks are inside it together."""
    folder.mkdir()
    everyone = f"[ $(ls {folder} | wc -l) -ge {count} ]"
    return f"touch {folder}/$mapreduce_task_id; until {everyone}; do sleep 0.05; done;"


def test_maps_run_in_parallel_reduces_too_and_each_runs_once(ssh):
    for number in range(6):
        ssh.put(number % 3, f"{number}.txt", f"{number}\n")
    ledger = ssh.root / "runs"
    note = f"echo $mapreduce_task_id >> {ledger}; cat"
    mapper, reducer = (barrier(ssh.root / role, 6) + note for role in ("maps", "reduces"))
    outcome = ssh.run("-i", "in", "--mapper", mapper, "--reducer", reducer, "-n", 6)
    assert outcome.lines == list("012345")
    runs = ledger.read_text().split()
    assert len(runs) == len(set(runs)) == 12


def test_copies_overlap_the_maps_and_reduces_wait_for_the_last(ssh):
    early = "".join(f"early {n:0>200}\n" for n in range(40_000))
    for host, content in enumerate([early, early, "last\n"]):
        ssh.put(host, "a", content)
    go, reducing = ssh.root / "go", ssh.root / "reducing"
    mapper = f"grep early || {{ until [ -e {go} ]; do sleep 0.05; done; echo last; }}"
    reducer = f"touch {reducing}; cut -c1-5 | uniq -c | awk '{{ print $2, $1 }}'"
    job = ssh.spawn("run", "-i", "in", "--mapper", mapper, "--reducer", reducer)

    def copied():
        return [copy for copy in ssh.history("copy") if copy["outcome"] == "done"]

    wait_for(lambda: list((ssh.root / "state").glob("sshmr/jobs/*/plan.json")), "the plan")
    wait_for(lambda: len(copied()) == 6, "the early maps to reach every host")
    assert {copy["route"] for copy in copied() if copy["source"] != copy["host"]} == {"direct"}
    assert {copy["route"] for copy in copied() if copy["source"] == copy["host"]} == {"local"}
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in ssh.leftovers()} == {0o700}
    assert not reducing.exists()
    go.touch()
    counts = Counter()
    for word, count in map(str.split, ssh.finish(job).lines):
        counts[word] += int(count)
    assert counts == {"early": 80_000, "last": 1}


@pytest.mark.parametrize("trust", [True, False])
def test_a_small_shuffle_makes_no_peer_login(make_site, trust):
    site = make_site(4, trust=trust)
    for host in range(4):
        site.put(host, "a", "".join(f"k{n}\n" for n in range(100)))
    expected = {f"k{n}": "4" for n in range(100)}
    assert site.run("-i", "in", "--aggregate", "count").table == expected
    assert len(site.manifest()["parts"]) == 1
    assert site.run("-i", "in", "--aggregate", "count", "-n", 8).table == expected
    assert sum(map(int, site.run("-i", "in", "--reducer", "wc -l").lines)) == 400
    parts = site.manifest()["parts"]
    assert (len(parts), len({part["host"] for part in parts})) == (8, 1)
    assert [server.logged("Connection from") for server in site.cluster.servers] == [3] * 4


def test_a_task_has_its_files_variables_and_counters_and_a_low_priority(site):
    site.put(0, "a", "x\n")
    site.put(1, "b", "y\n")
    site.write("tools/say.sh", '#!/bin/sh\necho "$GREETING"\n')
    site.write("tools/empty", "")
    mapper = 'tools/say.sh; echo "nice $(nice)"; echo reporter:counter:files,seen,2 >&2'
    outcome = site.run(
        *("-i", "in", "--file", "tools/", "--env", "GREETING=a b=$c;'d'", "--mapper", mapper),
        *("--aggregate", "count"),
    )
    assert outcome.table == {"a b=$c;'d'": "2", f"nice {min(19, os.nice(0) + 10)}": "2"}
    assert site.manifest()["counters"] == {"files.seen": 4}


def test_small_files_share_tasks_and_a_large_one_is_split(local):
    for number in range(60):
        local.put(0, f"small{number}", "s\n")
    local.put(1, "large", ("x" * 99 + "\n") * 130_000)
    mapper = 'echo "${mapreduce_map_input_file##*/}\t$(wc -l)"'
    options = ("--aggregate", "sum", "--slots", 2, "--split")
    table = local.run("-i", "in", "--mapper", mapper, *options).table
    assert table == {"large": "130000", **{f"small{number}": "1" for number in range(60)}}
    assert 3 < local.manifest()["tasks"]["maps"] < 12


def test_uploads_and_stdin_are_spread_over_the_hosts(ssh):
    lines = [f"{n:0100}" for n in range(20_000)]
    ssh.write("more.txt", "\r\n".join(lines[:9000]))
    stdin = "\n".join(lines[9000:]).encode()
    assert ssh.run("--upload", "-", "--upload", "*.txt", stdin=stdin).lines == lines
    assert len({entry["host"] for entry in ssh.manifest()["inputs"]}) > 1
    assert not (ssh.record() / "stdin").exists()


def test_each_host_may_name_its_own_inputs(ssh):
    ssh.put(0, "a", "a\n")
    ssh.put(0, "b", "unwanted\n")
    ssh.put(1, "b", "b\n")
    ssh.configure({"node1": {"inputs": ["in/a"]}, "node2": {"inputs": ["in/b"]}})
    assert ssh.run().lines == ["a", "b"]


def test_steps_mix_functions_and_commands_and_import_shipped_modules(site):
    site.put(0, "a", "the cat\nthe dog\n")
    site.put(1, "b", "a cat\n")
    site.write("words.py", "def split(line): return line.split()")
    site.write("stop.txt", "a\n")
    job = """
import functools, sshmr, words

@functools.lru_cache(None)
def stop_words():
    sshmr.count("loads")
    return set(open("stop.txt").read().split())

def split(path, line):
    return [(word, 1) for word in words.split(line) if word not in stop_words()]

def total(word, counts):
    yield word, sum(counts)

steps = [
    sshmr.Step(split, total),
    sshmr.Step("tr a-z A-Z", "cat"),
    sshmr.Step(lambda word, count: [(int(count), word)], lambda n, words: [(n, list(words))]),
]
"""
    shipped = ("--file", "words.py", "--file", "stop.txt")
    outcome = site.run(site.write("job.py", job), "-i", "in", *shipped)
    assert outcome.lines == ['1\t["DOG"]', '2\t["CAT", "THE"]']
    assert site.manifest()["counters"] == {"loads": site.manifest()["tasks"]["maps"]}
    assert len(site.history("collect")) == len(site.manifest()["parts"])


def test_steps_keep_their_own_settings_and_a_pool_does_not_block_a_command(local):
    local.put(0, "a", "1\n3\n2\n")
    job = """
import functools, multiprocessing, sshmr
pool = functools.lru_cache(None)(lambda: multiprocessing.get_context("fork").Pool(1))
steps = [
    sshmr.Step(lambda path, line: [(("all", -pool().apply(int, [line])), line)]),
    sshmr.Step("cat"),
    sshmr.Step(lambda key, value: [((key, value), value[-1])], key_fields=1),
    sshmr.Step("awk '{ print $NF }' | paste -s", "cat", reducers=1),
]
"""
    local.run(local.write("job.py", job), "-i", "in", "-n", 3, "-o", "out")
    [part] = (local.folder / "out").glob("part-*")
    assert part.read_text().split() == ["1", "2", "3"]
