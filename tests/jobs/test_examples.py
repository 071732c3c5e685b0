import csv

import networkx
import pytest
from networkx.algorithms.link_analysis.pagerank_alg import _pagerank_python

from tests.support import examples
from tests.support.site import EXAMPLES, real_data


def test_every_example_is_listed():
    present = {path.name for path in EXAMPLES.iterdir() if path.suffix in (".py", ".c")}
    assert present == {example.source for example in examples.ALL}


@pytest.mark.parametrize("example", examples.ALL, ids=lambda example: example.source)
def test_example(local, example):
    for host, (name, content) in enumerate(example.files.items()):
        local.put(host, name, content)
    assert local.run(*example.arguments(local.folder), "-i", "in").lines == example.expected


def test_known_answers_of_the_log(site):
    lines = real_data("logs/access.log").read_bytes().splitlines(keepends=True)
    for host in range(3):
        site.put(host, "access.log", b"".join(lines[host::3]))
    rows = [line.split("\t") for line in site.run(EXAMPLES / "log_report.py", "-i", "in").lines]
    expected = {200: 9126, 304: 445, 404: 213, 301: 164, 206: 45, 500: 3, 403: 2, 416: 2}
    assert {int(status): int(count) for status, count, _ in rows} == expected
    assert sum(int(size) for _, _, size in rows) == 2_747_282_740
    assert sum(entry["records"] for entry in site.manifest()["inputs"]) == 10_000

    sizes = ("-i", "in", "--mapper", """awk '{ print "all\\t" $10 }'""")
    assert "value '-'" in site.run(*sizes, "--aggregate", "sum", status=1).stderr
    dashes = ("-i", "in", "--mapper", """awk '$10 == "-" { print $10 }'""", "--aggregate", "count")
    assert site.run(*dashes).table == {"-": "669"}


def test_known_answers_of_the_flights(site):
    routes = real_data("flights/flights-airport.csv")
    site.put(0, "routes.csv", routes.read_bytes())
    site.put(1, "airports.csv", real_data("flights/airports.csv").read_bytes())
    joined = site.run(EXAMPLES / "join.py", "--format", "csv", "-i", "in")
    rows = [line.split("\t") for line in joined.lines]
    assert len(rows) == 5366
    assert sum(int(row[3]) for row in rows) == 7_009_728
    assert "null" not in {row[1] for row in rows}

    table = ("--format", "csv", "--upload", routes)
    busiest = site.run(*table, "--mapper", "cut -f1,2", "--aggregate", "distinct", "--top", "1")
    assert busiest.table == {"ATL": "173"}
    codes = site.run("--format", "csv", "-i", "in/**/airports.csv", "--mapper", "cut -f1").lines
    assert {"0E0", "0E8"} <= set(codes)

    with routes.open() as file:
        graph = networkx.DiGraph(
            (row["origin"], row["destination"]) for row in csv.DictReader(file)
        )
    assert graph.out_degree("CYS") == graph.out_degree("OGD") == 0
    expected = None
    for _ in range(10):  # a tolerance that any step meets makes each call one iteration
        expected = _pagerank_python(graph, nstart=expected, max_iter=1, tol=1e9)
    ranks = site.run(EXAMPLES / "pagerank.py", *table).table
    assert len(ranks) == 305
    assert {name: float(rank) for name, rank in ranks.items()} == pytest.approx(expected, abs=1e-8)


def test_known_answers_of_the_terms(site):
    site.put(2, "terms.csv", real_data("table/terms.csv").read_bytes())
    counted = site.run("--format", "csv", "-i", "in", "--mapper", "cut -f3", "--aggregate", "count")
    assert counted.table == {"deprecated": "271", "recommended": "244", "superseded": "94"}
