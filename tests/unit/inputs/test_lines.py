import gzip
import io
import itertools
import lzma
import random
import tarfile
import zipfile
import zlib

import pytest

from sshmr.worker.errors import Damaged, Refusal
from sshmr.worker.inputs import SplitReader, limits

BOM = b"\xef\xbb\xbf"


def expected_lines(content, name, hadoop=False):
    if name == "raw":
        return [line.removesuffix(b"\n") for line in io.BytesIO(content)]
    content = content.removeprefix(BOM)
    if hadoop:
        return content.splitlines()
    content = content.replace(b"\r\n" if b"\n" in content else b"\r", b"\n")
    lines = [line.lstrip(b"\0") for line in io.BytesIO(content)]
    return [line.removesuffix(b"\n") for line in lines if line]


@pytest.mark.parametrize(("name", "hadoop"), [("lines", False), ("lines", True), ("raw", False)])
@pytest.mark.parametrize("block_bytes", [1, 2, 3, 1000])
def test_splits_at_every_offset_give_each_line_once(plan, monkeypatch, name, hadoop, block_bytes):
    monkeypatch.setattr(limits, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(limits, "HEAD_BYTES", 4)
    monkeypatch.setattr(limits, "SCAN_BYTES", block_bytes)
    rng = random.Random(block_bytes)
    parts = [b"a", b"bc", b"\n", b"\r", b"\r\n", BOM, "é\u2028".encode(), b"\xe9", b"\x0c", b"\0"]
    for _ in range(40):
        content = b"".join(rng.choices(parts, k=rng.randrange(12)))
        source = plan(content, name, None if name == "raw" else "utf-8", hadoop_lines=hadoop)
        lines = expected_lines(content, name, hadoop)
        assert source.file["splittable"]
        objects = lines if name == "raw" else [x.decode(errors="surrogateescape") for x in lines]
        for cut in range(len(content) + 1):
            edges = [0, cut, rng.randint(cut, len(content)), len(content)]
            ranges = list(itertools.pairwise(edges))
            readers = [source.reader(*edge) for edge in ranges]
            blocks = [block for reader in readers for block in reader.blocks()]
            assert b"".join(blocks) == b"".join(line + b"\n" for line in lines)
            assert all(block.endswith(b"\n") for block in blocks)
            assert sum(reader.bytes_read for reader in readers) == len(content)
            assert sum(reader.records for reader in readers) == len(lines)
            assert [record for edge in ranges for record in source.records(*edge)] == objects


def test_an_uploaded_split_is_not_sniffed_again(plan):
    lines = [b"first", BOM + b"kept", b"\x1f\x8b\x08", b"\xff\xfea", b"last"]
    source = plan(b"\r\n".join(lines))
    for cut in range(source.file["size"]):
        blocks = [*source.uploaded_reader(0, cut).blocks(), *source.uploaded_reader(cut).blocks()]
        assert b"".join(blocks) == b"\n".join(lines) + b"\n"


def test_a_lost_upload_is_not_blamed_on_the_input(plan, tmp_path):
    source = plan("a\n")
    with pytest.raises(Damaged):
        list(SplitReader(source.split(), source.format, copy=str(tmp_path / "gone")).blocks())


@pytest.mark.parametrize("content", [b"caf\xc3\xa9\ncaf\xe9\nx\0y\n", b"x\0y\n", b"a\nb\t\n"])
def test_bytes_pass_through(plan, content):
    assert plan(content).piped() == content


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r%\n"])
def test_locate_names_the_line_of_the_file(plan, ending):
    source = plan("".join(f"{number}{ending}" for number in range(1, 100_001)))
    reader = source.reader(10_001)
    batches = 0
    for batch in reader.batches():
        assert reader.locate(reader.records - len(batch)) == f"line {int(batch[0].split()[0]):,}"
        assert reader.locate(reader.records - 1) == f"line {int(batch[-1].split()[0]):,}"
        batches += 1
    assert batches > 1
    uploaded = source.uploaded_reader(10_001)
    next(uploaded.blocks())
    assert uploaded.locate(2) == "line 3 after byte 10,001"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("block_bytes", [1, 7, 64])
def test_the_line_limit_is_exact(plan, monkeypatch, ending, block_bytes):
    monkeypatch.setattr(limits, "LINE_BYTES", 100)
    monkeypatch.setattr(limits, "HEAD_BYTES", 4)
    monkeypatch.setattr(limits, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(limits, "SCAN_BYTES", 8)
    lines = ["a", "x" * 100, "y" * 100, "b"]
    assert plan(ending.join(lines)).records() == lines
    assert plan(ending.join(["a", "x" * 101, "b"])).refusal().startswith("data, line 2: a line is")
    source = plan(ending.join(["a", "b", "x" * 999]), hadoop_lines=True)
    assert source.refusal(1, 9).startswith("data, line 3: a line")


@pytest.mark.parametrize("text", ["one\r\ntwo\r\n", "жил\nщи\n", "上海\n北京\n", "word"])
@pytest.mark.parametrize(
    "encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
)
def test_wide_text_is_refused_with_the_option_that_reads_it(plan, text, encoding):
    content = text.encode(encoding)
    assert f"--encoding {encoding}" in plan(content).refusal()
    assert f"--encoding {encoding}" in plan(gzip.compress(content)).refusal()
    assert not plan(content).file["splittable"]
    source = plan(content, encoding=encoding)
    assert not source.file["splittable"]
    assert source.records() == text.splitlines()


@pytest.mark.parametrize(("encoding", "word"), [("cp1252", "café€"), ("shift_jis", "表示")])
def test_other_encodings_split_and_reach_commands_as_utf8(plan, encoding, word):
    source = plan(f"{word}\r\n{word}".encode(encoding), encoding=encoding)
    assert source.file["splittable"]
    for cut in range(source.file["size"]):
        assert source.piped(0, cut) + source.piped(cut) == f"{word}\n{word}\n".encode()


def test_a_wrong_encoding_is_named(plan):
    assert plan(b"a\nb\n\x81\n", encoding="cp1252").refusal().startswith("data, line 3: the text")
    assert "--encoding utf-8" in plan(BOM + b"a\n", encoding="latin-1").refusal()
    assert "utf-16-le" in plan("a\n".encode("utf-16-le"), encoding="utf-16").refusal()
    assert "line 2" in plan("a\nb".encode("utf-16")[:-1], encoding="utf-16").refusal()
    assert plan(b"a\0b\0", encoding="utf-8").records() == ["a\0b\0"]


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_refused_at_planning(plan, encoding):
    with pytest.raises(Refusal, match=encoding):
        plan("a\n", encoding=encoding)


def test_containers_are_not_read_as_text(plan):
    zipped, tarred = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("a.txt", "a\n")
    with tarfile.open(fileobj=tarred, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    assert "zip archive" in plan(zipped.getvalue(), "csv").refusal()
    assert "tar archive" in plan(tarred.getvalue()).refusal()
    assert "compressed twice" in plan(gzip.compress(gzip.compress(b"a\n"))).refusal()
    for packed in zlib.compress(b"a\n"), lzma.compress(b"a\n", lzma.FORMAT_ALONE):
        assert "a method that sshmr does not read" in plan(packed).refusal()
    assert plan(zipped.getvalue(), "whole").piped() == zipped.getvalue()


def test_whole_is_one_untouched_record(plan):
    source = plan(b"a\r\n\xe9", "whole")
    assert not source.file["splittable"]
    assert source.piped() == b"a\r\n\xe9"
    assert source.records() == ["a\r\n\udce9"]
    assert plan(b"", "whole").records() == [""]
    assert list(plan(b"", "whole").reader().blocks()) == []
    assert "--encoding utf-16" in plan("é".encode("utf-16"), "whole").refusal()
    assert plan("é".encode("utf-16"), "whole", "utf-16").records() == ["é"]


def test_the_whole_limit_counts_unpacked_bytes(plan, monkeypatch):
    monkeypatch.setattr(limits, "WHOLE_BYTES", 1000)
    assert plan(b"a" * 1000, "whole").records() == ["a" * 1000]
    assert "the limit of --format whole" in plan(gzip.compress(b"a" * 1001), "whole").refusal()


def test_a_lone_cr_is_data_unless_the_file_has_no_lf(plan):
    assert plan("INFO 10%\r50%\r100%\nWARN x\r\n").records() == ["INFO 10%\r50%\r100%", "WARN x"]
    progress = "1%\r" * 200_000
    for content in progress.encode(), gzip.compress(progress.encode()):
        assert plan(content).records() == ["1%"] * 200_000
    assert plan(progress + "done\n").records() == [progress + "done"]


def test_nuls_that_start_a_line_are_counted_and_hit_no_limit(plan, monkeypatch):
    monkeypatch.setattr(limits, "LINE_BYTES", 1000)
    nuls = b"\0" * 600_000
    source = plan(nuls + b"a 1\n" + nuls + b"x\0y\n" + nuls)
    edges = itertools.pairwise(range(0, source.file["size"] + 1, source.file["size"] // 8))
    readers = [source.reader(*edge) for edge in edges]
    assert b"".join(block for reader in readers for block in reader.blocks()) == b"a 1\nx\0y\n"
    assert sum(reader.skipped["nul_bytes"] for reader in readers) == 3 * len(nuls)
