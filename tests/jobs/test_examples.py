import csv
import runpy
import subprocess
import sys

import networkx
import numpy
import pytest
from networkx.algorithms.link_analysis.pagerank_alg import _pagerank_python
from PIL import Image

from tests.support import examples
from tests.support.pythons import oldest_and_newest
from tests.support.site import EXAMPLES, real_data
from tests.support.tiers import require
from tests.support.wheels import numpy_wheels, only_from


def test_every_example_is_listed():
    present = {path.name for path in EXAMPLES.iterdir() if path.suffix in (".py", ".c")}
    tested_below = {"kmeans.py", "sweep.py", "thumbnails.py"}
    assert present == {example.source for example in examples.ALL} | tested_below


@pytest.mark.parametrize("example", examples.ALL, ids=lambda example: example.source)
def test_example(local, example):
    for host, (name, content) in enumerate(example.files.items()):
        local.put(host, name, content)
    assert local.run(*example.arguments(local.folder), "-i", "in").lines == example.expected


def run_script(site, name):
    command = [sys.executable, EXAMPLES / name, site.inventory]
    done = subprocess.run(command, cwd=site.folder, env=site.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [list(map(float, line.split("\t"))) for line in done.stdout.splitlines()]


def test_kmeans_on_two_other_pythons_without_numpy_equals_a_local_run(make_site):
    site, pythons = make_site(2), oldest_and_newest()
    ask = "import sys, importlib.util as u; print(sys.version_info[1], not u.find_spec('numpy'))"
    answers = [subprocess.check_output([python, "-c", ask]).split() for python in pythons]
    minors = {int(minor) for minor, lacks_numpy in answers if lacks_numpy == b"True"}
    require("three Pythons", len(minors - {sys.version_info[1]}) == 2, "use .ci/install's")
    servers = site.cluster.servers
    site.configure({s.name: {"python": p} for s, p in zip(servers, pythons, strict=True)})
    site.env.update(only_from(numpy_wheels(*minors), site.root / "cache"))

    points = numpy.concatenate(runpy.run_path(EXAMPLES / "kmeans.py")["make_points"]())
    centres = points[:4]
    for _ in range(10):
        labels = numpy.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
        centres = numpy.array([points[labels == label].mean(axis=0) for label in range(4)])
    numpy.testing.assert_allclose(run_script(site, "kmeans.py"), centres, rtol=0, atol=1e-9)
    assert len(site.leftovers()) == 2  # the caches
    site.sshmr("clean")
    assert site.leftovers() == []


def test_the_sweep_agrees_with_queueing_theory_and_needs_no_host_again(make_site):
    site = make_site(1)
    rows = run_script(site, "sweep.py")
    assert len(rows) == 12
    for load, _, wait in (row for row in rows if row[1] == 1):
        assert wait == pytest.approx(load / (2 * (1 - load)), rel=0.25)
    site.configure(python="/absent")
    assert run_script(site, "sweep.py") == rows


def test_thumbnails(make_site):
    site = make_site(2, settings={"python": sys._base_executable})  # which pillow is sent to
    site.env.update(only_from(site.folder, site.root / "cache"))
    (site.folder / "photos").mkdir()
    for n in range(1, 5):
        Image.new("RGBA", (512, 128 * n), "red").save(site.folder / "photos" / f"{n}.png")
    site.run(EXAMPLES / "thumbnails.py", "--format", "path", "--upload", "photos/*", "-o", "small")
    made = {path.name: Image.open(path).size for path in site.folder.glob("small/files/*")}
    assert made == {f"{n}.png.jpg": (128, 32 * n) for n in range(1, 5)}
    assert "pillow" in site.manifest()["packages"]["versions"]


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
