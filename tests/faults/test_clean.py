"""`sshmr clean` after commands other than a job were killed."""

import os
import signal
from contextlib import suppress

from tests.faults.gates import JOB, history, wait_for_no_processes


def kill_and_clean(site, process):
    """The workers die too, since they would remove the folders of what cannot be resumed."""
    process.send_signal(signal.SIGSTOP)
    for number in signal.SIGSTOP, signal.SIGKILL:  # so that none sees another die
        for pid in site.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, number)
    process.kill()
    process.wait()
    wait_for_no_processes(site)
    assert site.leftovers()
    site.sshmr("resume", status=2)
    assert "removed its work folder" in site.sshmr("clean").stderr
    assert site.leftovers() == []


def test_a_killed_check(rig):
    site, keys = rig.site, [server.authorized_keys for server in rig.site.cluster.servers]
    before = [path.read_text() for path in keys]
    site.configure(peer_auth="job-key")
    rig.gates.close("shuffle")
    check = site.spawn("check")
    rig.gates.wait("shuffle")
    assert "nothing to clean" in site.sshmr("clean").stderr
    assert [path.read_text() for path in keys] != before

    kill_and_clean(site, check)
    assert [path.read_text() for path in keys] == before
    assert site.sshmr("jobs").stdout == b"", "a check is no job"


def test_a_killed_rerun_of_a_finished_job(rig):
    rig.finish(rig.start(hold=()))
    task = history(rig.site, "attempt", host="node2", stage=0)[0]["task"]
    rig.gates.close("map")
    rerun = rig.site.spawn("rerun", rig.site.record().name, task)
    rig.gates.wait("map")
    kill_and_clean(rig.site, rerun)

    rig.gates.open("map")
    rig.site.sshmr("rerun", rig.site.record().name, task)
    assert "nothing to clean" in rig.site.sshmr("clean").stderr


def test_a_killed_rehearsal(rig):
    rig.gates.close("map")
    rehearsal = rig.site.spawn("run", "-i", "in", *JOB, "--sample", 1)
    rig.gates.wait("map")
    kill_and_clean(rig.site, rehearsal)
