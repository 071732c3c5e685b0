import gzip
import hashlib
import os
import time

import pytest

from sshmr.worker.errors import BadInput
from sshmr.worker.inputs import check_unchanged, list_files


def append(path, content):
    with path.open("ab") as file:
        file.write(content)


@pytest.mark.parametrize(
    ("planned", "added", "lines"),
    [
        (b"a\nb\n", b"c\n", ["a", "b"]),
        (b"a\nhal", b"f\nc\n", ["a", "half"]),
        (b"a\r", b"\nb\r\n", ["a"]),
        (b"", b"a\n", []),
    ],
)
def test_growth_gives_the_lines_that_had_started(plan, planned, added, lines):
    source = plan(planned)
    append(source.path, added)
    check_unchanged(source.file)
    for cut in range(len(planned) + 1):
        assert source.records(0, cut) + source.records(cut) == lines
    reader = source.reader()
    list(reader.blocks())
    assert reader.bytes_read == len(planned)


def test_rotation_by_rename_is_followed(plan, tmp_path):
    new, old = plan("new\n", file="log"), plan("old\n", file="log.1")
    old.path.rename(tmp_path / "log.2")
    new.path.rename(tmp_path / "log.1")
    new.path.write_text("newer\n")
    check_unchanged(new.file)
    assert (new.records(), old.records()) == (["new"], ["old"])


def test_a_link_is_followed_to_where_it_pointed(plan, tmp_path):
    source = plan("monday\n", file="monday")
    link = tmp_path / "links" / "current"
    link.parent.mkdir()
    link.symlink_to(source.path)
    (source.file,) = list_files([str(link)], "/", source.format)["files"]
    link.unlink()
    source.path.rename(tmp_path / "monday.1")
    assert source.records() == ["monday"]


def replace(path):
    other = path.with_name("other")
    other.write_bytes(path.read_bytes())
    other.rename(path)


def edit_the_middle(path):
    before = path.stat().st_mtime_ns
    with path.open("r+b") as file:
        file.seek(300_000)
        file.write(b"X")
    os.utime(path, ns=(before, before + 2_000_000_000))


def put_a_pipe(path):
    path.unlink()
    os.mkfifo(path)


IN_PLACE = [
    (lambda path: path.write_bytes(b""), "truncated"),
    (lambda path: path.write_bytes(b"other\n" * 200_000), "overwritten"),
    (edit_the_middle, "overwritten"),
]


@pytest.mark.parametrize(
    ("change", "how"),
    [*IN_PLACE, (replace, "replaced"), (put_a_pipe, "replaced"), (os.unlink, "removed")],
)
def test_a_change_before_reading_is_an_error(plan, change, how):
    source = plan("line\n" * 150_000)
    change(source.path)
    assert f"data: the input changed after the job was planned: it was {how}" in source.refusal()
    with pytest.raises(BadInput, match=how):
        check_unchanged(source.file)


@pytest.mark.parametrize(("change", "how"), IN_PLACE)
def test_a_change_while_reading_is_an_error(plan, change, how):
    source = plan("line\n" * 150_000)
    blocks = source.reader().blocks()
    next(blocks)
    change(source.path)
    with pytest.raises(BadInput, match=how):
        list(blocks)


def test_a_host_in_fips_mode_can_plan_and_read(plan, monkeypatch):
    monkeypatch.delattr(hashlib, "blake2b")
    monkeypatch.delattr(hashlib, "md5")
    assert plan("a\n").records() == ["a"]


def test_a_file_from_a_plan_of_format_1_is_checked_and_cut_as_it_was_then(plan):
    source = plan(b"a\rb\nc\n")
    source.file["ends"] = hashlib.blake2b(b"a\rb\nc\n", digest_size=16).hexdigest()
    assert source.records(1) == ["b", "c"]
    source.path.write_bytes(b"a\rb\nX\n")
    assert "overwritten" in source.refusal()


@pytest.mark.parametrize("unfinished", [b"{", b'{"n": "caf\xc3', b'{"n": [1, ', b"\xef\xbb\xbf["])
def test_a_json_line_that_is_being_written_is_left_out_and_noted(plan, unfinished):
    source = plan(b'{"n": 1}\n' + unfinished, "jsonl")
    for cut in range(source.file["size"] + 1):
        readers = [source.reader(0, cut), source.uploaded_reader(cut)]
        assert b"".join(block for each in readers for block in each.blocks()) == b'{"n": 1}\n'
        assert readers[0].skipped + readers[1].skipped == {"unfinished_lines": 1}
    list((reader := source.reader()).batches())
    assert reader.bad_records == [(2, "the line is still being written")]


def test_only_an_unfinished_last_line_of_a_live_file_is_left_out(plan):
    assert plan('1\n{"n": 2}', "jsonl").records() == [1, {"n": 2}]
    assert "line 2: a line is not JSON" in plan("1\n{\n", "jsonl").refusal()
    assert "line 2: a line is not JSON" in plan(gzip.compress(b"1\n{"), "jsonl").refusal()
    source = plan("1\n{", "jsonl")
    append(source.path, b"}")
    assert source.records() == [1, {}]
    source.path.write_text("1\n{")
    os.utime(source.path, (0, time.time() - 3600))
    (source.file,) = list_files([str(source.path)], "/", source.format)["files"]
    assert "line 2: a line is not JSON" in source.refusal()
