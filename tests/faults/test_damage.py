"""Data that is damaged or lost on its way, and mappers whose second run differs from the first."""

import shutil

from tests.faults.gates import history, repeated_tasks
from tests.support.site import wait_for


def flip_a_byte(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset % path.stat().st_size)
        byte = file.read(1)
        file.seek(-1, 1)
        file.write(bytes([byte[0] ^ 1]))


def test_damaged_output_bundle_and_partition(rig):
    rig.other_gates.close("map")
    job = rig.start("--slots", 1, "-n", 4, hold=["shuffle", "reduce"])

    rig.gates.wait("shuffle")
    for bundle in rig.victim.work_dir.glob("*/outbox/*"):
        flip_a_byte(bundle, -10)
    wait_for(lambda: len(history(rig.site, "attempt", outcome="done")) == 3, "the victim's maps")
    flip_a_byte(min(rig.victim.work_dir.glob("*/out/m*")), 50)
    rig.gates.open("shuffle")
    rig.other_gates.open("map")

    rig.gates.wait("reduce")  # with one slot, the victim's second reduce has read nothing yet
    for bundle in rig.victim.work_dir.glob("*/shards/*/c-*"):
        bundle.write_bytes(bytes(bundle.stat().st_size))
    rig.gates.open("reduce")

    rig.finish(job)
    for kind in ("copy", "attempt"):
        assert "damaged" in {
            e["problem"]["kind"] for e in history(rig.site, kind, outcome="failed")
        }
    assert len(repeated_tasks(rig.site)) == 1, "only the damaged map runs again"


def test_copy_that_loses_its_data_and_exits_0(rig):
    (rig.victim.bin_dir / "scp").write_text("#!/bin/sh\nexit 0\n")
    failure = rig.site.finish(rig.start(hold=()), 1)
    assert failure.stdout == b""
    assert "did not arrive whole" in failure.stderr
    rig.site.sshmr("clean")

    rig.site.configure(shuffle="auto")
    assert "relay" in rig.finish(rig.start(hold=())).stderr


def test_all_reduces_read_one_version_of_a_mapper_that_is_not_repeatable(rig):
    # Each attempt gives its records other keys, and so other partitions.
    mapper = """awk '{ print ENVIRON["mapreduce_task_attempt_id"] "-" NR "\\t" $0 }'"""
    rig.gates.close("reduce")
    job = rig.site.spawn("run", "-i", "in", "--mapper", mapper, "--reducer", "gate reduce; cut -f2")
    rig.gates.wait("reduce")
    wait_for(lambda: len(history(rig.site, "collect", outcome="done")) == 2, "the other's parts")

    rig.victim.stop()  # a reboot that empties the scratch disk
    (folder,) = rig.victim.work_dir.iterdir()
    shutil.rmtree(folder)
    rig.gates.open("reduce")
    rig.victim.start()

    assert sorted(rig.site.finish(job).lines) == sorted("".join(rig.files.values()).splitlines())
    assert sum(task.startswith("r") for task in repeated_tasks(rig.site)) >= 2
