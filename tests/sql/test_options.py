"""A table's option is obeyed or refused, folders give DuckDB's columns, and advice speaks SQL."""

import re

import duckdb
import pytest

import sshmr
from sshmr.query.binder import Binder
from sshmr.query.compiler import Compiler
from sshmr.query.definitions import Definitions

REFUSED = {
    "read_access_log('f', format = 'combined')": "has no option format",
    "read_syslog('f', auto_detect = true)": "has no option auto_detect",
    "read_csv('f', format = 'auto')": "has no option format",
    "read_json('f', strict_mode = true)": "has no option strict_mode",
    "read_parquet('f', new_line = '\\n')": "has no option new_line",
    "read_json('f', format = 'csv')": 'cannot obey format = "csv"',
    "read_parquet('f', union_by_name = false)": "cannot obey union_by_name = false",
    "read_lines('f', compression = 'lz4')": "cannot obey compression",
    "read_csv('f', new_line = '|')": "cannot obey new_line",
    "read_csv('f', strict_mode = false)": "cannot obey strict_mode",
    "read_csv('f', maximum_line_size = 80)": "cannot obey maximum_line_size",
    "read_json('f', maximum_object_size = 80)": "cannot obey maximum_object_size",
    "read_csv('f', files_to_sniff = 1)": "cannot obey files_to_sniff",
    "read_csv('f', auto_detect = false)": "needs columns",
    "read_csv('f', delim = ',', sep = ';')": "one value for delim",
    "read_csv('f', skip = 1, skip = 2)": "one value for skip",
    "read_csv('f', header = NULL)": "one value for header",
    "read_csv('f', skip = -1)": ">= 0",
    "read_logfmt('f', sample_size = 0)": "-1 or above 0",
    "read_csv('f', thousands = '.')": "thousands and decimal_separator are both",
    "read_csv('f', delim = '#', comment = '#')": "delim and comment are both",
    "read_csv('f', quote = '', escape = '\\')": "needs a quote",
    "read_csv('f', columns = {a: int}, names = ['b'])": "leave out names and types",
    "read_csv('f', columns = {a: int}, types = ['text'])": "leave out names and types",
    "read_csv('f', names = ['a', 'A'])": "one name twice",
    "read_csv('f', hive_types = {a: int})": "has no option hive_types",
    "read_regex('f', ['(?P<a>.)', '(?P<b>.)'])": "is called as",
    "upload('f.csv', delim := ';')": "upload takes no options",
    "read_csv(shared('f', delim = ';'))": "shared takes no options",
    "upload('f.csv', 'g.json')": "cannot tell the format",
    "upload('f.csv') with ordinality": "no WITH ORDINALITY",
}


def test_an_option_that_would_not_be_obeyed_is_refused():
    with Binder() as binder:
        for table, message in REFUSED.items():
            with pytest.raises(sshmr.UsageError, match=re.escape(message)):
                Compiler(binder, f"from {table}", False, Definitions())


@pytest.mark.parametrize(
    "options",
    [
        "auto_detect = false, columns = {p: text, q: text, r: text}",
        "normalize_names = true",
        "normalize_names = true, names = ['X y']",
        "auto_detect = true, union_by_name = true, strict_mode = true, new_line = '\\n', "
        "compression = 'auto', parallel = false, max_line_size = 3000000, files_to_sniff = -1",
    ],
)
def test_an_option_that_is_taken_means_what_it_does_in_duckdb(ask, tmp_path, options):
    query = f"from read_csv('{tmp_path}/t.csv', {options})"
    rows, expected = ask(query, {"t.csv": "A b,Order,Time\nx,y,1\n"}), duckdb.sql(query)
    assert (ask.last.columns, rows) == (expected.columns, expected.fetchall())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("filename = true", "already has a column filename"),
        ("filename = 'k'", "already has a column k"),
        ("types = ['text', 'int', 'int']", "has 2 columns, but more types"),
    ],
)
def test_an_option_must_fit_the_files(ask, options, message):
    with pytest.raises(sshmr.UsageError, match=message):
        ask(f"from read_csv('*/t.csv', {options})", {"k=x/t.csv": "filename,n\nx,1\n"})


def test_ignore_errors_overrides_skip_bad():
    with Binder() as binder:
        query = "from read_csv('f', ignore_errors = false), read_csv('g')"
        assert [t.skips_bad for t in Compiler(binder, query, True, Definitions()).tables] == [
            False,
            True,
        ]


FOLDERS = [
    ("parquet", ["a=5"], ""),
    ("csv", ["A=5"], ""),
    ("json", ["a=5/z=1"], ""),
    ("parquet", ["x=2/x=1"], ""),
    ("csv", ["x=2/X=1/Z=3"], ""),
    ("csv", ["x=1", "y=1"], ""),
    ("csv", ["x=1", "x=2/y=1"], ""),
    ("csv", ["x=1/y=NULL/z=", "x=null/y=b/z=1", "x=__HIVE_DEFAULT_PARTITION__/y=c%2Fd/z=2"], ""),
    ("csv", ["d=2026-1-2/e=2026-02-30/m=01/t=2026-01-02T10:00:00/u=99999999999999999999"], ""),
    ("csv", ["x=a?b/y=b=c/z=1"], ""),
    ("csv", ["x=1.5/y=2"], ""),
    ("csv", ["a=1"], ", hive_partitioning = false"),
]


@pytest.mark.parametrize(("kind", "folders", "options"), FOLDERS, ids=range(len(FOLDERS)))
def test_folders_give_duckdbs_columns(ask, tmp_path, kind, folders, options):
    for number, folder in enumerate(folders):
        (tmp_path / folder).mkdir(parents=True)
        duckdb.sql(f"copy (select {number}::bigint n, 'own' a) to '{tmp_path}/{folder}/f.{kind}'")
    query = f"from read_{kind}('{tmp_path}/**/f.{kind}'{options}) order by n"
    rows, expected = ask(query), duckdb.sql(query)
    assert (ask.last.columns, rows) == (expected.columns, expected.fetchall())
    assert ask.last.types == list(map(str, expected.types))


def test_folders_that_were_asked_for_must_agree(ask):
    files = {"x=1/t.csv": "a\n1\n", "y=1/t.csv": "a\n1\n"}
    with pytest.raises(sshmr.UsageError, match="have different keys"):
        ask("from read_csv('*/t.csv', hive_partitioning = true)", files)


def test_folders_above_a_relative_pattern_are_no_columns(tmp_path, monkeypatch):
    (tmp_path / "a=1/b=2/b=3").mkdir(parents=True)
    (tmp_path / "a=1/b=2/b=3/t.csv").write_text("a\n7\n")
    monkeypatch.chdir(tmp_path / "a=1/b=2")
    with sshmr.connect() as client:
        assert client.sql("from '**/t.csv'").rows == duckdb.sql("from '**/t.csv'").fetchall()
        assert client.sql("from upload('**/t.csv')").rows == [(7, 3)]
        assert client.sql("from read_csv(source('c=4/; echo a; echo 7'))").rows == [(7,)]


ADVICE = [
    (b"1,2\n3,4\n", "read_csv('f')", "give header = true; if the table has none, header = false"),
    (b"x\na,b\nc,d\n", "read_csv('f')", "with skip, or the separator with delim"),
    (b"a,b;c\nd,e;f\n", "read_csv('f')", "name it with delim"),
    (b"a,b\n1,2\n1,2,3\n", "read_csv('f')", "delim and skip"),
    (b"a,b,\n" + b"1,2,\n" * 300 + b"1,2,3\n", "read_csv('f')", "names = [...]"),
    (b"a,b\n\xe9,2\n", "read_csv('f')", "such as encoding = 'cp1252'"),
    (b"a,b\n1,\0x\n", "read_csv('f')", "encoding"),
    ("a\n".encode("utf-16"), "read_lines('f')", "use encoding = 'utf-16'"),
    (b"a\n", "read_lines('f', encoding = 'klingon')", "give the option encoding a name"),
    (b"a\n", "read_lines('f', record_start = '(')", "Python's re"),
    (b"PK\3\4\x14\0\0\0\0\0", "read_json('f')", "unpack or export it first"),
]


def test_advice_is_in_sqls_own_terms(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with sshmr.connect() as client:
        for content, table, advice in ADVICE:
            (tmp_path / "f").write_bytes(content)
            with pytest.raises(sshmr.SshmrError, match=re.escape(advice)) as caught:
                client.sql(f"from {table}")
            assert set(re.findall(r"--[a-z-]+|mapper", str(caught.value))) <= {"--skip-bad"}
