"""What a query leaves out or changes is always said, and what it reads is what it planned."""

import csv
import io
import os

import duckdb
import pytest

import sshmr
from sshmr.query.results import ResultFormat
from sshmr.worker.errors import BadInput, Failure
from sshmr.worker.inputs import SplitReader, list_files
from sshmr.worker.sql import engine, program, records
from tests.sql.chain import Chain
from tests.sql.test_jobs import sql

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t1", "\r=1", " =1", '=A("a,b")', "--", "\uff1d1"]
PLAIN = ["-", "-5", "+4930", "-1.5e-3", "a=b", "'=1", " x"]


def test_skipped_records_are_reported_even_when_quiet(local, monkeypatch):
    local.write("t.json", '{"a": 1}\noops\n')
    local.write("t.csv", "a,b\n\n1,2\n")
    run = "--upload", "t.json", "--format", "jsonl", "--mapper", "wc -l"
    for outcome in (
        sql(local, "select count(*) from 't.json'", "--skip-bad", "-q"),
        local.run(*run, "--skip-bad", "-q"),
    ):
        assert outcome.lines[-1] == "1"
        assert "1 bad record" in outcome.stderr and "t.json, line 2" in outcome.stderr
    assert sql(local, "from 't.csv'", "-q").stderr == ""  # an empty row is no record
    monkeypatch.chdir(local.folder)
    with sshmr.connect() as client:
        with pytest.warns(UserWarning, match="1 bad record"):
            assert client.sql("from read_json('t.json', ignore_errors = true)").rows == [(1,)]
        with pytest.warns(UserWarning, match="1 bad record"):
            client.run(upload="t.json", format="jsonl", mapper="wc -l", skip_bad=True)


def test_a_file_with_only_bad_records_is_an_error(local):
    local.write("good.json", '{"a": 1}\n')
    local.write("other.json", "a=1\na=2\n")
    query = "select count(*) from '*.json'", "--skip-bad", "-q"
    run = "--upload", "*.json", "--format", "jsonl", "--mapper", "wc -l", "--skip-bad"
    for outcome in sql(local, *query, status=1), local.run(*run, status=1):
        assert "only bad records" in outcome.stderr and "other.json" in outcome.stderr
        assert not outcome.stdout
    outcome = local.sshmr("resume", "--allow-partial", status=3)
    assert "no record parses" in outcome.stderr and sum(map(int, outcome.lines)) == 1


def test_a_split_with_only_bad_records_is_no_error(local):
    local.write("t.json", ("x" * 99 + "\n") * 30_000 + '{"a": 1}\n')
    job = "--upload", "t.json", "--format", "jsonl", "--split", "--mapper", "wc -l", "-n", 0
    counts = local.run(*job, "--skip-bad", "--slots", 2).lines
    assert len(counts) > 1 and sum(map(int, counts)) == 1


def test_a_line_that_is_being_written_is_left_out_of_a_live_log_only(ask, tmp_path):
    assert ask("from 't.json'", {"t.json": '{"a": 1}\n{"a": 2}\n{"a": "x'}, cuts=3) == [(1,), (2,)]
    assert sum(reader.skipped["unfinished_lines"] for reader in ask.last.readers) == 1
    os.utime(tmp_path / "t.json", (0, 0))
    with pytest.raises(BadInput, match="not a JSON object"):
        ask("from 't.json'")


def test_no_cell_of_a_csv_runs_as_a_formula(local):
    cells = ", ".join(f"$${cell}$$" for cell in FORMULAS + PLAIN)
    query = f'select unnest([{cells}]) as "=name", -1 as "-", -interval 1 day as span'
    expected = [
        ["'=name", "-", "span"],
        *([f"'{cell}", "-1", "-1 day"] for cell in FORMULAS),
        *([cell, "-1", "-1 day"] for cell in PLAIN),
    ]
    printed = sql(local, query, "--output-format", "csv")
    assert "11 cells that a spreadsheet would run" in printed.stderr
    sql(local, query, "--output-format", "csv", "-o", "out")
    assert local.manifest()["quoted_formulas"] == 11
    (part,) = (local.folder / "out").glob("part-*")
    for content in printed.stdout, part.read_bytes():
        assert list(csv.reader(io.StringIO(content.decode(), newline=""))) == expected
    assert sql(local, f"{query} limit 1").lines == ["=name\t-\tspan", "=1+1\t-1\t-1 day"]


def test_only_the_formulas_in_the_result_are_counted(local):
    local.write("t.csv", "n,s\n" + "".join(f"{n},=A{n}\n" for n in range(5000)))
    query = "select s::enum('=A2', '=A3') as e, s::blob as b from 't.csv' where n < 4 and n > 1"
    for text, count in (query, 4), ("from 't.csv' order by n desc limit 3", 3):
        sql(local, text, "--output-format", "csv")
        assert local.manifest()["quoted_formulas"] == count


def test_a_name_cannot_start_a_row_of_its_own():
    assert ResultFormat("csv", False).header(["a\r=1", "b"]) == '"a\r=1",b\n'


@pytest.mark.parametrize("moment", ["sample", "map"])
@pytest.mark.parametrize("then", ["nothing", "another file", "back again"])
def test_a_parquet_file_that_is_rotated_as_duckdb_starts(tmp_path, monkeypatch, moment, then):
    path, rotated, run = tmp_path / "t.parquet", tmp_path / "t.parquet.1", engine.run
    duckdb.sql(f"copy (select 1 as planned) to '{path}'")

    def rotate_and_run(*arguments):
        monkeypatch.setattr(engine, "run", run)
        path.rename(rotated)
        if then != "nothing":
            duckdb.sql(f"copy (select 2 as planned) to '{path}'")
        try:
            return run(*arguments)
        finally:
            if then == "back again":
                rotated.rename(path)

    with Chain("from 't.parquet'", tmp_path) as chain:
        monkeypatch.setattr(engine, "run", rotate_and_run)
        with pytest.raises(Failure, match="renamed or changed") as caught:
            chain.rows() if moment == "map" else Chain("from 't.parquet'", tmp_path)
        assert caught.value.kind == Failure.kind  # so it is tried again
        assert chain.rows() == [(1,)]


def test_a_thousand_columns(ask):
    row = [f"x{n}" if n % 4 == 0 else n for n in range(1000)]
    header = ",".join(f"c{n}" for n in range(1000))
    content = header + f"\n{','.join(map(str, row))}" * 10
    assert ask("from 't.csv'", {"t.csv": content}) == [tuple(row)] * 10
    with pytest.raises(sshmr.UsageError, match="10,000 columns or more"):
        ask("select c1 from 't.csv'", {"t.csv": ",".join(f"c{n}" for n in range(10_001))})


def test_a_dialect_that_the_second_release_planned_is_still_read(tmp_path):
    (tmp_path / "t.csv").write_text("junk\n#note\n1;'x;y'\n2\n")
    lines = {"name": "lines", "encoding": None, "record_start": None, "skip_bad": False}
    dialect = {"delimiter": "", "quote": "'", "escape": "", "comment": "#", "header": False}
    dialect |= {"doubtful_header": "error", "skip": 1, "null_padding": True}
    reading = {"kind": "csv", "format": lines, "dialect": dialect, "names": None}
    (file,) = list_files(["t.csv"], str(tmp_path), lines)["files"]
    split = program._migrated({"file": file, "start": 0, "end": file["size"]}, reading)
    blocks = records.blocks(SplitReader(split, lines), reading)
    assert b"".join(block for _, block in blocks) == b"1\tx;y\n2\t\n"
