"""One schema for all of a table's CSV files, and no value that changes on its way in."""

from datetime import date, datetime, time, timezone
from decimal import Decimal

import pytest

import sshmr
from sshmr.errors import SshmrError, UsageError
from sshmr.worker.errors import BadInput, Refusal

UTC = timezone.utc
COLUMNS = {
    "whole": (["1", " -2 ", ""], "BIGINT", [1, -2, None]),
    "huge": (["1", "18446744073709551617", ""], "HUGEINT", [1, 2**64 + 1, None]),
    "real": (["1", "0.30000000000000004", "1e-3"], "DOUBLE", [1.0, 0.1 + 0.2, 0.001]),
    "wide": (["9007199254740993", "0.5", ""], "DECIMAL(38,1)", [Decimal(2**53 + 1), 0.5, None]),
    "zip": (["01234", "90210", "7"], "VARCHAR", ["01234", "90210", "7"]),
    "code": (["0E0", "0E8", "1"], "VARCHAR", ["0E0", "0E8", "1"]),
    "phone": (["+4930", "+4940", ""], "VARCHAR", ["+4930", "+4940", None]),
    "flag": (["true", "FALSE", ""], "BOOLEAN", [True, False, None]),
    "letter": (["t", "F", ""], "BOOLEAN", [True, False, None]),
    "hour": (["9:05:00", "9:5:1", "7:30"], "TIME", [time(9, 5), time(9, 5, 1), time(7, 30)]),
    "country": (["no", "no", "no"], "VARCHAR", ["no"] * 3),
    "day": (["2026-02-01", "", "2026-03-24"], "DATE", [date(2026, 2, 1), None, date(2026, 3, 24)]),
    "no_day": (["2026-02-30", "", ""], "VARCHAR", ["2026-02-30", None, None]),
    "us": (["01/02/2026", "", "03/24/2026"], "DATE", [date(2026, 1, 2), None, date(2026, 3, 24)]),
    "eu": (["1.2.2026", "", "24.03.2026"], "DATE", [date(2026, 2, 1), None, date(2026, 3, 24)]),
    "either": (["01-02-2026", "", "03-04-2026"], "VARCHAR", ["01-02-2026", None, "03-04-2026"]),
    "neither": (["13/02/2026", "", "03/24/2026"], "VARCHAR", ["13/02/2026", None, "03/24/2026"]),
    "clock": (["10:00", "23:59:59.5", ""], "TIME", [time(10), time(23, 59, 59, 500000), None]),
    "stamp": (
        ["2026-01-02", "2026-01-02 10:00", ""],
        "TIMESTAMP",
        [datetime(2026, 1, 2), datetime(2026, 1, 2, 10), None],
    ),
    "zoned": (
        ["2026-01-02T10:00:00Z", "", "2026-01-02 10:00:00+0530"],
        "TIMESTAMP WITH TIME ZONE",
        [datetime(2026, 1, 2, 10, tzinfo=UTC), None, datetime(2026, 1, 2, 4, 30, tzinfo=UTC)],
    ),
    "text": (
        ['"a,""b""\n\tc"', "\\n\\\\d\\", "\ufeff"],
        "VARCHAR",
        ['a,"b"\n\tc', "\\n\\\\d\\", "\ufeff"],
    ),
}


@pytest.mark.parametrize("is_certain", [True, False])
def test_a_type_holds_every_value_of_every_file(ask, is_certain):
    header = ",".join(COLUMNS) + "\n"
    lines = [",".join(row) + "\n" for row in zip(*(c[0] for c in COLUMNS.values()), strict=True)]
    copies = 1 if is_certain else 400  # past the sample, so that the maps check each value
    files = {"1.csv": header + "".join(lines[:2]) * copies, "2.csv": header + lines[2]}
    rows = ask("from '*.csv'", files, budget=1)
    assert ask.last.types == [type_name for _, type_name, _ in COLUMNS.values()]
    assert rows[-3:] == list(zip(*(values for _, _, values in COLUMNS.values()), strict=True))


def test_columns_are_matched_by_name(ask):
    files = {
        "1.csv": "a,b\n1,x\n",
        "2.csv": "B;c;a\r\ny;2.5;2\r\n",
        "3.csv": "Report\n\na,b,c\n3,z,1\n",
        "4.csv": "a,b,d\n",
        "5.csv": "",
    }
    assert ask("from '*.csv'", files) == [
        (1, "x", None, None),
        (2, "y", 2.5, None),
        (3, "z", 1.0, None),
    ]
    assert ask.last.columns == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("usual", "late"), [("7", "1.5"), ("7", "007"), ("0.5", "9007199254740993"), ("", "1")]
)
def test_a_value_past_the_sample_is_never_changed_or_skipped(ask, usual, late):
    files = {"t.csv": "id,n\n" + f"1,{usual}\n" * 30_000 + f"2,{late}\n"}
    with pytest.raises(Refusal) as caught:
        ask(
            "select max(n) from 't.csv' where id = 1",
            files,
            budget=1,
            cuts=2,
            skip_bad=late == "1.5",
        )
    assert caught.value.details["input"].endswith("t.csv, line 30,002")
    assert caught.value.details["found"] == repr(late)


def test_options_for_types(ask):
    files = {"t.csv": "day;sum;id;n\n01/02/2026;1.234,5;7;n/a\n"}
    options = (
        "dateformat = '%d/%m/%Y', decimal_separator = ',', thousands = '.', nullstr = 'n/a', "
        "types = {id: 'text', n: 'int'}"
    )
    assert ask(f"from read_csv('t.csv', {options})", files) == [
        (date(2026, 2, 1), 1234.5, "7", None)
    ]


@pytest.mark.parametrize(
    ("mark", "point", "numbers", "other"),
    [
        (".", ",", {"-1.200,5": -1200.5, "3": 3}, "10.0.0.1"),
        (",", ".", {"1,234,567": 1234567, "12,34,567": 1234567}, "3,4,5"),
        (" ", ",", {"1 200": 1200}, "1234 567"),
    ],
)
def test_thousands_come_in_groups_of_three(ask, mark, point, numbers, other):
    query = f"from read_csv('t', delim = ';', thousands = '{mark}', decimal_separator = '{point}')"
    content = "n;s\n" + "".join(f"{text};{other}\n" for text in numbers)
    assert ask(query, {"t": content}) == [(number, other) for number in numbers.values()]
    with pytest.raises(Refusal, match="unlike the first ones"):
        ask(query, {"t": content * 2000 + f"{other};{other}\n"}, budget=1)


@pytest.mark.parametrize("product", ["r * amount", "r * r"])
def test_an_overflow_of_long_decimals_says_what_to_write(tmp_path, product):
    (tmp_path / "t.csv").write_text("r,amount\n0.28571428571428571429,666.6666666666666667\n")
    with pytest.raises(SshmrError, match=r"DECIMAL where a DOUBLE would round it.*::DOUBLE"):
        sshmr.sql(f"select sum({product}) from '{tmp_path}/t.csv'")


def test_a_given_type_rounds_nothing(ask):
    files = {"t.csv": "n,d\n1,1.25\n1.5,1\n2,1.255\nx,1\n"}
    query = "from read_csv('t.csv', types = {n: 'INTEGER', d: 'DECIMAL(9,2)'})"
    with pytest.raises(BadInput, match="n is no INTEGER") as caught:
        ask(query, files)
    assert caught.value.details["input"].endswith("line 3")
    assert ask(query, skip_bad=True) == [(1, Decimal("1.25"))]
    assert [line for line, _ in ask.last.readers[0].bad_records] == [3, 4, 5]


@pytest.mark.parametrize(
    ("content", "options", "columns"),
    [
        ("1\tx y\n2\tz\n", "header = false", ["column0", "column1"]),
        ('1 "x y"\n2 z\n', "header = false, delim = ' ', names = ['n']", ["n", "column1"]),
        ("junk\na|b\n1|x y\n2|z\n", "skip = 1, columns = {n: 'int', s: 'text'}", ["n", "s"]),
        ("# note\na,a\n1,'x y'\n# 3,w\n2,z\n", "quote = '''', comment = '#'", ["a", "a_1"]),
        ("My Id,É!\n1,x y\n2,z\n", "normalize_names = true", ["my_id", "e"]),
    ],
)
def test_options_for_dialects(ask, content, options, columns):
    assert ask(f"from read_csv('t', {options})", {"t": content}) == [(1, "x y"), (2, "z")]
    assert ask.last.columns == columns


def test_text_that_is_used_as_a_number_is_explained(ask):
    with pytest.raises(UsageError, match=r"amount is text, because .*separators.*'1,5'"):
        ask("select sum(amount) from 't.csv'", {"t.csv": "id;amount\n1;2\n2;1,5\n"})


@pytest.mark.parametrize("values", ["9,5 10,5", "1,200 30", "5 N/A 10", "01/02/2027 02/01/2026"])
def test_such_text_is_not_sorted_unnoticed(ask, values):
    files = {"t.csv": "id;v\n" + "".join(f"007;{value}\n" for value in values.split())}
    with pytest.raises(UsageError, match="v would be compared as text"):
        ask("select max(v) from 't.csv'", files)
    assert ask("select max(id), max(v::varchar) from 't.csv'") == [("007", max(values.split()))]


def test_the_path_gives_columns_and_never_becomes_sql(ask, tmp_path):
    name = 'year=2026/city=S%C3%A3o/it\'s "a"\n;--.csv'
    rows = ask("select *, _file, _host from '*/*/*.csv'", {name: "a\n1\n"})
    assert rows == [(1, "São", 2026, str(tmp_path / name), "here")]


@pytest.mark.parametrize("more", ["", ", comment = '#'", ", skip = 0"])
def test_files_without_a_header_lose_no_row(ask, more):
    files = {"1.csv": "web,10\ndb,20\n", "2.csv": "k,v\ndb,30\n", "3.csv": "web,40\n"}
    for names in "columns = {k: 'text', v: 'int'}", "names = ['k', 'v']":
        query = f"select count(*), sum(v) from read_csv('*.csv', {names}{more})"
        assert ask(query, files) == [(4, 100)]
    with pytest.raises(BadInput, match="may be the header or the first record"):
        ask(f"select count(*) from read_csv('*.csv'{more})")
    for header, count in ("true", 1), ("false", 2):
        assert ask(f"select count(*) from read_csv('1.csv', header = {header}{more})") == [(count,)]
