import json
import tracemalloc

import pytest

from sshmr.worker.inputs import limits
from sshmr.worker.inputs.formats import json_lines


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


@pytest.mark.parametrize("content", ["[1\n2]\n3,4\n", '"a\nb"\n', "1],[2\n", '{"a":\n1}\n'])
def test_lines_that_are_json_only_together_are_refused(plan, content):
    assert "line 1: a line is not JSON" in plan(content, "jsonl").refusal()


def test_bad_lines_are_skipped_on_request(plan):
    content = b'starting up\n{"a": 1}\n"caf\xe9"\n\0\0\0{"a": 2}\n{"a":'
    assert "--skip-bad" in plan(content, "jsonl").refusal()
    source = plan(content, "jsonl", skip_bad=True)
    assert source.records() == [{"a": 1}, {"a": 2}]
    reader = source.reader()
    assert b"".join(reader.blocks()) == b'{"a": 1}\n{"a": 2}\n'
    assert [line for line, _ in reader.bad_records] == [1, 3, 5]
    assert reader.skipped == {"bad_records": 3, "nul_bytes": 3}


def test_a_long_line_for_a_command_takes_a_few_times_its_size(plan, monkeypatch):
    monkeypatch.setattr(json_lines, "BATCH_BYTES", 10_000)
    source = plan(json.dumps([{"a": [n]} for n in range(100_000)]), "jsonl")
    tracemalloc.start()
    try:
        assert len(source.piped()) == source.file["size"] + 1
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5 * source.file["size"]
