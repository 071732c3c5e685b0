"""Resume, clean, expiry, and the records that they rest on."""

import json
import os
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from sshmr.errors import UsageError
from sshmr.scheduler.ledger import Ledger
from sshmr.scheduler.messages import Won
from sshmr.store.history import AttemptEvent
from sshmr.store.record import FORMAT, JobRecord
from tests.faults.gates import JOB, Gates, answer, history, repeated_tasks, wait_for_no_processes
from tests.support.site import wait_for

TWO_STEPS = """
import subprocess, sshmr
def words(path, line):
    return ((word, 1) for word in line.split())
def total(key, counts):
    yield key, sum(counts)
def last(count, ones):
    subprocess.run(["gate", "reduce"])
    yield count, sum(ones)
steps = [sshmr.Step(words, total), sshmr.Step(lambda word, count: [(count, 1)], last)]
"""


def stop_in_reduce(site, *options):
    """A local job whose reducer fails until the returned file exists."""
    site.put(0, "a", "a\nb\na\n")
    mended = site.root / "mended"
    script = site.write("job.py", f"reducer = 'test -e {mended} && uniq'")
    site.run(script, "-i", "in", *options, status=1)
    mended.touch()
    return site.record()


def test_resume_in_the_second_step_with_stdin_and_an_output_folder(rig):
    site = rig.site
    rig.gates.close("reduce")
    text = "".join(f"w{n} " * n + "\n" for n in range(1, 30)) + "twin\n"
    with site.write("stdin", text).open() as stdin:
        script = site.write("job.py", TWO_STEPS)
        job = rig.site.spawn("run", script, "--upload", "-", "-o", "out", stdin=stdin)
    rig.gates.wait("reduce")
    wait_for(lambda: len(history(site, "collect", outcome="done")) == 2, "the other's parts")
    for command in ("resume", "clean"):
        assert "still running" in site.sshmr(command, site.record().name, status=2).stderr
    job.kill()
    wait_for_no_processes(site)
    assert not (site.folder / "out").exists()

    rig.gates.open("reduce")
    site.sshmr("resume")
    lines = [line for p in site.folder.glob("out/part-*") for line in p.read_text().splitlines()]
    assert sorted(lines) == sorted(f"{n}\t{1 + (n == 1)}" for n in range(1, 30))
    assert repeated_tasks(site) == []
    assert sorted(path.name for path in site.folder.iterdir()) == ["job.py", "out", "stdin"]
    assert not (site.record() / "stdin").exists()
    assert site.leftovers() == []


def test_changed_code_or_input_is_refused_until_it_is_restored(local):
    shipped = local.write("table", "1")
    stop_in_reduce(local, "--file", shipped)
    shipped.write_text("2")
    assert "has changed" in local.sshmr("resume", status=2).stderr
    shipped.write_text("1")

    path = local.data_dir(0) / "in" / "0" / "a"
    away = path.rename(local.root / "away")
    path.write_text("c\nd\nc\n")
    assert str(path) in local.sshmr("resume", status=2).stderr
    away.rename(path)

    assert sorted(local.sshmr("resume").lines) == ["a", "b"]
    assert repeated_tasks(local) == []
    assert "has finished" in local.sshmr("resume", status=2).stderr


def test_resume_does_not_pass_over_a_running_job(rig):
    site = rig.site
    abandoned = rig.start(hold=["map"])
    rig.gates.wait("map")
    abandoned.kill()
    wait_for_no_processes(site)
    older = site.record()
    rig.gates.open("map")
    job = rig.start(hold=["reduce"])
    rig.gates.wait("reduce")

    second = site.spawn("resume")
    wait_for(lambda: second.poll() is not None or JobRecord(older).is_running(), "its end")
    rig.gates.open("reduce")
    assert f"the job {site.record().name} is still running" in site.finish(second, 2).stderr
    site.finish(job)
    assert rig.finish(site.spawn("resume")).stderr.startswith(f"resuming {older.name}: ")


def test_allow_partial_resumes_without_a_file_that_was_removed(rig):
    job = rig.start(hold=["map"])
    rig.gates.wait("map")
    wait_for(lambda: len(history(rig.site, "attempt", outcome="done")) == 3, "the other's maps")
    job.send_signal(signal.SIGINT)
    rig.site.finish(job, 130)
    rig.gates.open("map")
    read, unread = rig.paths[:2]
    read.unlink()
    unread.unlink()
    rig.site.put(0, "new", "not planned\n")

    assert "--allow-partial" in rig.site.sshmr("resume", status=2).stderr
    partial = rig.site.sshmr("resume", "--allow-partial", status=3)
    del rig.files[unread.name]
    assert sorted(partial.lines) == answer(rig.files)
    assert [entry["path"] for entry in rig.site.manifest()["omitted"]] == [str(unread)]


def test_allow_partial_drops_the_finished_splits_of_a_removed_file(make_site):
    site = make_site(1, {"slots": 1})
    gates = Gates(site.cluster.servers[0])
    site.put(0, "small", "kept\n")
    large = site.put(0, "large", ("x" * 999 + "\n") * 9000)
    gates.close("map")
    mark = f"{site.root}/first"  # a link to the first task's id
    is_first = f'ln -s "$mapreduce_task_id" {mark} 2>/dev/null; [ "$(readlink {mark})" ='
    mapper = f'{is_first} "$mapreduce_task_id" ] || gate map; cut -c-4'
    job = site.spawn("run", "-i", "in", "--split", "--mapper", mapper, "--aggregate", "count")
    gates.wait("map")
    job.send_signal(signal.SIGINT)
    site.finish(job, 130)
    (won,) = (fact for fact in JobRecord(site.record()).facts() if isinstance(fact, Won))
    assert 0 < won.report["read"][0][1] < large.stat().st_size
    gates.open("map")
    large.unlink()
    assert site.sshmr("resume", "--allow-partial", status=3).table == {"kept": "1"}


def test_torn_journal(local):
    journal = stop_in_reduce(local) / "journal"
    whole = journal.read_bytes()
    journal.write_bytes(whole[: whole.index(b'"Won"') + 20])
    assert sorted(local.sshmr("resume").lines) == ["a", "b"]
    assert repeated_tasks(local) == ["m00000"]
    assert len(JobRecord(local.record()).facts()) == journal.read_bytes().count(b"\n")


def test_record_that_cannot_be_written_stops_the_job_and_loses_nothing(rig):
    job = rig.start(hold=["map"])
    rig.gates.wait("map")
    limit = (rig.site.record() / "journal").stat().st_size + 10
    resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (limit, limit))
    rig.gates.open("map")
    assert "cannot write the job's record" in rig.site.finish(job, 1).stderr
    rig.finish(rig.site.spawn("resume"))


@pytest.mark.parametrize("command", ["resume", "clean"])
def test_crash_between_publishing_and_the_record_of_it(local, command):
    local.put(0, "a", "a\n")
    local.run("-i", "in", "-n", 1, "-o", "out", "--keep-remote")
    (part,) = local.manifest()["parts"]
    attempts = history(local, "attempt")
    (local.record() / "status.json").write_text('{"state": "running"}')

    local.sshmr(command)
    assert JobRecord(local.record()).status().state == "done"
    assert Path(part["path"]).read_text() == "a\n"
    assert local.leftovers() == [Path(part["path"]).parent]
    assert history(local, "attempt") == attempts


def test_clean_removes_a_killed_job_everywhere(rig):
    site = rig.site
    rig.gates.close("map")
    rig.other_gates.close("map")
    job = rig.site.spawn("run", "--upload", "-", *JOB, "-o", "out", stdin=subprocess.PIPE)
    job.stdin.write(b"a\n")
    job.stdin.close()
    wait_for(lambda: rig.gates.held("map") or rig.other_gates.held("map"), "the map")
    job.kill()
    job.wait()
    assert len(site.leftovers()) == 2

    site.sshmr("clean")
    assert site.leftovers() == list(site.folder.iterdir()) == []
    assert not (site.record() / "stdin").exists()
    assert "nothing to resume" in site.sshmr("resume", status=2).stderr


def test_abandoned_folders_expire_on_a_later_visit(local):
    abandoned = stop_in_reduce(local)
    (old,) = local.leftovers()
    recent, stranger = local.scratch / "sshmr-20200101-recent-0", local.scratch / "sshmr-notes"
    unsubmitted = abandoned.with_name("20200101-killed")
    for folder in (recent, stranger, unsubmitted):
        folder.mkdir()
    for path in (old, stranger, unsubmitted, abandoned):
        os.utime(path, (time.time() - 40 * 24 * 3600,) * 2)

    local.run("-i", "in")
    assert sorted(local.leftovers()) == [recent, stranger]
    assert not unsubmitted.exists()
    assert sorted(local.sshmr("resume").lines) == ["a", "b"], "what expired is made again"


@pytest.fixture
def stored(local):
    """A record as the first release wrote it. Never make it anew: later releases must read it."""
    folder = local.root / "state" / "sshmr" / "jobs" / "20270101-format"
    return JobRecord(shutil.copytree(Path(__file__).with_name("format-1"), folder))


def test_format_1_opens(local, stored):
    assert stored.request.job.aggregate == "count"
    assert [host.name for host in stored.request.cluster.hosts] == ["node1", "node2"]
    assert stored.status().state == "done"
    facts = stored.facts()
    assert len(facts) == (stored.folder / "journal").read_text().count("\n")
    ledger = Ledger(stored.plan().work(), facts)
    assert (ledger.epoch, ledger.outstanding) == (2, 0)
    digests = [task.winner.produced.digest for task in ledger.parts()]
    assert digests == [part["sha256"] for part in local.manifest()["parts"]]

    assert {e.epoch for e in stored.history() if isinstance(e, AttemptEvent)} == {1, 2}
    assert stored.id in local.sshmr("jobs").stdout.decode()
    assert "not yet" in local.sshmr("logs").stdout.decode()
    local.sshmr("report", "-o", "report.html")
    assert "node2" in (local.folder / "report.html").read_text()


def test_later_format_is_refused(stored):
    path = stored.folder / "job.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": FORMAT + 1}))
    with pytest.raises(UsageError, match="newer sshmr"):
        _ = stored.request


def test_a_local_job_resumes_only_with_its_variables_and_scripts(local):
    local.put(0, "a", "x\n")
    script, gate = local.write("a b/mapper", '{print ENVIRON["WORD"]}'), local.root / "gate"
    local.env |= {"MIN": "hunter2", "WORD": "w"}
    wait = f"echo x >>{gate}.log; until [ -e {gate} ]; do sleep 0.02; done"
    job = local.spawn("run", "-i", "in", "--mapper", f"{wait}; awk -v m=$MIN$MAX -f '{script}'")
    wait_for((local.root / "gate.log").exists, "the task")
    job.send_signal(signal.SIGINT)
    local.finish(job, status=130)
    gate.touch()
    assert "hunter2" not in (local.record() / "job.json").read_text()
    began = dict(local.env)
    for name in ("MIN", "MAX", "WORD"):
        local.env = began | {name: "other"}
        assert f"${name} has changed" in local.sshmr("resume", status=2).stderr
    local.env = began | {"UNRELATED": "1"}
    script.write_text((content := script.read_text()) + "\n")
    assert "mapper has changed" in local.sshmr("resume", status=2).stderr
    script.write_text(content)
    assert local.sshmr("resume").lines == ["w"]
