"""The recipes of docs/incidents.md, run as they are printed against the real programs."""

import gzip
import os
import shutil
import subprocess
import time

import pytest

from tests.jobs.test_manual import blocks, shell
from tests.support.tiers import require

JOURNAL_REMOTE = "/lib/systemd/systemd-journal-remote"
MARKS = [
    "time_bucket",
    "message_pattern",
    "--sort",
    "--follow",
    "$?",
    "journalctl",
    "docker",
    "sudo",
]


def recipe(site, mark):
    [command] = [block for block in blocks("docs/incidents.md", "sh") if mark in block]
    here = command.replace("-H @web", f"-c {site.inventory}").replace(
        "--follow", "--follow --limit 1"
    )
    return shell(site, here.replace("/var/log", "in")).splitlines()


@pytest.fixture
def site(make_site):
    return make_site(1)


def test_every_recipe_has_a_test():
    assert len(blocks("docs/incidents.md", "sh")) == len(MARKS)


def test_an_investigation(site):
    def ago(minutes, form="%Y-%m-%dT%H:%M:%SZ"):
        return time.strftime(form, time.gmtime(time.time() - 60 * minutes))

    served = [(90, "/", 500), (30, "/", 200), (20, "/?id=req-7f3a", 502)]
    line = '::1 - - [{}] "GET {} HTTP/1.1" {} 5 "-" "curl/8.5"\n'.format
    access = [line(ago(age, "%d/%b/%Y:%H:%M:%S +0000"), *rest) for age, *rest in served]
    site.put(0, "nginx/access.log", "".join(access))
    old = f"{ago(1500)} INFO cart 7 saved\n{ago(21)} ERROR req-7f3a took 30.1s\n  at Pool.get\n"
    site.put(0, "app/api.log.1.gz", gzip.compress(old.encode()))
    new = [f"{ago(19)} INFO req-7f3a ends", f"{ago(9)} INFO cart 81 saved"]
    new.append(f"{ago(2)} ERROR req-0b1c took 9s")
    site.put(0, "app/api.log", "\n".join([*new, ""]))
    assert [row.split("\t")[1:] for row in recipe(site, "time_bucket")[1:]] == [["node1", "1"]]
    assert recipe(site, "message_pattern")[1:] == [
        "<time> ERROR req-<n> took <n>s\t2",
        "<time> INFO req-<n> ends\t1",
    ]
    path = [found.split(":", 3)[3] for found in recipe(site, "--sort")]
    assert path == [*old.splitlines()[1:], access[2].strip(), new[0]]
    assert [found.split(":", 2)[2] for found in recipe(site, "--follow")] == [f"3:{new[2]}"]
    assert recipe(site, "$?") == []
    site.put(0, "app/db.log", f"{ago(1)} OutOfMemoryError\n")
    assert recipe(site, "$?") == ["look at web"]


def test_journalctl(site):
    require("journal", os.path.exists(JOURNAL_REMOTE), "install systemd-journal-remote")
    entries = [(7200, "app", "ERROR old"), (9, "app", "ERROR a"), (8, "db", "ERROR b")]
    export = "".join(
        f"__REALTIME_TIMESTAMP={int((time.time() - age) * 1e6)}\n"
        f"__MONOTONIC_TIMESTAMP={9999 - age}\n"
        f"_BOOT_ID={unit[0] * 32}\n_HOSTNAME=h\n_SYSTEMD_UNIT={unit}.service\nMESSAGE={text}\n\n"
        for age, unit, text in [*entries, (7, "app", "fine"), (6, "app", "ERROR c")]
    )
    journal = site.root / "test.journal"
    subprocess.run([JOURNAL_REMOTE, "-o", journal, "-"], input=export.encode(), check=True)
    wrapper = f'#!/bin/sh\nexec {shutil.which("journalctl")} --file {journal} "$@"\n'
    site.write(site.cluster.servers[0].bin_dir / "journalctl", wrapper).chmod(0o755)
    assert recipe(site, "journalctl") == ["node1\t2"]
    for table, style in (
        ("read_syslog", "short"),
        ("read_syslog", "short-iso"),
        ("read_log", "json"),
    ):
        query = f"select count(*) from {table}(source('journalctl -o {style}'))"
        assert site.sshmr("sql", "-c", site.inventory, "--since", "1h", query).lines[1] == "4"


def test_sudo(site):
    allowed = shutil.which("sudo") and subprocess.run(["sudo", "-n", "true"]).returncode == 0
    require("sudo", allowed, "install sudo, and allow it without a password")
    site.put(0, "auth.log", "Accepted\nFailed password for a\n")
    site.put(0, "auth.log.2.gz", gzip.compress(b"Failed password for b\n"))
    found = [line.split(":", 2)[2] for line in recipe(site, "sudo")]
    assert found == ["2:Failed password for a", "3:Failed password for b"]
