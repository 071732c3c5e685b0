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
MARKS = ["req-7f3a '/var", "--limit", "--record-start", "journalctl", "docker logs", "sudo"]


def recipe(site, mark):
    [command] = [block for block in blocks("docs/incidents.md", "sh") if mark in block]
    here = command.replace("-H 'web[01-20]'", f"-c {site.inventory}")
    return shell(site, here.replace("/var/log", "in")).splitlines()


@pytest.fixture
def site(make_site):
    return make_site(1)


def test_every_recipe_has_a_test():
    assert len(blocks("docs/incidents.md", "sh")) == len(MARKS)


def test_searching(site):
    log = "2026-03-02 ERROR req-7f3a Timed out\n  TimeoutException\n" + "2026- timed out\n" * 30
    path = site.put(0, "app/api.log.2.gz", gzip.compress(log.encode()))
    first = f"node1:{path}:1:2026-03-02 ERROR req-7f3a Timed out"
    assert recipe(site, MARKS[0]) == [first]
    assert len(recipe(site, "--limit")) == 20
    os.utime(site.put(0, "app/old.log", log), (0, 0))
    assert recipe(site, "--record-start") == [first, f"node1:{path}:2:  TimeoutException"]


def test_journalctl(site):
    require("journal", os.path.exists(JOURNAL_REMOTE), "install systemd-journal-remote")
    entries = [(7200, "app", "ERROR old"), (9, "app", "ERROR a"), (8, "db", "ERROR b")]
    export = "".join(
        f"__REALTIME_TIMESTAMP={int((time.time() - age) * 1e6)}\n"
        f"__MONOTONIC_TIMESTAMP={9999 - age}\n"
        f"_BOOT_ID={'a' * 32}\n_SYSTEMD_UNIT={unit}.service\nMESSAGE={text}\n\n"
        for age, unit, text in [*entries, (7, "app", "fine"), (6, "app", "ERROR c")]
    )
    journal = site.root / "test.journal"
    subprocess.run([JOURNAL_REMOTE, "-o", journal, "-"], input=export.encode(), check=True)
    wrapper = f'#!/bin/sh\nexec {shutil.which("journalctl")} --file {journal} "$@"\n'
    site.write(site.cluster.servers[0].bin_dir / "journalctl", wrapper).chmod(0o755)
    assert recipe(site, "journalctl") == ["node1\t2"]


def test_sudo(site):
    allowed = shutil.which("sudo") and subprocess.run(["sudo", "-n", "true"]).returncode == 0
    require("sudo", allowed, "install sudo, and allow it without a password")
    site.put(0, "auth.log", "Accepted\nFailed password for a\n")
    site.put(0, "auth.log.2.gz", gzip.compress(b"Failed password for b\n"))
    found = [line.split(":", 2)[2] for line in recipe(site, "sudo")]
    assert found == ["2:Failed password for a", "3:Failed password for b"]
