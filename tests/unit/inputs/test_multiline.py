import gzip
import io
import itertools
import random
import re

import pytest

from sshmr.worker.errors import Refusal
from sshmr.worker.inputs import limits

TRACE = "banner\n2026 ERROR x\n\tat a\\n\n\n2026 INFO y"


def grouped(lines, pattern):
    records = []
    for line in lines:
        if re.search(pattern, line) or not records:
            records.append([])
        records[-1].append(line)
    return ["\n".join(record) for record in records]


@pytest.mark.parametrize("name", ["lines", "raw"])
@pytest.mark.parametrize("pattern", ["^S", "S$", "^$", "^(?!a)"])
@pytest.mark.parametrize("block_bytes", [1, 3, 1000])
def test_a_cut_at_every_offset_gives_the_sequential_records(
    plan, monkeypatch, name, pattern, block_bytes
):
    monkeypatch.setattr(limits, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(limits, "SCAN_BYTES", block_bytes)
    monkeypatch.setattr(limits, "HEAD_BYTES", 4)
    rng = random.Random(pattern)
    parts = ["S", "S", "a", "é", "\n", "\n", "\n", "\r\n", "\r", "\0\0\0"]
    for _ in range(25):
        content = "".join(rng.choices(parts, k=rng.randrange(16)))
        if name == "raw":
            source = plan(content, name, record_start=pattern)
            lines = [line.removesuffix("\n") for line in io.StringIO(content, newline="\n")]
            expected = [record.encode() for record in grouped(lines, pattern)]
        else:
            source = plan(content, name, "utf-8", record_start=pattern)
            expected = grouped(plan(content, name, "utf-8", file="plain").records(), pattern)
        size = source.file["size"]
        for cut in range(size + 1):
            edges = list(itertools.pairwise([0, cut, rng.randint(cut, size), size]))
            assert [record for edge in edges for record in source.records(*edge)] == expected
            uploaded = (source.uploaded_reader(*edge).batches() for edge in edges)
            assert [r for batches in uploaded for batch in batches for r in batch] == expected


def test_python_gets_one_string_and_a_command_one_line(plan):
    for content in TRACE.encode(), gzip.compress(TRACE.encode()):
        source = plan(content, record_start="^[[:digit:]]{4} ")
        assert source.records() == ["banner", "2026 ERROR x\n\tat a\\n\n", "2026 INFO y"]
        assert source.piped() == b"banner\n2026 ERROR x\\n\tat a\\\\n\\n\n2026 INFO y\n"


def test_a_record_is_located_by_its_first_line(plan):
    reader = plan(TRACE, record_start="^2026").reader()
    assert [line for _ in reader.batches() for line in reader.batch_lines] == [1, 2, 5]


def test_a_record_past_the_limit_is_refused_by_name(plan, monkeypatch):
    monkeypatch.setattr(limits, "LINE_BYTES", limits.MIB)
    source = plan("S\nS\n" + "more\n" * 400_000 + "S\n", record_start="^S")
    for end in 3, None:
        assert "line 2: a record is longer than 1 MiB; check that --rec" in source.refusal(0, end)


@pytest.mark.parametrize(("name", "pattern"), [("lines", "("), ("csv", "^a"), ("whole", "^a")])
def test_a_pattern_that_cannot_apply_is_refused(plan, name, pattern):
    with pytest.raises(Refusal, match=r"--record-start|a record.s start"):
        plan("a\n", name, record_start=pattern)
