"""What the planner's choices mean for a real job: its bytes, its receipt and its result."""

import hashlib
import json

import duckdb
import pytest

import sshmr
from sshmr.query import downloads, fetching, planning
from sshmr.query.compiler import Compiler
from sshmr.query.planner.relations import Rewrite
from sshmr.scheduler import transfers
from tests.sql.test_jobs import job_folders, sql

ROWS = 30_000  # on each host


def write(path, query):
    path.parent.mkdir(exist_ok=True)
    duckdb.sql(f"copy ({query}) to '{path}'")


@pytest.fixture
def shop(ssh, monkeypatch):
    """A client, and DuckDB over the same files. Over 1,000 rows count as many."""
    monkeypatch.setattr(downloads, "ENGINE_BYTES", -1)
    monkeypatch.setattr(planning, "PARTITION_BYTES", 1)
    monkeypatch.setattr(fetching, "FEW_ROWS", 1000)
    monkeypatch.setattr(transfers, "BYTES_PER_HOST", 1)
    monkeypatch.setattr(transfers, "BYTES_PER_TASK", 1)
    for host in range(3):
        ids = f"from range({host * ROWS}, {(host + 1) * ROWS}) t(id)"
        customer = "if(id % 10 < 7, 7, id) as customer"
        write(ssh.data_dir(host) / "sales.csv", f"select id, {customer}, id % 100 as day {ids}")
        write(ssh.data_dir(host) / "people.parquet", f"select id, md5(id::text) as name {ids}")
    write(ssh.data_dir(0) / "days.csv", "select id as day, id // 10 as week from range(100) t(id)")
    with sshmr.connect(cluster=ssh.inventory, slots=1) as client:

        def ask(query, **options):
            result = client.sql(query.replace("@", ""), **options)
            everywhere = query.replace("@", f"{ssh.data_dir(0)}/".replace("node1", "node*"))
            assert "output" in options or result.rows == duckdb.sql(everywhere).fetchall()
            return result.manifest

        yield ask
    assert job_folders(ssh) == []


def shuffled_rows(manifest):
    return sum(shuffle["sent"]["records"] for shuffle in manifest["shuffles"])


def test_small_sides_and_subqueries_spare_the_shuffle(shop):
    selective = """select count(*), min(name)
        from '@sales.csv' s, '@people.parquet' p, '@days.csv' d
        where s.id = p.id and s.day = d.day and week = 3"""
    for options in ({}, {"allow_partial": True}):
        manifest = shop(selective, **options)
        assert shuffled_rows(manifest) == 3 and manifest["broadcast_bytes"] > 0
        assert sum(entry["records"] for entry in manifest["inputs"]) == 6 * ROWS + 100
    above = """select count(*) from '@sales.csv' s
        where id > (select avg(id) from '@sales.csv' t where t.day = s.day)"""
    manifest = shop(above)
    assert shuffled_rows(manifest) == 3
    assert sum(entry["records"] for entry in manifest["inputs"]) == 3 * ROWS


def test_a_copy_has_no_rows_of_a_file_that_the_job_goes_without(shop, ssh):
    """The subquery alone could read the file, since only its other column is bad."""
    (ssh.data_dir(0) / "t1.csv").write_text("a,b\n1,1\n")
    (ssh.data_dir(1) / "t2.csv").write_text("a,b\n9,x\n")
    table = "read_csv('t?.csv', types = {b: 'INT'})"
    query = f"select b, (select max(a) from {table}) from {table}"
    outcome = sql(ssh, query, "--allow-partial", status=3)
    assert outcome.lines[1:] == ["1\t1"]


def test_a_common_key_is_spread(shop, monkeypatch):
    monkeypatch.setattr(fetching, "ROW_BYTES", 1 << 18)
    query = """select count(*), max(name) from '@sales.csv' s
        left join '@people.parquet' p on customer = p.id"""
    partitions = shop(query)["shuffles"][0]["partitions"]
    assert len(partitions) == 3 and max(partitions) < 0.45 * sum(partitions)
    monkeypatch.setattr(Compiler, "rewrites", Rewrite.ALL ^ Rewrite.SALT)
    assert max(shop(query)["shuffles"][0]["partitions"]) > 0.5 * sum(partitions)


def test_a_sort_by_ranges_gives_one_part(shop, tmp_path):
    query = "select name, id from '@people.parquet' order by name desc"
    assert len(shop(query)["shuffles"][0]["partitions"]) == 3
    manifest = shop(query, output=tmp_path / "out", output_format="csv")
    content = (tmp_path / "out" / "part-00000").read_bytes()
    header, *lines = content.decode().splitlines()
    assert header == "name,id" and lines == sorted(lines, reverse=True)
    (part,) = manifest["parts"]
    assert (part["records"], part["sha256"]) == (len(lines), hashlib.sha256(content).hexdigest())
    assert len(lines) == 3 * ROWS and len(manifest["shuffles"][0]["partitions"]) == 3
    assert json.loads((tmp_path / "out" / "_MANIFEST.json").read_text())["parts"] == [part]


def test_the_summary_names_a_crowded_task(local):
    local.write("t.csv", "n\n" + "1\n" * 150_000)
    outcome = sql(local, "select count(*) from (select lag(n) over () from 't.csv')", "--slots", 2)
    assert "one task of reduce 1 got 150,000 of 150,000 rows" in outcome.stderr


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_paths_prune_files(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    for day in range(1, 5):
        write(tmp_path / f"day=2026-01-0{day}" / f"t.{kind}", f"select {day} as n")
    table = f"'*/t.{kind}'"
    with sshmr.connect() as client:
        for query, pruned in {
            f"select sum(n) from {table} where day >= '2026-01-03' and n > 0": 2,
            f"select sum(n) from {table} where day > current_date + 36500": 3,
            f"select sum(n) from {table} where day = '2026-01-01' or n = 4": 0,
            f"""with t as (from {table}) select sum(a.n * b.n) from t a, t b
                where a.day = '2026-01-02' and day(b.day) = 3""": 2,
            f"""select sum(r) from (select *, rank() over (order by n) as r from {table})
                where day = '2026-01-04'""": 0,
            f"""select count(*) from {table} a left join {table} b
                on a.n = b.n and a.day = '2026-01-01' where b.day is null""": 0,
        }.items():
            result = client.sql(query)
            assert result.rows == duckdb.sql(query).fetchall(), query
            assert result.manifest["pruned_files"] == pruned == 4 - len(result.manifest["inputs"])


def test_one_host_needs_no_shuffle_while_its_memory_lasts(local):
    write(local.folder / "t.parquet", "select id, md5(id::text) as name from range(400000) t(id)")
    write(local.folder / "u.parquet", "select 7 as id")
    query = "select name from 't.parquet' join 'u.parquet' using (id)"
    assert sql(local, query).lines[1:] == [hashlib.md5(b"7").hexdigest()]
    manifest = local.manifest()
    assert manifest["shuffles"] == [] and len(manifest["inputs"]) == 2
    medians = "select sum(m) from (select median(id % 2) as m from 't.parquet' group by name)"
    outcome = sql(local, medians, "--memory", "16M", "--slots", 1)
    assert outcome.lines[1:] == ["200000.0"] and "starting again, in tasks" in outcome.stderr


def test_a_damaged_page_is_its_files_fault(local):
    for name in "ab":
        write(local.folder / f"{name}.parquet", "select md5(id::text) as h from range(50000) t(id)")
    with open(local.folder / "b.parquet", "r+b") as file:
        file.seek(2000)
        file.write(b"\xff" * 300_000)
    query = "select count(*), max(h) from '*.parquet'"
    assert "b.parquet" in sql(local, query, status=1).stderr
    assert sql(local, query, "--allow-partial", status=3).lines[1].startswith("50000\t")
