"""A CSV's options mean what they do in DuckDB, and none of them changes the other rules."""

import random

import duckdb
import pytest

from sshmr.worker.errors import BadInput
from sshmr.worker.inputs import limits

COMMENT, PADDING, ESCAPE = "comment = '#'", "null_padding = true", "escape = '\\'"
AS_IN_DUCKDB = [
    ('a,b#c\n1,x#y,"\n2,"x#y" #z\n#3,w\n4,"x\n#y"\n5,5" x#y\n6,#\n', COMMENT),
    ("#x\n" * 300 + "a,b\n1,2\n", COMMENT),
    ("#x\njunk\na,b\n1,2\n", f"{COMMENT}, skip = 1"),
    ('a,b\n1,"x\\"y"\n2,C:\\dir\n3,"C:\\\\dir"\n4,"\\\\"\n', ESCAPE),
    ("a,b\n1,'x''y,'\n2,\"z\"\n", "quote = ''''"),
    ('a,b\n1,"x\n2,y"\n', "quote = ''"),
    ("a,b,c\n1\n1,2\n1,2,3\n", PADDING),
    ("a,b\n1\n1,2\n1,2,3\n", PADDING),
    ("1\n1,2\n1,2,3\n1,2\n", f"{PADDING}, header = false"),
    ("a,b\n1,2\n", f"{PADDING}, names = ['x', 'y', 'z']"),
    ("x\n\n1,2\n3,4\n", "skip = 1, header = false"),
    ('"x\ny"\na,b\n1,2\n', "skip = 2"),
    *((content, "sample_size = -1") for content in (
        "a,b,\n1,2,3\n",
        "a,b,\nx,y,z\nu,v,w\n",
        "a,b,\n1,2,\n3,4,x\n",
        "a,\n1,2\n3,4\n",
        ",a,,\n0,1,2,3\n",
    )),
    ("a,b,\n1,2,\n", "names = ['x', 'y', 'z']"),
]  # fmt: skip


@pytest.mark.parametrize(("content", "options"), AS_IN_DUCKDB, ids=range(len(AS_IN_DUCKDB)))
def test_rows_and_names_are_duckdbs(ask, tmp_path, content, options):
    query = f"from read_csv('{tmp_path}/t.csv', {options})"
    rows, expected = ask(query, {"t.csv": content}, cuts=3), duckdb.sql(query)
    assert (ask.last.columns, rows) == (expected.columns, expected.fetchall())


@pytest.mark.parametrize("option", [COMMENT, PADDING, ESCAPE, "quote = ''''", "quote = ''"])
def test_an_option_leaves_the_other_rules_alone(ask, option):
    files = {"t.csv": "\ufeffTowns\r\n\r\ncity;n\r\nrome;1\r\ncity;n\r\noslo;3\r\n;\r\n"}
    assert ask(f"from read_csv('t.csv', {option})", files, cuts=2) == [("rome", 1), ("oslo", 3)]


@pytest.mark.parametrize(("quote", "escape"), ['"\\', "'\\", "''", "]^"])
def test_random_cells_survive_each_dialect(ask, monkeypatch, quote, escape):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 50)
    rng, pieces = random.Random(quote + escape), [*"x,#\n\"'\\^] ", "\r\n"]
    rows = [(n, "".join(rng.choices(pieces, k=rng.randint(1, 4)))) for n in range(500)]

    def line(number, text):
        if text.startswith(quote) or set(text) & set(",#\n") or rng.random() < 0.5:
            text = quote + "".join(escape * (c in quote + escape) + c for c in text) + quote
        return f"{number},{text}" + rng.choice(["\n", f"#{quote},\n", f"\n#{quote}\n"])

    options = f"quote = $${quote}$$, escape = $${escape}$$, {COMMENT}"
    files = {"t.csv": "n,text\n" + "".join(line(*row) for row in rows)}
    assert ask(f"from read_csv('t.csv', {options})", files, cuts=3) == rows
    assert not ask.last.readers[0].skipped


def test_a_broken_quote_costs_one_line_in_any_dialect(ask):
    files = {"t.csv": "a,b\n1,'x\n#c\n2,y\n"}
    assert ask(f"from read_csv('t.csv', quote = '''', {COMMENT})", files, skip_bad=True) == [
        (2, "y")
    ]
    assert [line for line, _ in ask.last.readers[0].bad_records] == [2]


@pytest.mark.parametrize("names", ["names = ['x', 'y', 'z']", "columns = {x: int, y: int, z: int}"])
def test_no_file_may_have_fewer_columns_than_are_named(ask, names):
    with pytest.raises(BadInput, match="names 3 columns, but the table has 2"):
        ask(f"from read_csv('*.csv', {names})", {"1.csv": "1,2,3\n", "2.csv": "1,2\n"})


@pytest.mark.parametrize(
    "cells", ["'a'|'b,c'", "'a'|b", "'it''s'|''", "'a'|\"b\"", "'a'|'tis", "'a' b|c", "'=1|'=2"]
)
def test_single_quotes_are_refused_where_duckdb_takes_them_off(ask, tmp_path, cells):
    (path := tmp_path / "t.csv").write_text("id,s\n1,{}\n2,{}\n".format(*cells.split("|")))
    query, expected = f"from read_csv('{path}'{{}})".format, duckdb.sql(f"from '{path}'").fetchall()
    if expected[0][1].startswith("'"):
        assert ask(query("")) == expected
    else:
        with pytest.raises(BadInput, match="cells in single quotes"):
            ask(query(""))
        assert ask(query(", quote = ''''")) == expected


def test_single_quotes_may_be_kept(ask):
    assert ask("""from read_csv('t', quote = '"')""", {"t": "id,s\n1,'a'\n"}) == [(1, "'a'")]
