"""Input that is not a file: what a command prints, stdin, and an earlier job's parts."""

import os
import shlex
import time

import pytest

import sshmr
from tests.support.site import wait_for

COUNT = ("--aggregate", "count")


def test_each_source_runs_once_on_each_host_whatever_is_retried(make_site):
    site = make_site(2, {"inputs": ["in"]})
    site.put(0, "unread", "the inventory's own input\n")
    plain = "echo ran >>runs; echo $SSHMR_HOST; echo a warning >&2"
    fails_once = f"cat; mkdir {site.root}/$SSHMR_HOST 2>/dev/null && exit 9; true"
    done = site.run("--source", plain, "--source", "echo z | gzip", "--mapper", fails_once, *COUNT)
    assert done.table == {"node1": "1", "node2": "1", "z": "2"}
    assert [(site.data_dir(host) / "runs").read_text() for host in (0, 1)] == ["ran\n"] * 2
    assert "node[1-2]: a warning" in done.stderr
    assert {entry["path"] for entry in site.manifest()["inputs"]} == {plain, "echo z | gzip"}


def test_a_source_has_the_format_of_the_job(local):
    table = ("--source", r"printf 'a,b\n1,\"x,y\"\n'", "--format", "csv")
    assert local.run(*table, "--mapper", "cut -f2").lines == ["x,y"]


def test_a_resume_reads_the_bytes_that_the_source_gave_at_first(make_site):
    site = make_site(1)
    started, go = site.root / "started", site.root / "go"
    mapper = f"touch {started}; until [ -e {go} ]; do sleep 0.05; done; cat"
    job = site.spawn("run", "--source", "date +%N | tee -a runs", "--mapper", mapper)
    wait_for(started.exists, "the map")
    job.kill()
    job.wait()
    go.touch()
    assert site.sshmr("resume").stdout == (site.data_dir(0) / "runs").read_bytes()
    assert site.leftovers() == []


def test_a_source_that_fails_fails_the_job_with_its_stderr(make_site):
    site = make_site(2)
    site.put(0, "a", "a\n")
    failed = site.run("--source", "cat in/a | sort", status=1)
    assert "node2: the source command failed" in failed.stderr
    assert "in/a: No such file" in failed.stderr
    assert (failed.stdout, site.leftovers()) == (b"", [])
    partial = site.run("--source", "cat in/a | sort", "--allow-partial", status=3)
    assert partial.lines == ["a"]
    assert "in/a: No such file" in partial.stderr


def test_an_unreadable_file_points_to_sudo(local):
    local.put(0, "a", "a\n").with_name("gone").symlink_to("nowhere")
    assert "--source 'sudo -n cat" in local.run("-i", "in", status=1).stderr


def test_a_pause_in_a_non_blocking_stdin_is_not_its_end(local):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    job = local.spawn("run", "--upload", "-", stdin=reader)
    os.close(reader)
    with open(writer, "wb", buffering=0) as pipe:
        pipe.write(b"a\nb")
        wait_for(lambda: list(local.root.glob("state/sshmr/jobs/*/stdin")), "the reading")
        time.sleep(0.2)
        pipe.write(b"c\n")
    assert local.finish(job).lines == ["a", "bc"]


@pytest.mark.parametrize("keep", [(), ("--keep-remote",)], ids=["fetched", "kept"])
def test_from_reads_an_earlier_jobs_parts_and_checks_them(make_site, keep):
    site = make_site(2)
    for host in (0, 1):
        site.put(host, "a", f"a\n{host}\n")
    first = site.run("-i", "in", "-n", 0, "-o", "my out", *keep)
    parts = site.manifest()["parts"]
    if keep:
        assert f"--from {shlex.quote(str(site.folder / 'my out'))}" in first.stderr
    assert site.run("--from", "my out", *COUNT).table == {"0": "1", "1": "1", "a": "2"}
    paths = [part.get("path") or site.folder / "my out" / part["name"] for part in parts]
    with open(paths[0], "r+b") as part:
        part.write(b"b")
    assert "has changed since its job wrote it" in site.run("--from", "my out", status=1).stderr
    os.unlink(paths[0])
    partial = site.run("--from", "my out", "--allow-partial", "-o", "second", status=3)
    assert "this part is missing" in partial.stderr
    assert "went without some of its input" in site.run("--from", "second", status=1).stderr
    assert "is not the output of a job" in site.run("--from", ".", status=2).stderr


def test_a_result_is_input_to_the_next_job(make_site):
    site = make_site(1)
    site.put(0, "a", "a\na\n")
    with sshmr.connect(cluster=site.inventory) as client:
        kept = client.run(input="in", output=site.folder / "out", keep_remote=True)
        second = client.run(input=kept, aggregate="count")
        assert second.pairs == [("a", 2)]
        with pytest.raises(sshmr.UsageError, match="only if its job had output="):
            client.run(input=second)
    with pytest.raises(sshmr.UsageError, match="kept on node1"):
        sshmr.run(input=kept)
