"""The usual spellings of a time are read as times, and the others are never ordered as text."""

import csv
import io
import json
import re
from datetime import date, datetime, timezone

import pytest

from sshmr.errors import UsageError
from sshmr.worker.errors import Refusal
from sshmr.worker.logs import stamps

DAY = date(2026, 1, 31)
LOCAL = datetime(2026, 1, 31, 17, 5, 9)
FINE = LOCAL.replace(microsecond=863_000)
INSTANT = LOCAL.replace(tzinfo=timezone.utc)
SPELLINGS = {
    "2026-01-31": DAY,
    "2026-1-31": DAY,
    "2026/01/31": DAY,
    "2026.01.31": DAY,
    "01/31/26": DAY,
    "1-31-26": DAY,
    "1/31/99": date(1999, 1, 31),
    "31.1.2026": DAY,
    "31 Jan 2026": DAY,
    "31 January 2026": DAY,
    "31-JAN-26": DAY,
    "31-Jan-2026": DAY,
    "Jan 31, 2026": DAY,
    "Saturday, January 31, 2026": DAY,
    "Sept. 3, 2026": date(2026, 9, 3),
    "2026-01-31T17:05:09": LOCAL,
    "2026-01-31 17:05:09,863": FINE,
    "2026-01-31_17:05:09": LOCAL,
    "2026-01-31 5:05:09 pm": LOCAL,
    "2026/01/31 17:05:09": LOCAL,
    "2026/01/31 17:05:09.863000": FINE,
    "2026-Jan-31 17:05:09.863": FINE,
    "20260131T170509": LOCAL,
    "1/31/2026, 5:05:09 PM": LOCAL,
    "01/31/2026 12:05 AM": datetime(2026, 1, 31, 0, 5),
    "01/31/26 12:05:09.5PM": datetime(2026, 1, 31, 12, 5, 9, 500_000),
    "31-Jan-2026 17:05:09.863": FINE,
    "31 Jan 2026 17:05:09.863": FINE,
    "Jan 31, 2026 5:05:09 PM": LOCAL,
    "Sat Jan 31 17:05:09 2026": LOCAL,
    "Sat Jan  3 17:05:09.863000 2026": FINE.replace(day=3),
    "2026-01-31T17:05:09Z": INSTANT,
    "2026-01-31 17:05 UTC": INSTANT.replace(second=0),
    "2026-01-31t17:05:09z": INSTANT,
    "2026-01-31T17:05:09.000000000Z": INSTANT,
    "2026-01-31T18:05+01:00": INSTANT.replace(second=0),
    "2026-01-31 19:05:09 +0200": INSTANT,
    "2026-01-31 22:35:09 +05:30": INSTANT,
    "2026-01-31 14:05:09.000 -03": INSTANT,
    "2026-01-31 12:05:09 EST": INSTANT,
    "2026-01-31 19:05:09 CEST": INSTANT,
    "2026-01-31 18:05:09 BST": INSTANT,
    "2026-02-01 01:05:09.000000000 +0800 CST": INSTANT,
    "Sat 2026-01-31 17:05:09 GMT": INSTANT,
    "20260131T170509Z": INSTANT,
    "31/Jan/2026:09:05:09 -0800": INSTANT,
    "Sat, 31 Jan 2026 18:05:09 +0100": INSTANT,
    "Sat, 31 Jan 2026 17:05:09 GMT": INSTANT,
    "Saturday, 31-Jan-26 17:05:09 GMT": INSTANT,
    "Sat Jan 31 09:05:09 PST 2026": INSTANT,
    "Sat Jan 31 06:05:09 PM CET 2026": INSTANT,
    "Sat Jan 31 18:05:09 2026 +0100": INSTANT,
    "Sat Jan 31 2026 18:05:09 GMT+0100 (Central European Standard Time)": INSTANT,
}
RECORD = {f"c{index}": text for index, text in enumerate(SPELLINGS)}


def as_csv(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("copies", [1, 50], ids=["sampled", "past the sample"])
def test_each_spelling_in_csv_and_json(ask, copies):
    files = {
        "t.csv": as_csv(RECORD, *[SPELLINGS] * copies),
        "t.json": (json.dumps({**RECORD, "in": [{"at": "31 Jan 2026"}, None]}) + "\n") * copies,
    }
    row = ask("from read_csv('t.csv', header = true)", files, budget=1)[-1]
    assert dict(zip(SPELLINGS, row, strict=True)) == SPELLINGS
    *row, nested = ask("from 't.json'", budget=1)[-1]
    assert nested == [{"at": DAY}, None]
    assert dict(zip(SPELLINGS, row, strict=True)) == SPELLINGS


def test_the_patterns_find_stamps_in_raw_lines():
    patterns = [re.compile(stamps.pattern(name).encode()) for name in stamps.FORMATS]
    for text in [*SPELLINGS, "Jan  3 17:05:09"]:
        found = (pattern.search(f"<6>[{text} INFO -5 up".encode()) for pattern in patterns)
        assert text.encode() in [match[0] for match in found if match]
        assert re.fullmatch(stamps.TIME_LIKE, text) or text.endswith(("Time)", "z")), text


@pytest.mark.parametrize(
    "values",
    [
        "01/02/2027|02/01/2026",
        "24/03/26|25/02/27",
        "24.03.26|25.02.27",
        "Dec 31 23:59:59|Feb  1 00:00:00",
        "2026-03-01 05:00:00 CST|2026-03-01 06:00:00 IST",
        "2026-03-01 05:00:00|01/Mar/2026:06:00:00 +0000",
        "[31/Dec/2026:23:59:59 +0000]|[01/Jan/2027:00:00:00 +0000]",
        "31 Jan 2024|1 Feb 2024|never",
        "2026-03-01T05:00+01:00[Europe/Berlin]|2026-03-01 06:00:00 Asia/Tokyo",
        "Dec 2025|Jan 2026",
        "9:05|25:30",
    ],
)
def test_times_that_no_type_holds_are_not_ordered(ask, values):
    files = {"t.csv": as_csv(["id", "at"], *enumerate(values.split("|")))}
    with pytest.raises(UsageError, match="at would be compared as text"):
        ask("select max(\"at\") from 't.csv'", files)


@pytest.mark.parametrize("values", ["5.4.72|5.10.99", "10.10.10.10|10.0.0.1:22", "Market 5 2024|a"])
def test_what_only_resembles_a_time_is_plain_text(ask, values):
    files = {"t.csv": as_csv(["id", "v"], *enumerate(values.split("|")))}
    assert ask("select max(v) from 't.csv'", files) == [(max(values.split("|")),)]


@pytest.mark.parametrize(
    ("usual", "late"),
    [
        ("31 Jan 2026", "31 Jan 2026 10:00"),
        ("31 Jan 2026", "30 Feb 2026"),
        ("31/01/2026", "31/01/26"),
        ("2026-01-31 17:05:09,863", "2026-01-31 17:05:09,863 +0200"),
        ("2026-01-31 17:05:09Z", "2026-01-31 17:05:09"),
        ("2026-01-31 17:05:09Z", "2026-07-31 17:05:09 CET"),
    ],
)
def test_a_later_stamp_that_needs_another_type_is_found(ask, usual, late):
    files = {"t.csv": as_csv(["id", "v"], *[[1, usual]] * 1500, [2, late])}
    with pytest.raises(Refusal, match="unlike the first ones"):
        ask("select max(v) from 't.csv'", files, budget=1)


def test_a_given_type_takes_an_offset_after_a_space(ask):
    files = {"t.csv": "n,t\n1,2026-01-31 19:05:09 +0200\n"}
    assert ask("from read_csv('t.csv', types = {t: 'timestamptz'})", files) == [(1, INSTANT)]


def test_a_date_format_settles_the_order_of_day_and_month(ask):
    files = {"t.csv": "id,day,stamp\n1,01/02/2026,01/02/2026 10:00\n"}
    with pytest.raises(UsageError, match=r"day cannot be taken for a date.*dateformat"):
        ask("select id from 't.csv' where day = '2026-02-01'", files)
    assert ask("select id from 't.csv' where day = '01/02/2026'") == [(1,)]
    assert ask("from read_csv('t.csv', dateformat = '%d/%m/%Y')") == [
        (1, date(2026, 2, 1), datetime(2026, 2, 1, 10))
    ]


def test_nanoseconds_are_cut_off_as_in_duckdb(ask, set_zone):
    set_zone("America/Los_Angeles")
    stamps = ["2026-11-01T03:00:00.123456789Z", "0001-01-01T00:00:00Z"]  # Go's zero time
    files = {"t.json": "".join(json.dumps({"t": t, "l": t[:-1]}) + "\n" for t in stamps)}
    query = """select max(t)::date, max(t) >= date '2026-11-01', count(now() - t), max(l)
        from 't.json'"""
    local = datetime(2026, 11, 1, 3, 0, 0, 123456)
    assert ask(query, files) == [(date(2026, 10, 31), False, 2, local)]


@pytest.mark.parametrize(
    ("values", "expression"),
    [
        ("2026-01-13|01/13/2026", "d = '01/13/2026'"),
        ("2026-01-13|01/13/2026|N/A", "count(distinct d)"),
        ("2026-01-13|13 Jan 2026", "count(*) over (partition by d)"),
        ("13/01/2026|01/13/2026", "d in (select d from 't.csv')"),
        ("13/01/26", "d::date"),
        ("13/01/26", "d = date '2026-01-13'"),
        ("01/02/2026", "try_cast(trim(d) as timestamp)"),
        ("01/02/2026", "d like '2026-%'"),
        ("31 Jan 2026|never", "try_cast(d as date)"),
    ],
)
def test_dates_that_stay_text_are_not_misread(ask, values, expression):
    files = {"t.csv": as_csv(["id", "d"], *enumerate(values.split("|")))}
    with pytest.raises(UsageError, match=r"^d (would|cannot).*(dateformat|strptime)"):
        ask(f"select {expression} from 't.csv'", files)


def test_dates_in_one_spelling_are_equal_as_text(ask):
    files = {"t.csv": "id,a,b\n1,2026-01-13,1/2/2026\n2,0000-00-00,01/03/2026\n3,N/A,\n"}
    query = """select count(distinct a), count(distinct b), max(try_cast(a as date)),
        count(*) filter (a = '2026-01-13') from 't.csv'"""
    assert ask(query, files) == [(3, 2, date(2026, 1, 13), 1)]


@pytest.mark.parametrize(
    ("text", "expression", "value"),
    [
        ("31/Jan/2026:19:05:09 +0200", "strptime(t, '%d/%b/%Y:%H:%M:%S %z')", INSTANT),
        ("31 Jan 2026", "try_strptime(x::varchar, '%d %b %Y')::date", DAY),
        ("2026-01-31 17:05:09,863", "strptime(t[:19], '%Y-%m-%d %H:%M:%S')", LOCAL),
        ("2026-01-31T17:05:09", "strptime(t, '%Y-%m-%dT%H:%M:%S')", LOCAL),
        ("2026-01-31T17:05:09", "strptime(t::varchar, '%Y-%m-%d %H:%M:%S')", LOCAL),
        ("01/31/2026", "strptime(t || ' 17:05:09', '%Y-%m-%d %H:%M:%S')", LOCAL),
        ("01/31/2026", "strptime(t || ' 17:05:09', '%m/%d/%Y %H:%M:%S')", LOCAL),
    ],
)
def test_strptime_gets_the_text_that_its_format_is_for(ask, text, expression, value):
    query = f"select {expression} from (select t, t as x from 't.csv')"
    assert ask(query, {"t.csv": as_csv(["id", "t"], [1, text])}) == [(value,)]
