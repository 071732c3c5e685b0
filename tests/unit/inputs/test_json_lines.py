import json

import pytest

from sshmr.worker.inputs import limits


def test_values_at_every_split(plan):
    source = plan('\ufeff{"a": "é\u2028"}\r\n\r\n  \n\ufeffnull\n[1, 2.5]', "jsonl")
    for cut in range(source.file["size"]):
        assert source.records(0, cut) + source.records(cut) == [{"a": "é\u2028"}, None, [1, 2.5]]
    assert source.piped() == '{"a": "é\u2028"}\nnull\n[1, 2.5]\n'.encode()
    assert list(plan("\n\n", "jsonl").reader().blocks()) == []


@pytest.mark.parametrize("bad", [b'{"a":', b"1 2", b"1,2", b'"caf\xe9"', b"[" * 100_000])
def test_a_bad_line_is_named_from_any_split(plan, monkeypatch, bad):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 1000)
    source = plan(b"1\n\n" * 2000 + bad + b"\n2\n", "jsonl")
    assert source.refusal().startswith("data, line 4,001: ")
    assert source.refusal(100).startswith("data, line 4,001: ")


def test_locate_counts_blank_lines(plan):
    reader = plan("1\n\n\n2\n", "jsonl").reader()
    next(reader.batches())
    assert (reader.records, reader.locate(1)) == (2, "line 4")


def test_only_real_nesting_counts_towards_the_limit(plan):
    deepest = "[" * limits.JSON_DEPTH + "]" * limits.JSON_DEPTH
    for line in deepest, json.dumps([[]] * 999), json.dumps(["\\", '"' + "[" * 999]):
        assert plan(line, "jsonl").records() == [json.loads(line)]
    assert "nested more than" in plan(f"[{deepest}]", "jsonl").refusal()
