"""Files that tasks leave in SSHMR_OUTPUT_DIR arrive in OUTPUT/files, and none is lost unsaid."""

import hashlib
import os
import random

import pytest

from sshmr.coordinator.output.parts import _stays_inside
from tests.support.site import wait_for

COPY = 'cat >"$SSHMR_OUTPUT_DIR/${mapreduce_map_input_file##*/}"'


def published(site):
    folder = site.folder / "out"
    found = {
        str(path.relative_to(folder)): path.read_bytes()
        for path in (folder / "files").rglob("*")
        if path.is_file()
    }
    listed = {f["name"]: (f["bytes"], f["sha256"]) for f in site.manifest()["output_files"]}
    assert listed == {n: (len(data), hashlib.sha256(data).hexdigest()) for n, data in found.items()}
    assert not [name for name in os.listdir(site.folder) if name.startswith(".sshmr")]
    return {name.removeprefix("files/"): data for name, data in found.items()}


@pytest.mark.parametrize("keep", [(), ("--keep-remote",)], ids=["fetched", "kept"])
def test_the_files_of_maps_and_reduces_arrive(make_site, keep):
    site, rng = make_site(2), random.Random(14)
    names = ["empty", "small", "large", "a b\nc", os.fsdecode(b"caf\xe9")]
    files = dict(zip(names, map(rng.randbytes, [0, 5, 700_000, 9, 9]), strict=True))
    for number, (name, content) in enumerate(files.items()):
        site.put(number % 2, name, content)
    reducer = "mkdir -p $SSHMR_OUTPUT_DIR/a/b && echo r >$SSHMR_OUTPUT_DIR/a/b/c"
    job = ("-i", "in", "--format", "bytes", "--mapper", COPY, "--reducer", reducer, "-n", 1)
    assert "6 files" in site.run(*job, "-o", "out", *keep).stderr
    assert published(site) == {**files, "a/b/c": b"r\n"}


def test_only_the_winning_attempt_counts(local):
    local.put(0, "a", "a\n")
    first = f"mkdir {local.root}/tried 2>/dev/null"
    mapper = f"if {first}; then echo >$SSHMR_OUTPUT_DIR/loser; exit 3; fi; {COPY}"
    local.run("-i", "in", "--mapper", mapper, "-o", "out")
    assert published(local) == {"a": b"a\n"}


@pytest.mark.parametrize("count", [2, 40], ids=["two tasks", "one task"])
def test_two_files_of_one_name_are_an_error(local, count):
    for number in range(count):
        local.put(0, f"{number:02}", "a\n")
    mapper = "case $mapreduce_map_input_file in */0[01]) cat >$SSHMR_OUTPUT_DIR/same; esac"
    failed = local.run("-i", "in", "--mapper", mapper, "-o", "out", "--slots", 1, status=1)
    assert "two output files have the same name" in failed.stderr
    assert "resume" not in failed.stderr
    assert (os.listdir(local.folder), local.leftovers()) == (["in"], [])


def test_a_function_cannot_overwrite_its_result_for_another_file(local):
    for number in range(40):
        local.put(0, f"{number:02}/photo", b"\0")
    source = """import os
def mapper(path, content):
    if path.endswith(("00/photo", "01/photo")):
        open(os.environ["SSHMR_OUTPUT_DIR"] + "/photo", "wb").write(content)"""
    job = (local.write("job.py", source), "-i", "in", "--format", "bytes", "--slots", 1)
    assert "the same name" in local.run(*job, "-o", "out", status=1).stderr


@pytest.mark.parametrize(
    "mapper",
    [
        "ln -s {mine} $SSHMR_OUTPUT_DIR/link",
        "rmdir $SSHMR_OUTPUT_DIR; ln -s {mine} $SSHMR_OUTPUT_DIR",
    ],
)
def test_a_link_is_refused_and_its_target_left_alone(local, mapper):
    path = local.put(0, "a", "a\n")
    job = ("-i", "in", "-o", "out", "--mapper", mapper.format(mine=path.parent))
    assert "only files and folders" in local.run(*job, status=1).stderr
    assert path.exists()


def test_a_file_that_is_still_being_written_is_never_cut_short(local):
    local.put(0, "a", "a\n")
    job = local.write(
        "job.py",
        "import os\nlog = open(os.environ['SSHMR_OUTPUT_DIR'] + '/log', 'w')\n"
        "def mapper(path, line): log.write(line)",
    )
    assert "still open" in local.run(job, "-i", "in", "-o", "out", status=1).stderr
    late = "tee >(exec >$SSHMR_OUTPUT_DIR/late; sleep 0.5; cat)"
    local.run("-i", "in", "--mapper", late, "-o", "out")
    assert published(local) == {"late": b"a\n"}


def test_no_name_leads_out_of_the_output():
    assert all(map(_stays_inside, ["a", "a/..b", ".hidden"]))
    assert not any(map(_stays_inside, ["", "/a", "../a", "a/../../b", "a/", "a\0"]))


def test_files_with_nowhere_to_go_are_never_dropped_unsaid(local):
    local.put(0, "a", "a\n")
    assert "name one with -o" in local.run("-i", "in", "--mapper", COPY, status=1).stderr
    done = local.run("-i", "in", "--mapper", "cat >thumb.png; touch $TMPDIR/scratch")
    assert "left in the current folder, such as thumb.png\n" in done.stderr
    assert "discarded" not in local.run("-i", "in", "--mapper", "cat", "--file", "in").stderr


def test_files_survive_a_resume_and_a_cached_rerun(local):
    for name in "ab":
        local.put(0, name, name + "\n")
    started, go, ran = local.root / "started", local.root / "go", local.root / "ran"
    reducer = f"touch {started}; until [ -e {go} ]; do sleep 0.05; done"
    job = ("-i", "in", "--mapper", f"echo >>{ran}; {COPY}", "--reducer", reducer, "--incremental")
    running = local.spawn("run", *job, "-o", "out")
    wait_for(started.exists, "the reduce")
    running.kill()
    running.wait()
    go.touch()
    local.sshmr("resume")
    assert published(local) == {"a": b"a\n", "b": b"b\n"}
    (local.folder / "out").rename(local.folder / "old")
    local.run(*job, "-o", "out")
    assert published(local) == {"a": b"a\n", "b": b"b\n"}
    assert ran.read_text() == "\n\n"
