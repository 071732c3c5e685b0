import gzip

import pytest

from sshmr.worker.errors import BadInput, Refusal
from sshmr.worker.inputs import limits


@pytest.mark.parametrize("content", [b"", b"\0a\r\n\xff", gzip.compress(b"a\n"), b"\xff\xfea\0"])
def test_bytes_are_neither_unpacked_nor_decoded(plan, content):
    source = plan(content, "bytes", file="a.gz")
    assert not source.file["splittable"]
    assert source.records() == [content]
    assert source.piped() == content


def test_only_a_mapper_that_holds_the_bytes_has_a_limit(plan, monkeypatch):
    monkeypatch.setattr(limits, "WHOLE_BYTES", 10)
    assert "--format path" in plan(b"x" * 11, "bytes").refusal()
    assert plan(b"x" * 11, "bytes").piped() == b"x" * 11
    assert len(plan(b"x" * 11, "path").records()) == 1


def test_a_path_follows_its_file_and_is_checked_afterwards(plan):
    source = plan("content", "path")
    moved = source.path.rename(source.path.with_name("rotated"))
    reader = source.reader()
    assert list(reader.batches()) == [[str(moved)]]
    assert (reader.records, reader.bytes_read) == (1, 7)
    batches = source.reader().batches()
    next(batches)
    moved.write_text("CONTENT")
    with pytest.raises(BadInput, match="overwritten"):
        next(batches)


@pytest.mark.parametrize("name", ["raw", "bytes", "path"])
def test_an_encoding_is_refused_where_nothing_is_decoded(plan, name):
    with pytest.raises(Refusal, match="--encoding has no meaning"):
        plan("a", name, "latin-1")
