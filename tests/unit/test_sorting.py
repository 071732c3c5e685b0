"""Seeded properties of the sort, the run files and the merge."""

import random
import tempfile
from collections import Counter
from functools import partial
from itertools import groupby
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sshmr.worker.errors import Damaged
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import Workspace
from sshmr.worker.shuffle import runs
from sshmr.worker.shuffle.pieces import OutputWriter, Piece, ShardStore, read_index, seal, tally
from sshmr.worker.shuffle.runs import leading_fields
from sshmr.worker.shuffle.sorting import (
    LineBuffer,
    choose_boundaries,
    deal,
    expand,
    merge_runs,
    widest_merge,
)

# Bytes on both sides of TAB and LF, and digits, which counts are made of.
LINE = st.lists(st.sampled_from([b"\0", b"\t", b"\x0b", b"\r", b"1", b":", b"a"]), max_size=4).map(
    lambda parts: b"".join(parts) + b"\n"
)
BLOCKS = st.lists(st.lists(LINE, max_size=30), max_size=12)
seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def context_in(folder):
    context = Context({"memory": 1 << 26}, Workspace(str(folder), "job"), print)
    context.scratch = str(folder)
    return context


def write(path, blocks, count=1, budget=1000, **rules):
    writer = OutputWriter(str(path), partial(deal, partitions=count, **rules))
    buffer = LineBuffer(budget, writer.spill)
    with patch.object(runs, "BLOCK_LINES", 3), patch("sshmr.worker.shuffle.sorting.TRIAL_LINES", 5):
        for block in blocks:
            buffer.add(list(block), sum(map(len, block)))
        buffer.flush()
    return writer.finish(), read_index(str(path), range(count))[0]


def merged(folder, pieces, budget=1 << 20):
    return runs.split_lines(b"".join(expand(merge_runs(context_in(folder), pieces, budget))))


@seeded
@given(BLOCKS, st.integers(1, 4), st.integers(1, 2), st.sampled_from([1, 2000, 1 << 20]))
def test_partitions_are_sorted_complete_and_keep_keys_together(blocks, count, fields, budget):
    key_of = leading_fields(fields)
    with tempfile.TemporaryDirectory() as folder:
        sent, index = write(Path(folder, "out"), blocks, count, budget, key=key_of)
        partitions = [merged(folder, index[number], budget) for number in range(count)]
    everything = [line for partition in partitions for line in partition]
    assert Counter(everything) == Counter(line for block in blocks for line in block)
    assert all(partition == sorted(partition) for partition in partitions)
    groups = [key for key, _ in groupby(everything, key_of)]
    assert len(groups) == len(set(groups))
    assert sent == tally(index.items())
    assert sent[0] == len(everything)


@seeded
@given(BLOCKS, st.lists(LINE, max_size=9), st.integers(1, 5))
def test_ranges_concatenate_in_order_and_keep_keys_together(blocks, sample, count):
    key_of = leading_fields(1)
    boundaries = choose_boundaries([(key_of(line) + b"\t", 1) for line in sample], count)
    with tempfile.TemporaryDirectory() as folder:
        _, index = write(Path(folder, "out"), blocks, count, boundaries=boundaries)
        partitions = [merged(folder, index[number]) for number in range(count)]
    everything = sorted(line for block in blocks for line in block)
    assert [line for partition in partitions for line in partition] == everything
    assert sum(len(set(map(key_of, p))) for p in partitions) == len(set(map(key_of, everything)))


@pytest.mark.parametrize("budget", [1 << 16, 1 << 26], ids=["in passes", "at once"])
def test_thousands_of_small_runs_merge_with_large_ones(tmp_path, budget):
    rng, writer, everything = random.Random(1), OutputWriter(str(tmp_path / "out")), []
    for size in [3] * 3000 + [5000] * 3:
        lines = sorted({b"%d\t1\n" % rng.randrange(9000) for _ in range(size)})
        counts = [rng.randint(1, 3) for _ in lines] if rng.random() < 0.5 else None
        writer.add_run(0, [(lines, counts)])
        everything += runs.split_lines(b"".join(expand([(lines, counts)])))
    writer.finish()
    assert merged(tmp_path, writer.runs[0], budget) == sorted(everything)
    assert (widest_merge(writer.runs[0], budget) == 3003) == (budget > 1 << 20)


def test_lines_that_start_with_many_bytes_sort_like_any_others():
    rng = random.Random(5)
    lines = [rng.randbytes(rng.randrange(3)) + b"\n" for _ in range(80_000)]
    assert deal(list(lines)) == [sorted(lines)]


def test_damage_to_any_byte_is_found(tmp_path):
    _, index = write(tmp_path / "out", [[b"a\n", b"a\n", b"b\n", b"c\n", b"d\n"]])
    [run] = index[0]
    whole = (tmp_path / "out").read_bytes()
    for position in range(len(whole)):
        flipped = whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]
        for content in (flipped, whole[:position]):
            (tmp_path / "out").write_bytes(content)
            with pytest.raises(Damaged):
                list(runs.read_blocks([run]))


def test_a_reduce_reads_only_the_versions_that_it_is_given(tmp_path):
    context = context_in(tmp_path)
    context.workspace.open()
    shard = ShardStore(context.workspace, "shard")

    def arrive(task, version):
        lines = [[f"{task} {version}\n".encode()]]
        _, index = write(tmp_path / f"{task}{version}", lines)
        shard.register([Piece(task, version, 0, index[0])])

    arrive("m0", "1")
    arrive("m1", "2")
    with open(shard.path("0.table"), "ab") as table:  # as earlier releases noted an early merge
        table.write(seal({"merged": [["m0", "1"], ["m1", "2"]], "run": ["x", 0, 1, 2, 1, ""]}))
    arrive("m1", "4")
    for version, changed in [(2, {"m1": "2"}), (4, {"m1": "4"}), (4, {})]:
        pieces, consumed = shard.runs_to_reduce([0], (2, f"{1 + version}", changed))
        assert (len(pieces), consumed[0]) == (2, 2)
        assert merged(tmp_path, pieces) == [b"m0 1\n", f"m1 {version}\n".encode()]
    for producers in [(3, "5", {}), (2, "3", {}), (2, "9", {"m1": "8"})]:
        with pytest.raises(Damaged):
            shard.runs_to_reduce([0], producers)
