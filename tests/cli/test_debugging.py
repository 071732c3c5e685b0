"""A failed job's error, its logs, its rerun, and the listing and cleaning of past jobs."""

import json
import re
import shlex

FAILING_MAPPER = """
def mapper(path, line):
    print("saw \\x1b]0;title\\x07", line)
    yield "n", int(line)
"""


def rerun_command(outcome):
    return shlex.split(re.search(r"^  rerun +sshmr (.*)", outcome.stderr, re.M)[1])


def test_a_failed_map_is_explained_logged_and_reproduced(make_site):
    site = make_site(2)
    site.put(0, "good", "1\n")
    bad = site.put(1, "bad", "2\n-\n")
    site.write("job.py", FAILING_MAPPER)
    failed = site.run("job.py", "-i", "in", status=1)
    assert failed.stderr.count("error: the mapper failed on node2 (3 attempts)\n") == 1
    assert f"{bad}, line 2\n" in failed.stderr
    site.sshmr("clean")
    assert site.leftovers() == []

    logs = site.sshmr("logs").stdout.decode()
    assert re.match(r"== m\d+ on node2, failed 3 times: the mapper failed\n", logs)
    assert "ValueError: invalid literal for int() with base 10: '-'" in logs
    assert r"  | saw \x1b]0;title\x07 -" in logs
    assert "\x1b" not in logs + failed.stderr
    assert "no-such-host" in site.sshmr("logs", "--host", "no-such-host", status=2).stderr

    again = site.sshmr(*rerun_command(failed), status=1)
    assert again.stderr.count("saw") == 2
    assert "error: the mapper failed on node2" in again.stderr
    site.write("job.py", FAILING_MAPPER.replace("int(line)", "line"))
    mended = site.sshmr(*rerun_command(failed))
    assert "have changed" in mended.stderr
    assert "succeeded; its 2 records" in mended.stderr
    assert site.leftovers() == []


def test_a_rerun_of_a_reduce_leaves_the_job_resumable(local):
    local.put(0, "a", "k\t1\n")
    reducer = f"cat {local.folder}/cure -"
    local.write("job.py", f"mapper = 'echo mapping >&2; cat'\nreducer = {reducer!r}")
    job = ("job.py", "-i", "in", "-n", 1)
    failed = local.run(*job, "--retries", 0, status=1)
    assert failed.stderr.count("error: the reducer failed\n") == 1
    assert "--ok-exit" not in failed.stderr
    assert f"sshmr clean {local.record().name}" in failed.stderr
    headings = [line for line in local.sshmr("logs").lines if line.startswith("==")]
    assert headings == ["== r1-00000, failed: the reducer failed", "== m00000"]
    assert "No such file" in local.sshmr(*rerun_command(failed), status=1).stderr

    [entry] = json.loads(local.sshmr("jobs", "--json").stdout)
    assert (entry["id"], entry["state"], entry["resumable"]) == (
        local.record().name,
        "failed",
        True,
    )
    local.write("cure", "")
    assert local.sshmr("resume").lines == ["k\t1"]
    assert "was removed" in local.sshmr(*rerun_command(failed), status=2).stderr


def test_clean_logs_in_once_for_many_incremental_jobs_and_survives_a_damaged_record(make_site):
    site = make_site(1)
    site.put(0, "a", "x\n")
    for mapper in ("cat", "tac"):
        site.run("-i", "in", "--mapper", mapper, "--incremental")
    damaged = site.record().with_name("20200101-broken")
    damaged.mkdir()
    (damaged / "job.json").write_text("{")

    listing = site.sshmr("jobs")
    assert [line.split()[1] for line in listing.lines] == ["STATE", "done", "done"]
    assert listing.lines[1].endswith("node1  --mapper tac -i in")
    assert "skipping 20200101-broken" in listing.stderr

    def logins():
        return site.cluster.servers[0].log.read_text().count("Accepted publickey")

    before = logins()
    assert "emptied the cache on node1" in site.sshmr("clean").stderr
    assert "nothing to clean" in site.sshmr("clean").stderr
    assert logins() == before + 1
    assert site.leftovers() == []
