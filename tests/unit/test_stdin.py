"""A command's stdin is a file, and a large input is copied only where it must be."""

import gzip
import os
import shutil
import sys
from types import SimpleNamespace

import pytest

from sshmr.worker.errors import BadInput, Failure
from sshmr.worker.inputs import SplitReader, list_files
from sshmr.worker.operators.command import CommandOperator

LINES = b"".join(b"%d\n" % number for number in range(100_000))
STEPS = "head -n1 >/dev/null; wc -l"
KIND = "stat -Lc '%F %h' /dev/stdin"  # a copy has no name, and so no links
PYTHON = f"{sys.executable} -SIc"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("sshmr.worker.operators.command.SMALL_BYTES", 1000)
    monkeypatch.chdir(tmp_path)
    context = SimpleNamespace(job={"ok_exit": ()}, scratch=str(tmp_path), steps=0)

    def run(command, content=LINES, added=b""):
        (tmp_path / "in").write_bytes(content)
        (file,) = list_files(["in"], ".", {"name": "lines"})["files"]
        (tmp_path / "in").write_bytes(content + added) if added else None
        reader = SplitReader({"file": file, "start": 0, "end": file["size"]}, {"name": "lines"})
        output = CommandOperator(context, "mapper", command).run(reader.blocks(), file=file)
        text = b"".join(output).decode()
        assert (reader.bytes_read, reader.records) == (len(content), 100_000)
        return text.split("\n")[:-1]

    return run


def test_a_large_plain_file_is_read_where_it_is(run):
    assert run(f"{STEPS}; {KIND}") == ["99999", "regular file 1"]


@pytest.mark.parametrize(
    ("content", "added"),
    [(gzip.compress(LINES), b""), (LINES[:-1], b""), (LINES[:-1] + b"\r\n", b""), (LINES, b"x\n")],
    ids=["archive", "no last LF", "a late CRLF", "grown"],
)
def test_records_that_are_not_the_files_bytes_are_copied(run, content, added):
    assert run(f"cmp - <(seq 0 99999) && {KIND}", content, added) == ["regular file 0"]


def test_a_file_that_changes_under_the_command_fails_the_attempt(run):
    with pytest.raises(Failure, match="grew"):
        run(f"echo more >>in; {STEPS}")
    with pytest.raises(BadInput, match="truncated"):
        run(f": >in; {STEPS}")


def test_only_commands_that_may_take_turns_need_room_for_a_copy(run, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    packed, counts = gzip.compress(LINES), "import sys; print(len(sys.stdin.readlines()))"
    for name, text in ("count", f"#!{sys.executable}\n{counts}"), ("steps", f"#!/bin/sh\n{STEPS}"):
        with open(name, "w") as script:
            script.write(text)
        os.chmod(name, 0o700)
    streamed = ["wc -l", "cd . && awk 'END { print NR }'", "cat | { true; wc -l; }", "./count"]
    for command in [*streamed, f"{PYTHON} '{counts}'"]:
        assert run(command, packed) == ["100000"], command
    for command in STEPS, "./steps":
        with pytest.raises(Failure, match="would fill the disk"):
            run(command, packed)
