import bz2
import gzip
import lzma
import random
import shutil
import subprocess
import sys
import threading
import tracemalloc

import pytest

from sshmr.worker.inputs import limits


def zstd_compress(content, *options):
    if not shutil.which("zstd"):
        pytest.skip("needs the zstd program")
    command = ["zstd", "-c", *options]
    return subprocess.run(command, input=content, capture_output=True, check=True).stdout


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": lambda content: bz2.compress(content, 1),
    "xz": lambda content: lzma.compress(content, preset=0),
    "zst": zstd_compress,
}


@pytest.fixture(params=COMPRESSORS)
def suffix(request):
    return request.param


@pytest.fixture
def compress(suffix):
    return COMPRESSORS[suffix]


@pytest.mark.parametrize("block_bytes", [1, 5, 1000])
def test_every_member_is_read_whatever_the_name(plan, compress, monkeypatch, block_bytes):
    monkeypatch.setattr(limits, "BLOCK_BYTES", block_bytes)
    source = plan(b"".join(map(compress, [b"\xef\xbb\xbfa\r", b"", b"\nb", b"c\n" * 9])))
    assert source.file["compressed"] and not source.file["splittable"]
    for reader in source.reader(), source.uploaded_reader():
        assert b"".join(reader.blocks()) == b"a\nb" + b"c\n" * 9
        assert reader.bytes_read == source.file["size"]


def test_a_cut_anywhere_is_an_error(plan, compress, suffix):
    member = compress(b"line\n" * 20)
    for size in set(range(1, 2 * len(member))) - {len(member)}:
        assert "cut short or damaged" in plan((member * 2)[:size], file=f"a.{suffix}").refusal()


def test_damage_and_trailing_garbage_are_errors(plan, compress, suffix):
    member = compress(random.Random(0).randbytes(2000).hex().encode())
    flipped = member[:900] + bytes([member[900] ^ 1]) + member[901:]
    for content in flipped, member + flipped, member + b"garbage", member + b"x", b"?" + member[1:]:
        assert "cut short or damaged" in plan(content, file=f"a.{suffix}").refusal()


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz"])
def test_zeros_may_follow_a_member(plan, compress, suffix):
    assert plan((compress(b"a\n") + bytes(100_000)) * 2).records() == ["a", "a"]
    assert "damaged" in plan(compress(b"a\n") + bytes(8) + b"x").refusal()
    assert "damaged" in plan(bytes(8), file=f"a.{suffix}").refusal()


def test_the_zstd_window_limit_is_named(plan):
    assert plan(zstd_compress(b"a\n", "--long=27")).records() == ["a"]
    refusal = plan(zstd_compress(b"a\n", "--long=31")).refusal()
    assert "needs too large a window: the limit is 128 MiB" in refusal


def test_names_do_not_make_an_archive(plan, suffix):
    assert plan(b"", file=f"a.{suffix}").records() == []
    assert plan(b"plain\n", file=f"a.{suffix}").records() == ["plain"]
    assert plan(b"BZh9 is a word\n").records() == ["BZh9 is a word"]


def test_memory_stays_small_however_well_it_compressed(plan, compress):
    reader = plan(compress((b"a" * 1023 + b"\n") * 16_384)).reader()
    tracemalloc.start()
    try:
        size = sum(map(len, reader.blocks()))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size == 16 << 20
    assert peak < 5 << 20


def test_stopping_early_leaves_no_thread(plan):
    blocks = plan(zstd_compress(random.Random(0).randbytes(3 << 20)), "raw").reader().blocks()
    before = set(threading.enumerate())
    next(blocks)
    blocks.close()
    assert set(threading.enumerate()) <= before


def test_a_change_under_an_archive_is_named_as_such(plan, compress):
    source = plan(compress(b"a\n"))
    source.path.write_bytes(b"")
    assert "it was truncated" in source.refusal()


def test_a_host_without_the_means_says_what_to_install(plan, monkeypatch):
    zstd, xz = plan(zstd_compress(b"a\n"), file="z"), plan(lzma.compress(b"a\n"), file="x")
    monkeypatch.setenv("PATH", "/nonexistent")
    monkeypatch.setitem(sys.modules, "compression.zstd", None)
    monkeypatch.setitem(sys.modules, "lzma", None)
    assert "install the zstd program" in zstd.refusal()
    assert "built without xz" in xz.refusal()
