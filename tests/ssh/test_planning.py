"""Input that is not where the user thinks it is must not pass in silence."""

import pytest


@pytest.fixture
def pair(make_site):
    site = make_site(2)
    site.put(0, "a", "a\n")
    return site


@pytest.mark.parametrize("option", ["-i", "--shared-input"])
def test_a_data_dir_that_does_not_exist(pair, option):
    pair.configure({"node2": {"data_dir": (typo := pair.root / "typo")}})
    complaint = f"{typo}: the data_dir is not a folder that exists"
    assert f"node2: {complaint}" in pair.run(option, "in", "-q", status=1).stderr
    assert complaint in pair.sshmr("check", "-i", "in", status=1).stderr

    partial = pair.run(option, "in", "-q", "--allow-partial", status=3)
    assert partial.lines == ["a"]
    assert str(typo) in partial.stderr


def test_a_data_dir_that_no_pattern_needs(pair):
    pair.configure({"node2": {"data_dir": pair.root / "typo"}})
    assert pair.run("--shared-input", pair.data_dir(0) / "in").lines == ["a"]


def test_hosts_that_give_no_input_are_named_even_when_quiet(pair):
    assert "no file matches in on node2" in pair.run("-i", "in", "-q").stderr
    pair.configure({"node1": {"inputs": ["in"]}})
    note = "the inventory gives no inputs for node2"
    assert note in pair.run("-q").stderr
    assert pair.manifest()["without_inputs"] == ["node2"]
    for command in (("run", "--sample", 1), ("check",)):
        outcome = pair.sshmr(*command)
        assert note in outcome.stdout.decode() + outcome.stderr


def test_shared_copies_are_compared_in_full(pair):
    ends = "same\n" * 2000
    for host in (0, 1):
        pair.put(host, "equal", ends + "x\n" + ends)
        pair.put(host, "large", ends + f"{host}\n" + ends)
    refusal = pair.run("--shared-input", "in", status=2).stderr
    assert "the shared input in/large differs between node1 and node2" in refusal
    assert pair.leftovers() == []

    pair.put(1, "large", ends + "0\n" + ends)
    counts = pair.run("--shared-input", "in", "--aggregate", "count").table
    assert counts == {"0": "1", "a": "1", "same": "8000", "x": "1"}


@pytest.mark.parametrize("source", [("--upload", "here"), ()], ids=["upload", "inventory"])
def test_an_absent_host_that_has_no_input_leaves_the_result_complete(pair, source):
    pair.write("here", "a\n")
    pair.configure({"node1": {"inputs": ["in"]}})
    pair.cluster.servers[1].stop()
    assert pair.run(*source, "--allow-partial").lines == ["a"]
    assert pair.manifest()["lost_hosts"] == ["node2"]
    assert pair.manifest()["without_inputs"] == ([] if source else ["node2"])
    pair.sshmr("report", "-o", "-")


def test_a_job_that_publishes_nothing_leaves_no_folders_for_its_output(pair):
    (mine := pair.folder / "mine").mkdir()
    output = ("-o", "mine/deep/er/out")
    pair.run("-i", "typo", *output, status=2)
    assert list(mine.iterdir()) == []
    pair.run("-i", "in", "--reducer", "false", *output, status=1)
    pair.sshmr("clean")
    assert list(mine.iterdir()) == []
    pair.run("-i", "in", *output)
    assert (mine / "deep/er/out/_SUCCESS").exists()


@pytest.mark.parametrize("pattern", ["~/logs/*.log", "~/logs"])
def test_a_host_that_lacks_the_folder_and_has_no_other_input(pair, pattern):
    logs = [server.home / "logs" for server in pair.cluster.servers]
    pair.write(logs[0] / "a.log", "a\n")
    refusal = pair.run("-i", pattern, status=1).stderr
    assert f"node2: {logs[1]}" in refusal and "the folder does not exist" in refusal
    assert "the folder does not exist" in pair.sshmr("check", "-i", pattern, status=1).stderr
    pair.run("-i", pattern, "--allow-partial", status=3)
    pair.put(1, "b", "b\n")
    assert pair.run("-i", pattern, "-i", "in/b").lines == ["a", "b"]
    logs[1].mkdir()
    assert pair.run("-i", pattern).lines == ["a"]
