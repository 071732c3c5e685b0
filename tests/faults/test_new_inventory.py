"""A past job's hosts, when the way to reach them has changed."""

import pytest

from tests.faults.gates import history, wait_for_no_processes


@pytest.mark.parametrize("command", ["resume", "clean", "rerun"])
def test_a_key_that_was_renamed(rig, command):
    site = rig.site
    job = rig.start(hold=["reduce"])
    rig.gates.wait("reduce")
    job.kill()
    wait_for_no_processes(site)
    rig.gates.open("reduce")
    key = site.cluster.identity_file.rename(site.root / "renamed")
    site.configure(identity_file=key, work_dir=site.root / "not where the job's folders are")
    words = [command]
    if command == "rerun":
        words += site.record().name, history(site, "attempt", stage=0)[0]["task"]

    failure = site.sshmr(*words, status=1).stderr
    assert "the identity_file does not exist" in failure
    assert "give the corrected one with -c" in failure
    corrected = site.spawn(*words, "-c", site.inventory)
    if command == "resume":
        rig.finish(corrected)
    else:
        site.finish(corrected)
        site.sshmr("clean")  # the job remembers
        assert site.leftovers() == []


def test_an_inventory_of_other_hosts_is_refused(rig):
    rig.site.run("-i", "in", "--reducer", "false", status=1)
    other = rig.site.write("other.yaml", "hosts: [{name: other, address: 127.0.0.1}]")
    assert "names none of" in rig.site.sshmr("resume", "-c", other, status=2).stderr
