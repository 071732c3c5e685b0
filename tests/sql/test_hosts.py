"""Known answers over SSH, hosts that fail, and the bound on memory."""

import shutil

import duckdb
import pytest

import sshmr
from sshmr.scheduler.messages import Won
from sshmr.store.record import JobRecord
from tests.faults.gates import Gates
from tests.sql.test_jobs import job_folders, sql
from tests.support.site import real_data

WORDS = r"""select word, count(*) as n from (
    select unnest(regexp_extract_all(line, '\pL+')) as word from read_lines('in/pg-*'))
    group by word"""
FLIGHTS = "'in/flights-airport.csv'"
STATUSES = {200: 9126, 304: 445, 404: 213, 301: 164, 206: 45, 500: 3, 403: 2, 416: 2}
KNOWN_ANSWERS = {
    f"select sum(n), count(*) from ({WORDS})": [(623_948, 22_107)],
    f"{WORDS} order by word limit 3": [("A", 509), ("ABOUT", 2), ("ACT", 8)],
    """select histogram(status), sum(bytes), count(*) - count(bytes)
        from read_access_log('in/access.log')""": [
        (STATUSES, 2_747_282_740, 669)
    ],
    f"""select count(*), sum(count), mode(origin) from {FLIGHTS}
        join 'in/airports.csv' a on origin = a.iata
        join 'in/airports.csv' b on destination = b.iata""": [(5366, 7_009_728, "ATL")],
    f"""select destination from {FLIGHTS} except select origin from {FLIGHTS}
        union select iata from 'in/airports.csv' where iata like '0E%' order by 1""": [
        ("0E0",), ("0E8",), ("CYS",), ("OGD",)
    ],
    "select histogram(status), count_if(chr(10) in replaces) from 'in/terms.csv'": [
        ({"deprecated": 271, "recommended": 244, "superseded": 94}, 11)
    ],
    """select count(*) from (from 'in/delta_byte_array.parquet'
        intersect all from 'in/delta_byte_array_expect.csv')""": [(1000,)],
    "select bool_col, count(*) from 'in/alltypes*.parquet' group by 1 order by 1": [
        (False, 3650), (True, 3650)
    ],
}  # fmt: skip


def test_the_known_answers(make_site):
    site = make_site(2)
    files = sorted(real_data("books").parent.glob("*/*.*"))
    for number, path in enumerate(files):
        site.put(number % 2, path.name, path.read_bytes())
    site.send_duckdb(["node1"])
    with sshmr.connect(cluster=site.inventory) as client:
        for query, rows in KNOWN_ANSWERS.items():
            assert client.sql(query).rows == rows, query


@pytest.mark.parametrize("books", ["made", "real"])
def test_a_host_is_killed_during_the_shuffle(make_site, books):
    """First it comes back while the job waits, without its disk. Then the job is resumed."""
    site = make_site(2, {"shuffle": "direct"})
    expected = "8\t3"
    texts = ["a b\nc a\n", "b a\n", "c c" + " " * 100]
    if books == "real":
        expected = "623948\t22107"
        texts = [path.read_bytes() for path in real_data("books").glob("pg-*")]
    for number, text in enumerate(texts):
        site.put(number % 2, f"pg-{number}", text)
    site.write("weights.csv", "weight\n1\n")  # small, so it must be sent to the new disk too
    words = WORDS.replace("count(*)", "sum(weight)")
    weighted = words.replace("group by", ", upload('weights.csv') group by")
    # --incremental gives even a small input a partition for each slot.
    arguments = ("sql", f"select sum(n), count(*) from ({weighted})", "--incremental")
    victim = site.cluster.servers[1]
    gates = Gates(victim)
    gates.close("shuffle")
    job = site.spawn(
        *arguments, "-c", site.inventory, "--host-timeout", 1 if books == "made" else 60
    )
    gates.wait("shuffle")
    victim.stop()
    if books == "made":
        assert "sshmr resume" in site.finish(job, 1).stderr
    gates.open("shuffle")
    for folder in job_folders(site):
        if folder.parent == victim.work_dir:
            shutil.rmtree(folder)
    victim.start()
    outcome = site.sshmr("resume") if books == "made" else site.finish(job)
    assert outcome.lines == ["sum(n)\tcount_star()", expected]
    assert job_folders(site) == []


def test_more_keys_than_fit_in_memory(local):
    """The keys alone are larger than --memory, in the grouping and on both sides of the join."""
    rows, memory = 1_200_000, 128 << 20
    with open(local.folder / "keys", "w") as file:
        file.writelines(f"{n:0120}\n" for n in range(rows))
    groups = "(select line, count(*) as n from read_lines('keys') group by line)"
    query = f"select count(*), sum(n) from {groups} join read_lines('keys') using (line)"
    assert sql(local, query, "--memory", memory, "--slots", 1).lines[1] == f"{rows}\t{rows}"
    facts = JobRecord(local.record()).facts()
    assert memory / 2 < max(f.report["peak_memory"] for f in facts if isinstance(f, Won)) < memory


def test_wide_rows_cross_a_shuffle(local):
    """A usual row group of them would not fit in memory."""
    with open(local.folder / "wide", "w") as file:
        file.writelines(f"{n:02000}\n" for n in range(30_000))
    query = "select count(*) from (select distinct line from read_lines('wide'))"
    assert sql(local, query, "--memory", "150M", "--slots", 1).lines[1] == "30000"


def test_medians_of_more_groups_than_fit_in_memory(local):
    """DuckDB cannot spill those, so one task takes its partitions one at a time."""
    local.write("t.csv", "id,n\n" + "".join(f"{n:030},1\n" for n in range(500_000)))
    query = "select id, median(n) as m from 't.csv' group by id"
    sql(local, query, "--memory", "16M", "--slots", 1, "-o", "out", "--output-format", "parquet")
    totals = duckdb.sql(f"select count(*), sum(m) from read_parquet('{local.folder}/out/part-*')")
    assert totals.fetchall() == [(500_000, 500_000)]
