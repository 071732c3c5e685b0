"""The report as Chromium sees it."""

import html
import json
import os
import re
import shutil
import subprocess

from sshmr.report.page import render_report
from sshmr.report.timeline import Activity
from sshmr.store.history import AttemptEvent, event_from
from sshmr.wording import size
from tests.cli.synthetic import large_record
from tests.support.tiers import require

MARKUP = "\"'><img src=x onerror=document.title=1337><script>document.title=1337<\\x2fscript>"
JOB = f"""
import sshmr

MARKUP = {MARKUP!r}.replace("\\\\x2f", "/")

def mapper(path, line):
    print("</pre>" + MARKUP + "\\x1b[2J")
    sshmr.count(MARKUP)
    yield MARKUP if line == "x" else line, 1

def reducer(key, values):
    yield key, sum(values)
"""
PROBE = """<script>addEventListener("load", () => {
  const all = (query) => [...document.querySelectorAll(query)];
  const width = () => document.querySelector(".host svg").getBoundingClientRect().width;
  const seen = {
    title: document.title,
    active: all("img, script, link, iframe, [href], [src], [onerror]").length - 1,
    text: Object.fromEntries(all("[id]").map((each) => [each.id, each.textContent.trim()])),
    bars: all("rect").filter((bar) => bar.getBBox().width > 0).map((bar) => bar.classList[0]),
    partitions: all("#partitions-1 div").map((bar) => bar.title),
    overflows: document.documentElement.scrollWidth > innerWidth,
    widths: [width(), (document.querySelector("#zoom-4").click(), width())],
  };
  document.body.textContent = JSON.stringify(seen);
})</script>"""
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --dump-dom"""


def in_browser(page, folder):
    """Without the page's policy, which would block the probe, and hide a fault in escaping."""
    require("browser", browser := shutil.which("chromium"), "install chromium")
    page, policies = re.subn(r"<meta [^>]*default-src 'none'[^>]*>", "", page)
    assert policies == 1
    (folder / "probed.html").write_text(page + PROBE)
    command = [browser, *FLAGS.split(), f"--user-data-dir={folder / 'profile'}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run([*command, (folder / "probed.html").as_uri()], capture_output=True).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom.decode(), re.S)[1]))


def test_the_figures_are_the_manifests_and_markup_stays_text(make_site, tmp_path):
    site = make_site(2, {"shuffle": "direct"})
    site.put(0, f"{MARKUP}\udcff", "x\n" * 3 + "".join(f"{n}\n" for n in range(40)))
    site.put(1, "b", "x\ny\n")
    site.write("job.py", JOB)
    site.run("job.py", "-i", "in", "-o", "out", "-n", 3)
    site.sshmr("report", "-o", "report.html")
    manifest = json.loads((site.folder / "out" / "_MANIFEST.json").read_text())
    seen = in_browser((site.folder / "report.html").read_text(), tmp_path)

    assert (seen["title"], seen["active"]) == (f"sshmr job {manifest['job']}", 0)
    text, [shuffle], tasks = seen["text"], manifest["shuffles"], manifest["tasks"]
    markup = MARKUP.replace("\\x2f", "/")
    assert markup in text["keys-1"]
    assert f"{markup}45" in text["counters"]
    assert f"</pre>{markup}\\x1b[2J" in text["logs"]
    assert f"{MARKUP}\\xff" in text["inputs"]

    direct = sum(t["bytes"] for t in manifest["transfers"] if t["route"] == "direct")
    expected = {
        "state": "done",
        "hosts": "2",
        "files": f"{manifest['files']} files",
        "tasks": str(tasks["maps"] + tasks["reduces"]),
        "bytes-read": size(sum(entry["bytes"] for entry in manifest["inputs"])),
        "records-read": f"{sum(entry['records'] for entry in manifest['inputs'])} records",
        "bytes-shuffled": size(shuffle["sent"]["bytes"]),
        "records-shuffled": f"{shuffle['sent']['records']} records",
        "records-written": str(sum(part["records"] for part in manifest["parts"])),
        "route-direct": size(direct),
    }
    assert {name: text[name] for name in expected} == expected
    assert [int(title.split()[2]) for title in seen["partitions"]] == shuffle["partitions"]
    assert seen["bars"].count("map") + seen["bars"].count("reduce") == tasks["attempts"]
    assert seen["bars"].count("copy") == sum(t["copies"] for t in manifest["transfers"])
    assert seen["widths"][1] > 4 * seen["widths"][0]
    assert not seen["overflows"]


def test_a_failed_job_has_a_report_which_replaces_only_a_report(local):
    local.put(0, "a", "k\n")
    local.run("-i", "in", "--reducer", "echo '<b>why' >&2; exit 7", "-n", 1, status=1)
    local.write("report.html", '<meta name="generator" content="sshmr">')
    local.sshmr("report", "-o", "report.html")
    page = (local.folder / "report.html").read_text()
    assert "The job failed: the reducer failed (3 attempts)." in page
    assert page.count('<rect class="reduce failed"') == 3
    assert 'id="tasks">1 of 2<' in page
    assert "&lt;b&gt;why" in page
    assert "is no report" in local.sshmr("report", "-o", "in/0/a", status=2).stderr
    assert (local.folder / "in/0/a").read_text() == "k\n"


def test_10000_tasks_make_a_modest_page_that_names_the_slow_host():
    page = render_report(large_record())
    assert len(page) < 4 << 20
    assert page.count('<rect class="map') == 10_000
    assert page.count('<rect class="map straggler') == 200
    assert re.search(r"waiting for web008, whose tasks took (3\.9|4\.\d) times as long", page)


def test_the_pause_before_a_resume_is_left_out():
    def attempt(epoch, start, end):
        return AttemptEvent(task="m0", stage=0, host="a", epoch=epoch, start=start, end=end)

    activity = Activity([attempt(1, 100, 110), attempt(2, 9000, 9010)], 100, 9010)
    assert 20 < activity.seconds < 21
    assert [round(span.seconds, 6) for span in activity.spans] == [10, 10]
    assert abs(sum(activity.load(("map",), 50)) * activity.seconds / 50 - 20) < 1e-6


def test_an_early_merge_in_a_released_history_is_still_drawn():
    stored = {"type": "merge", "id": "", "host": "a", "epoch": 0, "start": 11.0, "end": 13.0}
    [span] = Activity([event_from(stored)], 10.0, 14.0).spans
    assert (span.kind, span.start, span.end) == ("merge", 1, 3)
