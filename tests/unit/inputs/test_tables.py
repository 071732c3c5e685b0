import csv
import gzip
import io
import itertools
import random

import pytest

from sshmr.worker.codec.escaping import escape
from sshmr.worker.errors import Refusal
from sshmr.worker.inputs import limits

CLEAN = 'name,code,note\nZoë,0E8,"a, b"\nBob,007,\n'
ROWS = [
    {"name": "Zoë", "code": "0E8", "note": "a, b"},
    {"name": "Bob", "code": "007", "note": ""},
]
SEMICOLONS = "name;code;note\nZoë;0E8;a, b\nBob;007;\n"
AS_SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "no last ending": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "bars": SEMICOLONS.replace(";", "|"),
    "declared": "sep=:\r\n" + SEMICOLONS.replace(";", ":"),
    "empty rows": "\n,,\n" + CLEAN.replace("\n", "\n,,\n \n"),
    "title": "Staff\n" + CLEAN,
    "padded titles": "Staff list,,\nMay,,\n,,\n" + CLEAN,
    "title with commas": "Staff list, Berlin\n\n" + CLEAN,
    "title above semicolons": "Staff, May 2024\n\n" + SEMICOLONS,
    "facts above": "Report\nExported,2024-05-01\n\n" + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "spaces": 'name, code, note\nZoë, 0E8, "a, b"\nBob, 007, \n',
    "joined tables": CLEAN.replace("Bob", "name,code,note\nBob"),
    "joined with boms": "\ufeff" + CLEAN.replace("Bob", '\ufeff"name",code,note\nBob'),
    "joined with titles": "sep=,\nStaff,,\n,,\n"
    + CLEAN.replace("Bob", "sep=,\nStaff,,\n,,\nname,code,note\nBob"),
    "compressed": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_saved_forms_give_the_clean_result(plan, form):
    source = plan(AS_SAVED[form], "csv")
    assert source.records() == ROWS
    assert source.piped() == "Zoë\t0E8\ta, b\nBob\t007\t\n".encode()


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("", []),
        ("a,b\n", []),
        ("name,\nann,\nbob,\n", [{"name": "ann"}, {"name": "bob"}]),
        ("name\nx\n\ny;z\nw\n", [{"name": "x"}, {"name": "y;z"}, {"name": "w"}]),
        (",value\n0,x\n", [{"": "0", "value": "x"}]),
        ("a;b\n1,5;2,5\n", [{"a": "1,5", "b": "2,5"}]),
        ("a,b\n1,x;y;z\n", [{"a": "1", "b": "x;y;z"}]),
        ("a,b\n x ,5'6\"\n", [{"a": " x ", "b": "5'6\""}]),
        ("GDP\n\nland,2019\nX,1\n", [{"land": "X", "2019": "1"}]),
        (
            "Source,Bank\n\nland,2019,2020,2021\nX,1,2,3\n",
            [{"land": "X", "2019": "1", "2020": "2", "2021": "3"}],
        ),
        ("Sales,,\na,b,c\nx,1,\na,b,c\n", [{"a": "x", "b": "1", "c": ""}]),
        ("land,2019,2020\n\nX,1,2\n", [{"land": "X", "2019": "1", "2020": "2"}]),
    ],
)
def test_unusual_tables(plan, content, rows):
    assert plan(content, "csv").records() == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3\n", "line 3: the header on line 1 has 2 columns, but this row has 1"),
        ("a,b\n1,2,3\n4,5,6\n", "line 1: cannot tell whether"),
        ("a,b\nx,y,z\nu,v,w\n", "line 1: cannot tell whether"),
        ('a,b\n1,2\n3,"x\n4,y\n', "line 3: a quote is never closed"),
        ('a,b\n1,"x\n2,"y"\n', "line 2: a quote is misplaced"),
        ("a,b,a\n1,2,3\n", "line 1: 2 columns are named 'a'"),
        ("a,b;c\n1,2;3\n", "could be ',' or ';'; name it with --delimiter"),
        ("name\na\nb\nc\nd,e\n", "line 5: the header on line 1 has 1 column, but this row has 2"),
        ("# Exported today\nname\nann\n", "line 1: cannot tell whether"),
        ("price\n1,5\n2,5\n", "line 1: cannot tell whether"),
        ("tags\nred;big\nblue;small\n", "line 1: cannot tell whether"),
        ("Email address\na@x;b@x\nc@x;d@x\n", "line 1: cannot tell whether"),
        ("Full name,\nann,red\nbob,blue\n", "line 1: cannot tell whether"),
        ("name,,\nann,,\nbob,left,moved\ncy,,\n", "line 1: cannot tell whether"),
        ("May,\nname,n\nx,1\nJune,\nname,n\ny,2\n", "line 5: cannot tell whether"),
        ("name\nDoe, Jane\nRoe, Rick\n", "line 1: cannot tell whether"),
        ("Exported,2024-05-01\n\nname,n\nx,1\n", "line 1: cannot tell whether"),
        ("Report,Sales\n\nname,n\nx,1\ny,2\n", "line 1: cannot tell whether"),
        ("Report:,Sales\nOwner:,Ann\n\nname,n\nx,1\n", "line 1: cannot tell whether"),
        ("Sales, May\nname,n\nx,1\n", "line 1: cannot tell whether"),
        ("name\nSmith,John\nDoe,Jane\n", "line 1: cannot tell whether"),
        ("name,,\nalice,red,cat\nbob,blue,dog\n", "--header-line"),
        ("price\r\r\n1,5\r\r\n2,5\r\r\n", "line 1: cannot tell whether"),
        ("Who,,Size,\nfirst,last,w,h\nJ,D,1,2\n", "line 1: cannot tell whether"),
        (b"a,b\r\n1,caf\xe9\r\n", "line 2: the text is not UTF-8"),
        (b"a,b\n1,2\n3,\0\0\0", "line 3: the table holds a NUL"),
        (CLEAN.encode("utf-16"), "use --encoding utf-16"),
    ],
)
def test_doubt_is_named(plan, content, message):
    assert message in plan(content, "csv").refusal()


@pytest.mark.parametrize("rows", [1, 2, 3, 100, 300])
@pytest.mark.parametrize("row", ["7,10,", "ann,10,", "ann,red,"])
@pytest.mark.parametrize("notes", ["", "Ann,Bob,Cy\n"])
def test_a_table_above_wider_notes_is_not_taken_for_titles(plan, rows, row, notes):
    content = "id,value,\n" + f"{row}\n" * rows + ",,\nPrepared,Checked,Approved\n" + notes
    assert plan(content, "csv").refusal()


def test_options_settle_doubt(plan):
    assert plan("a,b;c\n1,2;3\n", "csv", delimiter=";").records() == [{"a,b": "1,2", "c": "3"}]
    assert plan("tags\nred;big\n", "csv", delimiter=",").records() == [{"tags": "red;big"}]
    for encoding in "utf-16", "cp1252":
        assert plan(CLEAN.encode(encoding), "csv", encoding).records() == ROWS
    with pytest.raises(Refusal, match="cannot separate"):
        plan(CLEAN, "csv", delimiter="::").records()


def test_a_command_gets_cells_by_position_and_escaped(plan):
    assert plan('a,a\n"x\ty","1\r\n2"\n', "csv").piped() == b"x\\ty\t1\\r\\n2\n"


@pytest.mark.parametrize("separator", ",;\t|")
def test_what_the_csv_module_writes_is_read_back(plan, monkeypatch, separator):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 7)
    monkeypatch.setattr(limits, "HEAD_BYTES", 4)
    rng = random.Random(separator)
    for _ in range(100):
        header = ["id", "b", "c", "d"][: rng.randint(2, 4)]
        rows = [
            [f"k{number}"]
            + ["".join(rng.choices('ab é1,;\t|"\n\r', k=rng.randrange(5))) for _ in header[1:]]
            for number in range(rng.randrange(8))
        ]
        written = io.StringIO()
        csv.writer(written, delimiter=separator).writerows([header, *rows])
        expected = [dict(zip(header, row, strict=True)) for row in rows]
        assert plan(written.getvalue(), "csv").records() == expected, written.getvalue()


def test_locate_names_the_line_where_a_row_starts(plan):
    reader = plan('Title\n\na,b\n1,"x\ny"\n\n2,z\n', "csv").reader()
    next(reader.batches())
    assert [reader.locate(0), reader.locate(1)] == ["line 4", "line 7"]


def test_large_cells_are_read_and_endless_rows_refused(plan, monkeypatch):
    assert plan("a,b\n1," + "x" * 500_000, "csv").records() == [{"a": "1", "b": "x" * 500_000}]
    monkeypatch.setattr(limits, "ROW_BYTES", limits.MIB)
    rows = ("2," + "y" * 99 + "\n") * 20_000
    assert len(plan("a,b\n" + rows, "csv").records()) == 20_000
    assert "line 2: a row is longer than 1 MiB" in plan('a,b\n1,"x\n' + rows, "csv").refusal()
    assert "line 2: a line is longer than 1 MiB" in plan("a,b\n" + "x" * 2**21, "csv").refusal()
    wide = ("2," + "y" * 20_000 + "\n") * 300
    assert len(plan("a,b\n" + wide, "csv").records()) == 300


def test_the_header_line_settles_doubt(plan):
    source = plan('Report,"Sales\n\nname;n\nx;1\n', "csv", header_line=3)
    assert source.records() == [{"name": "x", "n": "1"}]
    unnamed = plan("name,,\nalice,red,cat\nbob,blue,dog\n", "csv", header_line=1)
    assert unnamed.piped() == b"alice\tred\tcat\nbob\tblue\tdog\n"
    for line in 2, 9:
        assert "empty or past the end" in plan("T\n\na\n1\n", "csv", header_line=line).refusal()
    assert plan("", "csv", header_line=3).records() == []


@pytest.mark.parametrize(
    "content",
    ["2026-01-01,web,10\n2026-01-03,db,20\n", "5\n6\n", "a,1.5\n", "2020,x\n2021,y\n",
     "ann,2000\nbob,150\n", "a,,1\nb,2,3\n"],
)  # fmt: skip
def test_a_first_record_is_never_taken_for_the_header_on_a_guess(plan, content):
    assert "may be the header or the first record" in plan(content, "csv").refusal()
    records = content.replace(",", "\t").encode()
    assert plan(content, "csv", header_line=0).piped() == records
    assert plan(content, "csv", header_line=1).piped() == records.partition(b"\n")[2]


@pytest.mark.parametrize("header", ["name,2023,2024", "name,1/22/20,1/23/20", "name,size,2"])
def test_a_header_may_hold_years_dates_or_some_numbers(plan, header):
    assert plan(f"{header}\nx,1,2\ny,3,4\n", "csv").piped() == b"x\t1\t2\ny\t3\t4\n"


def test_every_row_that_is_skipped_is_counted(plan):
    reader = plan("Staff,\n\nname,n\nx,1\n,\nStaff,\nname,n\n\0\0y,2\n", "csv").reader()
    assert b"".join(reader.blocks()) == b"x\t1\ny\t2\n"
    assert reader.skipped == {
        "title_rows": 2,
        "empty_rows": 1,
        "repeated_headers": 1,
        "nul_bytes": 2,
    }


@pytest.mark.parametrize("bad", [b"3", b"3,4,5", b'3,"half', b'3,"x"y', b"3,caf\xe9", b"3,\0"])
@pytest.mark.parametrize("rest", [b"", b'\n5,6\n7,"a\nb"\n'])
def test_a_bad_row_is_skipped_alone(plan, bad, rest):
    content = b"a,b\n1,2\n" + bad + rest
    assert "line 3" in (refusal := plan(content, "csv").refusal()) and "--skip-bad" in refusal
    reader = plan(content, "csv", skip_bad=True).reader()
    assert b"".join(reader.blocks()) == b"1\t2\n" + (b"5\t6\n7\ta\\nb\n" if rest else b"")
    assert [line for line, _ in reader.bad_records] == [3]
    assert reader.skipped == {"bad_records": 1}


def test_column_names_are_never_code(plan):
    assert plan("'}]+x,cell0\n1,2\n", "csv").records() == [{"'}]+x": "1", "cell0": "2"}]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", ",\t")
def test_whole_blocks_give_what_single_rows_would(plan, separator, quoting):
    rng = random.Random(quoting)
    for _ in range(150):
        alphabet = rng.sample(["a", "é", " ", ",", "\t", '"', "\n", "\r\n", "\\", "n"], 4)
        rows = [
            ["".join(rng.choices(alphabet, k=rng.randrange(4))) + end for end in ("", "k", "")]
            for _ in range(rng.randint(1, 3))
        ]
        written = io.StringIO()
        csv.writer(written, delimiter=separator, quoting=quoting).writerows(["xyz", *rows])
        source = plan(written.getvalue(), "csv", delimiter=separator, header_line=1)
        assert source.records() == [dict(zip("xyz", row, strict=True)) for row in rows]
        assert source.piped().decode() == "".join("\t".join(map(escape, r)) + "\n" for r in rows)
        heights = [1 + "".join(row).count("\n") for row in rows[:-1]]
        next((reader := source.reader()).batches())
        assert list(reader.batch_lines) == list(itertools.accumulate(heights, initial=2))


def test_units_and_totals_are_records_and_are_pointed_out(plan):
    reader = plan("fruit,weight\n,kg\napple,1\npear,2\nTotal,3\n", "csv").reader()
    assert len(next(batches := reader.batches())) == 4 and not list(batches)
    assert [line for line, _ in reader.doubts] == [2, 5]
    list((reader := plan("firm,n\nTotal,1\nShell,2\nBP,3\n", "csv").reader()).batches())
    assert reader.doubts == []


def test_a_table_without_a_header_at_every_cut(plan):
    source = plan('"a\nb";1\nc;2\nc;2\n', "csv", header_line=0)
    for cut in range(source.file["size"]):
        assert source.piped(0, cut) + source.piped(cut) == b"a\\nb\t1\nc\t2\nc\t2\n"
