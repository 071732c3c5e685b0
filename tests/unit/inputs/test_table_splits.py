import csv
import io
import itertools
import random

import pytest

from sshmr.worker.errors import BadInput
from sshmr.worker.inputs import limits

CELLS = [
    "",
    "x",
    "é",
    "5'6\"",
    '"',
    '""',
    "\n",
    ",",
    ",\n",
    '"\n"',
    "\r\n",
    "1,2\n3,4",
    " ",
    "\n\n",
]


@pytest.fixture(params=[3, 1000])
def small_blocks(request, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", request.param)
    monkeypatch.setattr(limits, "SCAN_BYTES", request.param + request.param % 2)
    monkeypatch.setattr(limits, "HEAD_BYTES", 4)


def written(cell, rng):
    """Quoted where it must be, and sometimes elsewhere. A quote inside a cell may stand bare."""
    if rng.random() < 0.7 and not cell.startswith(('"', " ")) and not set(cell) & set(",\r\n"):
        return cell
    return '"' + cell.replace('"', '""') + '"'


@pytest.mark.parametrize("separator", [",", ", "])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_cut_at_every_offset_gives_each_row_once(plan, small_blocks, separator, ending):
    rng = random.Random(separator + ending)
    for _ in range(6):
        rows = [
            [rng.choice(CELLS) + rng.choice(CELLS), f"k{number}", rng.choice(CELLS)]
            for number in range(rng.randrange(6))
        ]
        title = rng.choice(["", f'A 5" title{ending}{ending}'])
        lines = [separator.join(written(cell, rng) for cell in row) for row in rows]
        content = title + ending.join([separator.join("abc"), *lines]) + rng.choice(["", ending])
        source = plan(content, "csv", delimiter=",", header_line=3 if title else None)
        expected = [dict(zip("abc", row, strict=True)) for row in rows]
        size = source.file["size"]
        assert source.file["splittable"]
        for cut in range(size + 1):
            edges = itertools.pairwise([0, cut, rng.randint(cut, size), size])
            batches = (b for edge in edges for b in source.uploaded_reader(*edge).batches())
            assert [row for batch in batches for row in batch] == expected, (content, cut)


def test_no_cut_lets_a_broken_table_pass(plan):
    rng = random.Random(0)
    for _ in range(150):
        content = "a\n" + "".join(rng.choices(['"', '"', "x", "\n", "\n"], k=rng.randrange(12)))
        source = plan(content, "csv", header_line=1)
        try:
            rows = list(csv.reader(io.StringIO(content, newline=""), strict=True))
            expected = [{"a": row[0]} for row in rows[1:] if row]
        except csv.Error:
            expected = None
        for cut in range(1, len(content)):
            try:
                found = source.records(0, cut) + source.records(cut)
            except BadInput:
                found = None
            assert found == expected, (content, cut)


def test_every_split_of_a_large_table_has_its_share(plan):
    source = plan("id,note\n" + "".join(f'{n},"a\n{n},b"\n' for n in range(20_000)), "csv")
    edges = [source.file["size"] * n // 4 for n in range(5)]
    shares = [source.records(*edge) for edge in itertools.pairwise(edges)]
    assert all(4000 < len(share) < 6000 for share in shares)
    assert [int(row["id"]) for share in shares for row in share] == list(range(20_000))


def test_a_later_split_names_the_line_of_the_file(plan):
    source = plan("a,b\r\n" + '1,"x\r\ny"\r\n' * 500 + "2\r\n", "csv")
    assert source.refusal(2000).startswith("data, line 1,002: the header on line 1")
