"""The input options, from the command line to the summary and the manifest."""

import datetime
import gzip
import json
import os
import time

import pytest

import sshmr
from sshmr.errors import UsageError
from sshmr.job.options import make_job
from sshmr.store.record import JobRecord

FIRST_FIELD = "--mapper", "cut -d' ' -f1", "--aggregate", "count"


def test_a_log_with_a_progress_bar_and_a_crash(local):
    local.put(0, "log", b"INFO 10%\r50%\r100%\nWARN x\n" + b"\0" * 600 + b"WARN y\n")
    outcome = local.run("-i", "in", *FIRST_FIELD)
    assert outcome.table == {"INFO": "1", "WARN": "2"}
    assert "600 NUL bytes" in outcome.stderr


def test_bad_records_are_located_across_the_splits_of_an_upload(ssh):
    lines = [json.dumps({"n": n, "pad": "x" * 50}) for n in range(30_000)]
    lines[0], lines[20_000], lines[-1] = "starting up", "\x1b[31m", '{"n":'
    log = ssh.write("log", "\n".join(lines))
    job = "--upload", log, "--format", "jsonl", "--split", "--mapper", "wc -l", "-n", 0
    assert "--skip-bad" in ssh.run(*job, status=1).stderr
    outcome = ssh.run(*job, "--skip-bad")
    assert len(outcome.lines) > 1 and sum(map(int, outcome.lines)) == 29_997
    assert "3 bad records" in outcome.stderr and "line 20,001" in outcome.stderr
    manifest = ssh.manifest()
    assert manifest["complete"] and manifest["skipped"] == {"bad_records": 3}
    assert [entry["line"] for entry in manifest["bad_records"]] == [1, 20_001, 30_000]


def test_a_doubtful_header_is_settled_and_skipped_rows_are_counted(local):
    local.put(0, "a.csv", "People\nfirst,last\nJohn,Smith\n\nTotal,1\n")
    job = "-i", "in", "--format", "csv"
    refusal = local.run(*job, status=1).stderr
    assert "line 1" in refusal and "--header-line" in refusal
    outcome = local.run(*job, "--header-line", 2)
    assert outcome.lines == ["John\tSmith", "Total\t1"]
    assert "1 empty row, 1 title row" in outcome.stderr
    assert "line 5: may be a row of totals" in outcome.stderr


def test_a_row_of_totals_is_never_summed_in_silence(local):
    table = local.write("a.csv", "city,amount\nOslo,1\nLima,2\nTotal,3\n")
    doubt = "line 4: may be a row of totals"
    assert doubt in local.run("-q", "-i", table, "--format", "csv").stderr
    with pytest.warns(UserWarning, match=doubt):
        sshmr.run(input=table, format="csv", aggregate="sum")
    with pytest.warns(UserWarning, match=doubt):
        sshmr.sql(f"SELECT sum(amount) FROM read_csv('{table}')")


@pytest.mark.parametrize("option", ["--shared-input", "--upload"])
def test_a_large_table_is_shared_out(ssh, option):
    table = ssh.write("a.csv", "n,note\n" + "".join(f'{n},"a\n1,b"\n' for n in range(90_000)))
    ssh.write("job.py", "def mapper(path, row):\n    yield repr(row['note']), int(row['n'])\n")
    outcome = ssh.run("job.py", option, table, "--format", "csv", "--aggregate", "sum")
    assert list(outcome.table.values()) == [str(sum(range(90_000)))]
    assert ssh.manifest()["tasks"]["maps"] > 1


@pytest.mark.parametrize("option", ["-i", "--upload"])
def test_files_as_bytes_and_as_paths(site, option):
    content = gzip.compress(b"a\r\n")
    file = site.put(0, "a b.gz", content)
    files = option, file if option == "--upload" else "in"
    site.write("bytes.py", "def mapper(path, content):\n    yield content.hex(), 1\n")
    assert site.run("bytes.py", *files, "--format", "bytes").table == {content.hex(): "1"}
    command = 'basename "$1"; wc -c <"$1"; wc -c'
    outcome = site.run(*files, "--format", "path", "--mapper", command, "-n", 0)
    assert outcome.lines == ["a b.gz", str(len(content)), "0"]
    site.write("path.py", "def mapper(_, path):\n    yield open(path, 'rb').read().hex(), 1\n")
    assert site.run("path.py", *files, "--format", "path").table == {content.hex(): "1"}


def test_a_stack_trace_is_one_record(local):
    local.put(0, "log", "2026 ERROR\n  at a\n2026 INFO\n")
    outcome = local.run("-i", "in", "--record-start", r"^\d", "--mapper", "grep ERROR")
    assert outcome.lines == ["2026 ERROR\\n  at a"]


def test_older_files_are_left_out_and_counted(site):
    new, old = site.put(0, "new", "a\n"), site.put(1, "old.gz", b"\x1f\x8b is damaged")
    os.utime(old, (0, time.time() - 3 * 3600))
    outcome = site.run("-i", "in", "--modified-since", "2h")
    assert outcome.lines == ["a"] and "1 file left out" in outcome.stderr
    assert (site.manifest()["older_files"], site.manifest()["complete"]) == (1, True)
    os.utime(new, (0, 0))
    assert site.run("-i", "in", "--modified-since", "2h", *FIRST_FIELD).lines == []
    assert site.manifest()["older_files"] == 2


def test_the_ways_to_give_a_moment():
    utc = datetime.datetime(2026, 3, 2, 10, tzinfo=datetime.timezone.utc)
    for when in utc, "2026-03-02T10:00Z", "2026-03-02 12:00:00+02:00", "2026-03-02T10:00:00.000Z":
        assert make_job(modified_since=when).modified_since == utc.timestamp()
    midnight = time.mktime((2026, 3, 2, 0, 0, 0, 0, 0, -1))
    assert make_job(modified_since="2026-03-02").modified_since == midnight
    for age in "3d", "72h", datetime.timedelta(days=3):
        assert round((time.time() - make_job(modified_since=age).modified_since) / 3600) == 72
    misread = "2026-03-02 10.30", "2026-03-02T10:30,5", "2026-03-02+02:00", 1701011512345
    for unclear in "2", "01/02/2026", "2M", *misread:
        with pytest.raises(UsageError, match="--modified-since"):
            make_job(modified_since=unclear)


def test_a_job_of_many_files_keeps_a_small_record(local):
    for number in range(10_500):
        local.put(0, f"file-{number}", f"{number % 2}\n")
    assert local.run("-i", "in", "--aggregate", "count").table == {"0": "5250", "1": "5250"}
    assert sum(path.stat().st_size for path in local.record().glob("*")) < 10_500 * 100
    record = JobRecord(local.record())
    paths = [file.first["path"] for file in record.plan().files]
    assert paths == [entry["path"] for entry in record.load("manifest", dict)["inputs"]]
    assert len(set(paths)) == 10_500


def test_small_and_large_uploads_all_arrive(ssh):
    sizes = [0, 1, 2, 300_000, 3] * 4 + [5] * 600
    for number, size in enumerate(sizes):
        ssh.write(f"up/{number:03}", b"x" * size)
    ssh.write("job.py", "def mapper(path, content):\n    yield path[-3:], len(content)\n")
    found = ssh.run("job.py", "--upload", "up", "--format", "bytes").table
    assert found == {f"{number:03}": str(size) for number, size in enumerate(sizes)}


def test_a_table_without_a_header(local):
    local.put(0, "a.csv", "web,10\ndb,20\nweb,30\n")
    job = "-i", "in", "--format", "csv", "--aggregate", "sum"
    assert "--header-line 0" in local.run(*job, status=1).stderr
    assert local.run(*job, "--header-line", 0).table == {"db": "20", "web": "40"}


def test_a_json_line_that_is_being_written_is_reported_even_when_quiet(local):
    local.put(0, "a", content := '{"n": 1}\n{"n":')
    done = local.run("-i", "in", "--format", "jsonl", "-q")
    assert done.lines == ['{"n": 1}'] and "1 unfinished line" in done.stderr
    for finished in ("--upload", "-"), ("--source", "cat in/0/a"):
        done = local.run(*finished, "--format", "jsonl", stdin=content.encode(), status=1)
        assert "not JSON" in done.stderr
