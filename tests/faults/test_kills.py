"""Something dies in the map, again in the shuffle, and again in the reduce of one job."""

import os
import shutil
import signal
from functools import partial

import pytest

from tests.faults.gates import (
    STAGES,
    history,
    repeated_tasks,
    wait_for_end_of,
    wait_for_no_processes,
    worker_of,
)
from tests.support.site import wait_for


def test_killed_task_or_copy(rig):
    job = rig.start()
    for stage in STAGES:
        held = rig.gates.wait(stage)
        os.kill(os.getpgid(held), signal.SIGKILL)
        wait_for_end_of(held)
        rig.gates.open(stage)
    rig.finish(job)
    failed = history(rig.site, "attempt", outcome="failed")
    assert [entry["stage"] for entry in failed] == [0, 1]
    assert all("killed by signal 9" in entry["problem"]["message"] for entry in failed)
    assert repeated_tasks(rig.site) == []


@pytest.mark.parametrize("target", ["worker", "sshd"])
def test_lost_connection_spends_no_attempt_and_keeps_finished_work(rig, target):
    job = rig.start("--retries", 0)
    for connections, stage in enumerate(STAGES, 2):
        held = rig.gates.wait(stage)
        doomed = rig.site.processes(rig.victim)
        if target == "worker":
            os.kill(worker_of(held), signal.SIGKILL)
        else:
            rig.victim.restart()
        # Or the next stage could find, and strike, a process of the worker that is already dying.
        for pid in doomed:
            wait_for_end_of(pid)
        wait_for(
            lambda n=connections: len(history(rig.site, "host", host="node2", state="up")) == n,
            "node2",
        )
        rig.gates.open(stage)
    rig.finish(job)
    assert len(history(rig.site, "host", host="node2", state="down")) == len(STAGES)
    assert repeated_tasks(rig.site) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_killed_coordinator_resumes_with_what_is_missing(rig, number):
    job = rig.start()
    for stage in STAGES:
        rig.gates.wait(stage)
        job.send_signal(number)
        outcome = rig.site.finish(job, -number if number == signal.SIGKILL else 130)
        assert outcome.stdout == b""
        if number != signal.SIGKILL:
            assert f"sshmr resume {rig.site.record().name}" in outcome.stderr
        wait_for_no_processes(rig.site)
        rig.gates.open(stage)
        job = rig.site.spawn("resume")
    rig.finish(job)
    # SIGKILL may fall between a task's end and the journal's record of it.
    assert len(repeated_tasks(rig.site)) <= (len(STAGES) if number == signal.SIGKILL else 0)


def test_scratch_folder_wiped_under_a_running_worker(rig):
    def held_by_worker(stage):
        """Not a receiving scp, which sshd starts when a peer's copy finds the inbox gone."""
        is_back = any(rig.victim.work_dir.iterdir())  # then the wiped session's tasks have ended
        return is_back and set(rig.gates.held(stage)).intersection(rig.site.processes(rig.victim))

    job = rig.start("--retries", 0)
    for stage in STAGES:
        held = wait_for(partial(held_by_worker, stage), f"the job to reach its {stage}")
        (folder,) = rig.victim.work_dir.iterdir()
        shutil.rmtree(folder.rename(rig.victim.root / "wiped"), ignore_errors=True)
        for pid in held:
            wait_for_end_of(pid)
        rig.gates.open(stage)
    rig.finish(job)
    assert repeated_tasks(rig.site)


def test_closed_laptop(rig):
    """The workers give up after their lease, and the job goes on when the coordinator wakes."""
    job = rig.start("--host-timeout", 8, "--retries", 0, hold=["reduce"])
    rig.gates.wait("reduce")
    job.send_signal(signal.SIGSTOP)
    wait_for(lambda: not rig.site.processes(), "the lease to run out")
    rig.gates.open("reduce")
    job.send_signal(signal.SIGCONT)
    rig.finish(job)
    assert rig.site.manifest()["lost_hosts"] == []
    assert repeated_tasks(rig.site) == []


@pytest.mark.parametrize("trouble", ["echo going down && exit", "exec yes"])
def test_a_reconnection_that_is_cut_short_is_tried_again(rig, trouble):
    job = rig.start("--retries", 0, "--host-timeout", 30)
    held = rig.gates.wait("map")
    once = rig.victim.root / "cut once"
    rig.victim.login_script = f"mkdir '{once}' 2>/dev/null && {trouble}"
    rig.victim.restart()
    wait_for_end_of(held)
    for stage in STAGES:
        rig.gates.open(stage)
    rig.finish(job)
    assert once.exists()


@pytest.mark.parametrize("last_visit", ["true", "exit"], ids=["admitted", "dropped once"])
def test_a_host_that_is_still_reconnecting_when_the_job_ends_is_cleaned(rig, last_visit):
    job = rig.start(hold=["reduce"])
    wait_for(lambda: len(history(rig.site, "collect", outcome="done")) == 2, "the other's parts")
    wait_for(lambda: len(rig.gates.held("reduce")) == 2, "the other's pieces to have arrived")
    first, second = rig.other.root / "first login", rig.other.root / "second login"
    rig.other.login_script = f"""mkdir '{first}' 2>/dev/null && exec cat >/dev/null
        mkdir '{second}' 2>/dev/null && {last_visit}"""
    rig.other.restart()
    wait_for(first.exists, "the reconnection")
    rig.gates.open("reduce")
    assert "sshmr clean" not in rig.finish(job).stderr
    assert second.exists()
