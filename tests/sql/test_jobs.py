"""Queries as jobs: the real command and library, here and on sshd hosts."""

import gzip
import json
import os
import pty
import random
import re
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import duckdb
import pytest

import sshmr
from sshmr.query import fetching, planning
from tests.sql.chain import assert_same_rows
from tests.sql.generator import Generator, over_files, over_views, write_tables
from tests.support.site import REPOSITORY

LINE = '10.0.0.1 - - [02/Mar/2026:10:0{}:01 +0000] "GET /{} HTTP/1.1" {} 5 "-" "curl"\n'
LOGS = "read_access_log('in')"


def sql(site, *arguments, **options):
    inventory = ("-c", site.inventory) if site.inventory else ()
    return site.sshmr("sql", *arguments, *inventory, **options)


def job_folders(site):
    return [path for path in site.leftovers() if not path.name.startswith("sshmr-cache")]


def put_logs(site):
    site.put(0, "a.log", LINE.format(0, "x", 200) * 3 + LINE.format(1, "y", 500))
    site.put(1, "a.log.1.gz", gzip.compress((LINE.format(1, "y", 500) * 2).encode()))
    site.put(2, "a.log", "")


def test_each_hosts_logs_joined_with_a_local_table(ssh):
    put_logs(ssh)
    ssh.send_duckdb(ssh.cluster.names)
    ssh.write("names.csv", "status;name\n200;fine\n500;it\tbroke\n")
    query = f"""select l._host, name, count(*) as hits from {LOGS} l join upload('names.csv') n
        using (status) group by all order by all"""
    first, second, _ = ssh.cluster.names
    assert sql(ssh, query).lines == [
        "_host\tname\thits",
        f"{first}\tfine\t3",
        f"{first}\tit\\tbroke\t1",
        f"{second}\tit\\tbroke\t2",
    ]
    assert sum(entry["records"] for entry in ssh.manifest()["inputs"]) == 8
    plan = sql(ssh, query, "--explain").stdout.decode()
    assert "2 rows from _table2, sent to every host" in plan
    assert "reads status INTEGER, _host VARCHAR" in plan
    assert job_folders(ssh) == []


def test_the_recipes_in_the_manual(local):
    local.put(
        0,
        "access.log",
        (LINE.format(0, "x", 200) + LINE.format(1, "y", 500)).replace("\n", " 0.5\n"),
    )
    local.write("owners.csv", "prefix,team\n/x,red\n/,all\n")
    local.env["TZ"] = "UTC"
    page = (REPOSITORY / "docs" / "sql.md").read_text().replace("/var/log/nginx", "in/0")
    recipes = re.findall(r"^```sql\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert [sql(local, recipe).lines[1:] for recipe in recipes] == [
        ["2026-03-02 10:01:00+00\tlocal\t1"],
        ["/x\t[0.5, 0.5]", "/y\t[0.5, 0.5]"],
        ["200\t/x\t1", "500\t/y\t1"],
        ["all\t10", "red\t5"],
    ]


def test_random_queries_through_the_scheduler(ssh, monkeypatch):
    monkeypatch.setattr(planning, "PARTITION_BYTES", 1)
    monkeypatch.setattr(fetching, "FEW_ROWS", 5)
    database = write_tables(2, [ssh.data_dir(host) for host in range(3)])
    ssh.send_duckdb(["node1", "node2"])
    with sshmr.connect(cluster=ssh.inventory) as client:
        for seed in range(100, 108):
            query, is_ordered = Generator(seed).query()
            expected = database.execute(over_views(query)).fetchall()
            assert_same_rows(client.sql(over_files(query)).rows, expected, is_ordered, query)


@pytest.mark.parametrize("equipped", [[], ["node3"]])
def test_a_bad_line_stops_the_query_or_is_counted(ssh, equipped):
    ssh.send_duckdb(equipped)
    put_logs(ssh)
    path = ssh.put(2, "b.log", LINE.format(0, "x", 200) + "oops\n")
    query = f"select count(*) from {LOGS}"
    error = sql(ssh, query, status=1).stderr
    assert f"{path}, line 2" in error and "node3" in error
    assert sql(ssh, query, "--skip-bad").lines[1:] == ["7"]
    assert [(bad["path"], bad["line"]) for bad in ssh.manifest()["bad_records"]] == [(str(path), 2)]
    assert sql(ssh, query, "--allow-partial", status=3).lines[1:] == ["6"]


def test_sources_of_every_kind(ssh, tmp_path):
    (tmp_path / "all.csv").write_text("n\n100\n")
    query = f"""select sum(n), count(distinct _host) from read_csv(
        [source('echo n; echo 1'), shared('{tmp_path}/all.csv'), upload('-')])"""
    assert sql(ssh, query, stdin=b"n\n1000\n").lines[1:] == ["1103\t3"]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("select 1\nfrom t wher x", "from t wher x\n" + " " * 22 + "^"),
        (f"select staus from {LOGS}", "client, user, time, method, url, protocol, status"),
        ("from logs", "there is no table logs"),
        ("select 1; select 2", "one SELECT"),
        ("copy (select 1) to 'x'", "one SELECT"),
        ("from read_text('/etc/passwd')", "only through sshmr's own tables"),
        ("from 'https://example.com/a.csv'", "fetch nothing from the network"),
        ("from 'absent*.csv'", "no file matches absent*.csv"),
        ("from read_csv('in', sepp = ';')", "no option sepp"),
        pytest.param("select " + "1+" * 500 + "1", "more than 400 levels", id="deep"),
        pytest.param("select " + "1+" * 3000 + "1", "more than 400 levels", id="deeper"),
    ],
)
def test_mistakes_show_before_any_map(local, query, message):
    put_logs(local)
    assert message in sql(local, query, status=2).stderr
    assert not any(path.stat().st_size for path in local.root.glob("state/sshmr/jobs/*/history"))


def test_spark_is_refused(local):
    assert "does not run on Spark" in sql(local, "select 1", "--spark", "local", status=2).stderr


def test_output_formats(local):
    local.write("t.csv", 'n,s\n9007199254740993,"a,""b"\n0,\n')
    local.write(
        "q.sql", "-- totals\nselect sum(n) as n, s from 't.csv' group by s order by n desc;"
    )
    assert sql(local, "-f", "q.sql").stdout == b'n\ts\n9007199254740993\ta,"b\n0\t\n'
    assert (
        sql(local, "-f", "q.sql", "--output-format", "csv").stdout
        == (local.folder / "t.csv").read_bytes()
    )
    lines = sql(local, "-f", "q.sql", "--output-format", "jsonl").lines
    assert list(map(json.loads, lines)) == [{"n": 2**53 + 1, "s": 'a,"b'}, {"n": 0, "s": None}]
    sql(local, "-f", "q.sql", "--output-format", "parquet", "-o", "out")
    parts = duckdb.sql(f"from read_parquet('{local.folder}/out/part-*')")
    assert parts.fetchall() == [(2**53 + 1, 'a,"b'), (0, None)]
    assert (local.folder / "out" / "_SUCCESS").exists()
    assert sql(local, "select n from 't.csv' where false").stdout == b"n\n"


def test_a_terminal_gets_a_table(local):
    leader, follower = pty.openpty()
    query = "from (values (1, e'\\x1b[2J'), (100, null)) t(n, text)"
    local.finish(local.spawn("sql", query, stdout=follower))
    os.close(follower)
    shown = os.read(leader, 1000).decode().split("\r\n")
    os.close(leader)
    assert shown == ["  n  text", "───  ───────", "  1  \\x1b[2J", "100  NULL", ""]


def test_a_value_past_the_sample_widens_the_type(local):
    local.write("t.csv", "n\n" + "1000000\n" * 200_000 + "1.5\n")
    local.write("t.json", '{"n": 1000000}\n' * 100_000 + '{"late": 2}\n')
    outcome = sql(local, "select sum(n) from 't.csv'")
    assert outcome.lines[1:] == ["200000000001.5"] and "starting again" in outcome.stderr
    assert sql(local, "select sum(late) from 't.json'").lines[1:] == ["2"]
    assert job_folders(local) == []


def test_a_bare_limit_stops_early(local):
    local.write("log", "line\n" * 4_000_000)
    assert sql(local, "from read_lines('log') limit 2").lines == ["line"] * 3
    assert local.manifest()["inputs"][0]["bytes"] < 20_000_000


def test_incremental_maps_only_what_is_new(local):
    put_logs(local)
    query = f"select status, count(*) from {LOGS} group by 1 order by 1", "--incremental"
    assert sql(local, *query).lines[1:] == ["200\t3", "500\t3"]
    local.put(0, "0.log", LINE.format(0, "x", 404))
    assert sql(local, *query).lines[1:] == ["200\t3", "404\t1", "500\t3"]
    assert local.manifest()["tasks"]["cached_maps"] == 3
    map_only = f"select status from {LOGS} where status > 400", "--incremental"
    for cached in (0, 4):
        assert sorted(sql(local, *map_only).lines[1:]) == ["404", "500", "500", "500"]
        assert local.manifest()["tasks"].get("cached_maps", 0) == cached


def test_the_library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = sshmr.sql(
        """select 1.10 as d, date '2026-01-02' as day, interval 90 minute as span,
        '\\xff'::blob as b, map([1], [{t: timestamptz '2026-01-02 03:04:05.5+01'}]) as m,
        unnest([1, null]) as n"""
    )
    stamp = datetime(2026, 1, 2, 2, 4, 5, 500_000, timezone.utc)
    row = Decimal("1.10"), date(2026, 1, 2), timedelta(minutes=90), b"\xff", {1: {"t": stamp}}
    assert table.columns == ["d", "day", "span", "b", "m", "n"]
    assert table.rows == [(*row, 1), (*row, None)]
    assert str(table.df()["n"].dtype) == "Int64"
    with pytest.raises(sshmr.UsageError, match="no meaning for a query"):
        sshmr.sql("select 1", mapper="cat")


def test_tasks_cover_every_byte_once():
    from sshmr.job.plan import PlannedFile, plan_maps

    rng = random.Random(1)
    for _ in range(200):
        views = [
            {
                "size": rng.choice([0, 1, rng.randrange(1 << 30)]),
                "compressed": packed,
                "splittable": not packed,
            }
            for packed in rng.choices([True, False], k=rng.randint(1, 9))
        ]
        files = [PlannedFile({rng.choice("ab"): view}) for view in views]
        tasks = plan_maps(files, {"a": rng.randint(1, 8), "b": 2}, count=planning.count_maps)
        assert all(len({files[part.file].hosts for part in task}) == 1 for task in tasks)
        for number, view in enumerate(views):
            parts = [part for task in tasks for part in task if part.file == number]
            assert [0, *(part.end for part in parts)] == [*(p.start for p in parts), view["size"]]
            assert view["splittable"] or len(parts) == 1
