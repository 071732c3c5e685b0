"""Hosts without DuckDB, whose records are computed on this machine."""

import bz2
import gzip
import json
import sys
import time

import duckdb
import pytest

import sshmr
from sshmr.query import downloads
from tests.sql.test_jobs import LINE, LOGS, job_folders, put_logs, sql
from tests.support.site import wait_for

RECEIPT = ("inputs", "skipped", "bad_records", "older_files", "older_bytes", "omitted", "complete")
MUSL_PYTHON = """#!{python}
import os, sys
os.confstr = lambda name: None
start = sys.argv.index("-Sc") + 1
code, sys.argv = sys.argv[start], sys.argv[start:]
exec(code)
"""


def stamped(second, text):
    return time.strftime(text, time.gmtime(second))


def fill(site, shared):
    """Returns queries with their options, over files of every kind on hosts in three zones."""
    now = int(time.time())
    access = '10.0.0.1 - - [%d/%b/%Y:%T +0000] "GET /a HTTP/1.1" 200 5 "-" "curl/8"\n'
    for number, zone in enumerate(["JST-9", "EST5", "UTC"]):
        server = site.cluster.servers[number]
        server.login_script = f"export TZ={zone}"
        server.restart()
        recent = "".join(stamped(second, access) for second in range(now - 9000, now))
        site.put(number, "access.log", recent + stamped(now, "x [%d/%b/%Y:%T +0000] oops\n"))
        site.put(
            number, "syslog.gz", gzip.compress(b"Dec 31 23:00:00 a b: c\nJan  1 01:00:00 a b: d\n")
        )
        site.put(number, "t.csv", f"Sales\n\nn;at\n{number};2026-01-01 12:00:00\n\n")
        site.put(number, "t.json", json.dumps([{"a": number}, {"b": "\t\x01"}], indent=1))
        site.put(number, "app.log", "2026-01-01 12:00:00 failed\n  at x\n2026-01-01 12:00:01 ok\n")
        site.put(number, "kv.log", f"level=info ms={number}\nlevel=warn ms=1.5\n")
        site.put(number, "empty.csv", "")
        duckdb.sql(f"copy (select {number} as n) to '{site.data_dir(number)}/in/t.parquet'")
    shared.write_text("n\n7\n")
    since = {"since": stamped(now - 60, "%Y-%m-%dT%TZ"), "skip_bad": True}
    return [
        ("select _host, count(*) from read_access_log('in/access.log') group by 1", since),
        ("select count(*) from read_access_log('in/access.log')", {"skip_bad": True}),
        ("select _host, time, message from read_syslog('in/syslog.gz')", {}),
        ("select _host, message from read_syslog('in/syslog.gz')", {}),
        ("select n, \"at\" from read_csv('in/*.csv', types = {'at': 'TIMESTAMPTZ'})", {}),
        ("select _file, * from 'in/t.json'", {}),
        ("select _host, * from read_log('in/app.log')", {}),
        ("select level, sum(ms) from read_logfmt('in/kv.log') group by 1", {}),
        ("select p._host, c._host from 'in/t.parquet' p join 'in/t.csv' c using (n)", {}),
        (f"select n, _host from read_csv([shared('{shared}'), source('echo n; echo 1')])", {}),
        ("select count(*) from read_lines('in/app.log') where _host = 'node2'", {}),
    ]


@pytest.mark.filterwarnings("ignore:skipped")
def test_answers_and_receipts_are_those_of_hosts_with_duckdb(ssh, tmp_path):
    cases, found = fill(ssh, tmp_path / "shared.csv"), []
    with sshmr.connect(cluster=ssh.inventory) as client:
        for equipped, without in ((), ssh.cluster.names), (["node2"], ["node1", "node3"]):
            ssh.send_duckdb(equipped)
            found.append([client.sql(query, **options) for query, options in cases])
            assert [list(table.manifest["downloads"]) for table in found[-1]] == [without] * len(
                cases
            )
        ssh.send_duckdb(ssh.cluster.names)
        for number, (query, options) in enumerate(cases):
            expected = client.sql(query, **options)
            assert expected.rows and not expected.manifest["downloads"]
            for table in (tables[number] for tables in found):
                assert sorted(table.rows, key=repr) == sorted(expected.rows, key=repr), query
                assert [host["name"] for host in table.manifest["hosts"]] == ssh.cluster.names
                assert table.manifest["lost_hosts"] == []
                for field in RECEIPT if "source(" not in query else ():
                    assert table.manifest[field] == expected.manifest[field], (query, field)
    assert found[0][0].manifest["older_bytes"] and found[0][0].manifest["bad_records"]
    assert job_folders(ssh) == []


def test_repeated_queries_end_up_with_duckdb(make_site, monkeypatch):
    site = make_site(1)
    site.put(0, "a.log", LINE.format(0, "x", 200) * 1000)
    cost = len(LINE.format(0, "x", 200)) * 1000 // downloads.UNPACKED_RATIO
    monkeypatch.setattr(downloads, "ENGINE_BYTES", 2 * cost + 10)
    with sshmr.connect(cluster=site.inventory) as client:
        tables = [client.sql(f"select count(*) from {LOGS}") for _ in range(4)]
    assert [table.rows for table in tables] == [[(1000,)]] * 4
    assert [bool(table.manifest["downloads"]) for table in tables] == [True, True, False, False]
    sent = [table.manifest["packages"]["sent_bytes"] for table in tables]
    assert sent[0] == sent[1] == sent[3] == 0 and sent[2] == pytest.approx(27 << 20, rel=0.2)


def test_the_summary_and_the_plan_say_what_moved(ssh):
    put_logs(ssh)
    query = f"select count(*) from {LOGS}"
    outcome, plan = sql(ssh, query), sql(ssh, query, "--explain").stdout.decode()
    assert outcome.lines[1:] == ["6"]
    assert "from node[1-3], and computed here" in outcome.stderr
    assert "from node[1-3], and computed here" in plan and "on this machine" in plan
    assert ssh.leftovers() == [] and list(ssh.scratch.iterdir()) == []
    assert not (ssh.record() / "input").exists()
    assert "MiB of duckdb-cli" in sql(ssh, query, "--incremental").stderr


def test_a_host_that_cannot_run_duckdb(make_site):
    """The host is a stand-in: its Python says that the C library is not glibc."""
    site = make_site(2)
    python = site.write("bin/musl", MUSL_PYTHON.format(python=sys.executable))
    python.chmod(0o755)
    site.configure({"node2": {"python": python}}, shuffle="direct")
    (note,) = json.loads(site.sshmr("check", "--json").stdout)["notes"]
    assert "records of node2" in note and "musl" in note
    for host in range(2):
        site.put(host, "t.csv", f"n\n{host + 1}\n")
    assert sql(site, "select sum(n) from 'in/t.csv'", "--incremental").lines[1:] == ["3"]
    assert list(site.manifest()["downloads"]) == ["node2"]
    assert [*site.manifest()["packages"]["versions"]["duckdb-cli"].values()] == [["node1"]]


def test_a_resume_goes_on_with_the_downloaded_records(make_site):
    site = make_site(1)
    site.put(0, "t.csv", "n\n" + "1\n" * 10_000)
    query = "select count(*) from 'in/t.csv', range(10000) t(i) where hash(i, n) > 0"
    job = site.spawn("sql", "-c", site.inventory, query, "-o", "out")
    wait_for(lambda: list(site.scratch.glob("sshmr-*/tasks/m*")), "a map")
    job.kill()
    job.wait()
    (site.data_dir(0) / "in" / "t.csv").unlink()
    site.sshmr("resume")
    assert (site.folder / "out" / "part-00000").read_text() == "count_star()\n100000000\n"
    assert site.leftovers() == [] and list(site.scratch.iterdir()) == []


def start_a_long_download(site, *options):
    site.put(0, "a.bz2", bz2.compress(b"some words\n" * 100_000) * 3000)
    query = "select count(*) from read_lines('in/a.bz2')"
    job = site.spawn("sql", "-c", site.inventory, query, *options)
    wait_for(lambda: list(site.root.rglob("jobs/*/input/*")), "the download")
    return job


def test_a_query_that_was_killed_while_downloading_is_not_offered_for_a_resume(make_site):
    site = make_site(1)
    job = start_a_long_download(site)
    job.kill()
    job.wait()
    assert not json.loads(site.sshmr("jobs", "--json").stdout)[0]["resumable"]
    refusal = site.sshmr("resume", status=2).stderr
    assert "resuming" not in refusal and f"sshmr clean {site.record().name}" in refusal
    site.sshmr("clean")
    assert site.leftovers() == []


def test_a_host_that_is_lost_while_downloading_is_named_with_its_folder(make_site):
    site = make_site(1)
    job = start_a_long_download(site, "--host-timeout", "1")
    site.cluster.servers[0].stop()
    error = site.finish(job, status=1).stderr
    assert "with --allow-partial" in error
    assert f"sshmr clean {site.record().name} removes the work folder on node1" in error
    site.cluster.servers[0].start()
    site.sshmr("clean")
    assert site.leftovers() == []


def test_a_shared_file_has_no_zone_if_its_hosts_have_several(make_site, tmp_path):
    site = make_site(2)
    for server, zone in zip(site.cluster.servers, ["JST-9", "EST5"], strict=True):
        server.login_script = f"export TZ={zone}"
        server.restart()
    (log := tmp_path / "log").write_text("2026-01-01T12:00:00 a b: c\n")
    with sshmr.connect(cluster=site.inventory) as client:
        for table in (f"read_log(shared('{log}'))", f"read_syslog(shared('{log}'))"):
            assert client.sql(f"select count(message) from {table}").rows == [(1,)]
            for column, options in ("time", {}), ("message", {"since": "2026-01-01"}):
                with pytest.raises(sshmr.UsageError, match=r"(?s)several time zones.*node2: EST5"):
                    client.sql(f"select {column} from {table}", **options)
        with pytest.raises(sshmr.UsageError, match="several time zones"):
            client.run(shared_input=log, mapper="cat", until="2027-01-01")
    table = sshmr.sql(
        f"select hour(time at time zone 'UTC') from {table}", cluster=site.inventory, hosts="node2"
    )
    assert table.rows == [(17,)]


def test_a_damaged_page_is_traced_to_its_file(make_site):
    site = make_site(2)
    for host in range(2):
        path = site.data_dir(host) / "t.parquet"
        duckdb.sql(f"copy (select range as a from range(1000)) to '{path}'")
    with open(path, "r+b") as file:
        file.seek(4)
        file.write(b"\xff" * 200)
    query = "select sum(a) from 't.parquet'"
    error = sql(site, query, status=1).stderr
    assert "on node2" in error and str(path) in error
    assert sql(site, query, "--allow-partial", status=3).lines[1:] == ["499500"]
