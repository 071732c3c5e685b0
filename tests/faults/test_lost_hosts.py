import shutil

import pytest

from tests.faults.gates import answer, history
from tests.support.site import wait_for

IMPATIENT = ("--host-timeout", 1)


def lose_victim(rig, job, stage, status):
    rig.gates.wait(stage)
    rig.victim.stop()
    outcome = rig.site.finish(job, status)
    rig.gates.open(stage)
    return outcome


@pytest.mark.parametrize(("option", "stage"), [("--shared-input", "reduce"), ("--upload", "map")])
def test_input_that_others_can_read_moves(rig, option, stage):
    for name, text in rig.files.items():
        folder = rig.site.write(f"all/{name}", text).parent
    job = rig.start(*IMPATIENT, hold=[stage], source=(option, folder))
    outcome = lose_victim(rig, job, stage, 0)
    assert sorted(outcome.lines) == answer(rig.files)
    assert rig.site.manifest()["lost_hosts"] == ["node2"]

    assert "sshmr clean" in outcome.stderr
    assert "node2" in rig.site.sshmr("clean", status=1).stderr
    rig.victim.start()
    rig.site.sshmr("clean")
    assert rig.site.leftovers() == []


def test_own_input_fails_the_job_until_the_host_is_back(rig):
    failure = lose_victim(rig, rig.start(*IMPATIENT, hold=["map"]), "map", 1)
    assert failure.stdout == b""
    assert [str(path) in failure.stderr for path in rig.paths] == [False, True] * 3
    assert f"sshmr resume {rig.site.record().name}" in failure.stderr
    rig.victim.start()
    rig.finish(rig.site.spawn("resume"))


def test_allow_partial_leaves_out_all_of_a_lost_hosts_input(rig):
    """Even its maps that had finished, and whose pieces the other host has already reduced."""
    job = rig.start(*IMPATIENT, "-o", "out", hold=["reduce"])
    wait_for(lambda: len(history(rig.site, "collect", outcome="done")) == 2, "the other's parts")
    lose_victim(rig, job, "reduce", 1)
    output = rig.site.folder / "out"
    assert not output.exists()

    partial = rig.site.sshmr("resume", "--allow-partial", status=3)
    lines = [line for part in output.glob("part-*") for line in part.read_text().splitlines()]
    assert sorted(lines) == answer(dict(list(rig.files.items())[::2]))
    assert not (output / "_SUCCESS").exists()
    assert [str(path) in partial.stderr for path in rig.paths] == [False, True] * 3


def test_losing_every_host_writes_nothing_off(rig):
    job = rig.start("--host-timeout", 5, "--allow-partial", hold=["shuffle"])
    rig.gates.wait("shuffle")
    for server in rig.site.cluster.servers:
        server.stop()
    assert "sshmr resume" in rig.site.finish(job, 1).stderr
    rig.gates.open("shuffle")
    shutil.rmtree(next(rig.other.work_dir.iterdir()))
    for server in rig.site.cluster.servers:
        server.start()
    rig.finish(rig.site.spawn("resume"))
