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
