"""--keep-remote: the manifest names only parts that are there, and nothing removes those."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.faults.gates import answer, history, repeated_tasks
from tests.support.site import wait_for

KEEP = ("--keep-remote", "-o", "out")


def kept_lines(site, output="out"):
    parts = json.loads((site.folder / output / "_MANIFEST.json").read_text())["parts"]
    return sorted(line for part in parts for line in Path(part["path"]).read_text().splitlines())


def start_until_the_other_has_kept_its_parts(rig, *options, **source):
    job = rig.start(*KEEP, *options, hold=["reduce"], **source)
    wait_for(lambda: len(history(rig.site, "collect", outcome="done")) == 2, "the other's parts")
    wait_for(lambda: len(rig.gates.held("reduce")) == 2, "the other's pieces to have arrived")
    return job


@pytest.mark.parametrize("loss", ["wiped", "overwritten"])
def test_a_part_that_is_lost_while_the_job_runs_is_made_again(rig, loss):
    job = start_until_the_other_has_kept_its_parts(rig)
    if loss == "wiped":
        for folder in list(rig.other.work_dir.iterdir()):
            shutil.rmtree(folder.rename(rig.other.root / folder.name))
    else:
        part = min(rig.other.work_dir.glob("sshmr-output-*/*"))
        part.write_bytes(part.read_bytes().swapcase())
    rig.gates.open("reduce")
    rig.site.finish(job)
    assert kept_lines(rig.site) == answer(rig.files)


def test_a_part_that_is_lost_before_a_resume_is_put_back(rig):
    job = start_until_the_other_has_kept_its_parts(rig)
    job.send_signal(signal.SIGINT)
    rig.site.finish(job, 130)
    shutil.rmtree(next(rig.other.work_dir.glob("sshmr-output-*")))
    rig.gates.open("reduce")
    rig.site.sshmr("resume")
    assert kept_lines(rig.site) == answer(rig.files)
    assert repeated_tasks(rig.site) == []


def test_parts_on_a_lost_host_fail_the_job_until_it_is_back(rig):
    job = start_until_the_other_has_kept_its_parts(rig, "--host-timeout", 1)
    rig.other.stop()
    rig.gates.open("reduce")
    assert "lost node1" in rig.site.finish(job, 1).stderr
    assert not (rig.site.folder / "out").exists()
    rig.other.start()
    rig.site.sshmr("resume")
    assert kept_lines(rig.site) == answer(rig.files)


def test_parts_on_a_lost_host_move_where_the_input_allows(rig):
    for name, text in rig.files.items():
        folder = rig.site.write(f"all/{name}", text).parent
    source = ("--upload", folder)
    job = start_until_the_other_has_kept_its_parts(rig, "--host-timeout", 1, source=source)
    rig.other.stop()
    rig.gates.open("reduce")
    rig.site.finish(job)
    assert {part["host"] for part in rig.site.manifest()["parts"]} == {"node2"}
    assert kept_lines(rig.site) == answer(rig.files)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=str)
def test_a_job_that_is_stopped_after_publishing_is_done(rig, number):
    site = rig.site
    rig.other_gates.close("reduce")
    job = rig.start(*KEEP, "-n", 1, hold=["login"])
    rig.other_gates.wait("reduce")
    # The victim holds no part, so it keeps the coordinator waiting only after the publishing.
    rig.victim.login_script = "gate login"
    rig.victim.restart()
    rig.gates.wait("login")  # or the job might end before it tries to reconnect
    rig.other_gates.open("reduce")
    wait_for(lambda: len(rig.gates.held("login")) == 2, "the last visit")
    job.send_signal(number)
    rig.gates.open("login")
    outcome = site.finish(job, 0 if number == signal.SIGINT else -number)
    assert "resume" not in outcome.stderr
    assert json.loads(site.sshmr("jobs", "--json").stdout)[0]["state"] == "done"

    (site.folder / "out").rename(site.folder / "moved")
    site.sshmr("clean")
    assert kept_lines(site, "moved") == answer(rig.files)


@pytest.mark.parametrize("command", ["resume", "clean"])
@pytest.mark.parametrize("renamed", [False, True])
def test_a_crash_on_either_side_of_the_rename(rig, command, renamed):
    site = rig.site
    site.finish(rig.start(*KEEP, hold=()))
    (site.record() / "status.json").write_text('{"state": "running"}')
    (site.folder / "out").rename(
        site.folder / ("moved" if renamed else f".sshmr-{site.record().name}")
    )

    site.sshmr(command)
    state = json.loads(site.sshmr("jobs", "--json").stdout)[0]["state"]
    if renamed or command == "resume":
        (output,) = site.folder.iterdir()
        assert (state, output.name) == ("done", "moved" if renamed else "out")
        assert kept_lines(site, output) == answer(rig.files)
    else:
        assert (state, site.leftovers(), list(site.folder.iterdir())) == ("interrupted", [], [])
    assert repeated_tasks(site) == []
