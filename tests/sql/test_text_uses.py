"""Text that stands for numbers is never ordered or rounded by accident, however it is reached."""

import json
import re
from datetime import timedelta

import pytest

from sshmr.errors import UsageError
from sshmr.worker.errors import Refusal
from tests.sql.chain import Chain

TIMES = "id,ms,name\n1,9,b\n2,100,a\n3,20,d\n4,N/A,c\n"
ORDERED = """
select id, ms from T order by 2 desc
select ms, id from T order by all
select ms as took from T order by took
select x from (select ms as x from T) order by x limit 1
with u(a, b, c) as (from T) select max(b) from u
select max(nullif(ms, 'N/A')), 1 from T
select min(coalesce(trim(ms), '0')) from T
select max(case when id > 1 then ms end) from T
select max(columns('m.')) from T where id > 0
select max(#2) from T
select arg_max(id, ms) from T
select min_by(id, ms, 2) from T
select median(ms) from T
select quantile_disc(ms, 0.5) over () from T
select greatest(ms, '50') from T
select list(id order by ms) from T
select list_sort(list(ms)) from T
select list_max(list(ms)) from T
select max(x) from (select unnest([ms]) as x from T)
select max({a: ms}) from T
select id from T where ms > '50'
select id from T where ms not between '1' and '50'
select id from T a where exists (from T b where b.ms < a.ms)
select id from T where '50' > all (select ms from T)
select a.id from T a asof join T b on a.ms >= b.ms
select rank() over (order by ms) from T
select distinct on (id) id from T order by id, ms
select name from T union all select ms from T order by 1
select x from (select first(ms) as x from T group by id) order by x
from (unpivot T on ms, name) order by value
from (summarize from T)
""".strip().split("\n")
NOT_ORDERED = """
select ms, count(*) from T group by ms order by 2, min(id)
select id from T where ms = '9' or ms <> 'N/A' or ms in ('1') or ms like '1%' order by name
select max(try_cast(ms as integer)), arg_max(ms, id), max(name), max(len(ms)) from T
select max(ms::varchar), min(cast(ms as text)), max(ms collate nocase) from T
select ms::varchar as ms from T group by ms::varchar order by 1
select name as ms from T order by ms
select distinct ms from T a join T b using (ms)
select mode(ms), list_count(list(ms)) from T
select ms, row_number() over (partition by ms order by id) from T
from T pivot (count(*) for name in ('a', 'b')) order by id
from (describe from T)
""".strip().split("\n")


def bind(query, folder):
    (folder / "t.csv").write_text(TIMES)
    with Chain(query.replace(" T", " 't.csv'"), folder) as chain:
        return chain.columns


@pytest.mark.parametrize("query", ORDERED)
def test_an_order_is_refused(query, tmp_path):
    with pytest.raises(UsageError, match=r"ms would be compared as text.*N/A"):
        bind(query, tmp_path)


@pytest.mark.parametrize("query", NOT_ORDERED)
def test_any_other_use_is_allowed(query, tmp_path):
    assert bind(query, tmp_path)


def test_the_column_at_fault_is_named(ask):
    files = {"t.csv": "a,b\n1,2\nN/A,-\n"}
    with pytest.raises(UsageError, match="b would be compared"):
        ask("select a, x from 't.csv' t(a, x) order by 2", files)
    assert ask("select max(a::varchar), max(try_cast(b as int)) from 't.csv'") == [("N/A", 2)]


@pytest.mark.parametrize(
    "test", ["v = 0", "v <> 0", "v in (0, 1)", "case v when 0 then true end", "v = len(v)"]
)
@pytest.mark.parametrize(
    ("kind", "content"),
    [("logfmt", "v=0.40\nv=0.4\nv=0\n"), ("json", '{"v": "0.40"}\n{"v": "1.25"}\n')],
)
def test_a_conversion_that_would_round_is_refused(ask, kind, content, test):
    with pytest.raises(UsageError, match=r"v would be converted.*v AS DOUBLE"):
        ask(f"from read_{kind}('t') where {test}", {"t": content})


def test_whole_numbers_are_converted_until_a_later_one_has_a_fraction(ask):
    lines = '{"v": "9"}\n{"v": "100"}\n' * 1000
    query = "select count(*) from 't.json' where v = 9"
    assert ask(query, {"t.json": lines + '{"v": "1000"}\n'}, budget=1) == [(1000,)]
    with pytest.raises(Refusal, match="unlike the first ones"):
        ask(query, {"t.json": lines + '{"v": "9.4"}\n'}, budget=1)
    assert ask(query.replace("v =", "v::double =")) == [(1000,)]


LOGS = {
    ("read_access_log", "rest"): '::1 - - [02/Jan/2026:10:00:00 +0000] "GET /" 200 5 "-" "c/8" {}',
    ("read_access_log", "user"): '::1 - {} [02/Jan/2026:10:00:00 +0000] "GET /" 200 5',
    ("read_syslog", "message"): "Jan  2 10:00:00 db1 app: {}",
    ("read_lines", "line"): "{}",
}


@pytest.mark.parametrize(("function", "column"), LOGS)
def test_a_logs_text_is_judged_as_any_other(ask, function, column):
    def log(*values):
        return {"t": "".join(LOGS[function, column].format(value) + "\n" for value in values)}

    query = f"select {{}} from {function}('t')".format
    for use in (f"max({column})", f"count(*) filter ({column} = 0)"):
        with pytest.raises(UsageError, match=rf"^{column} would be .*cast\({column} AS DOUBLE\)"):
            ask(query(use), log("9.100", "30.004", "0.200"))
    assert ask(query(f"max({column}::double)")) == [(30.004,)]
    assert ask(query(f"max({column})"), log("b", "c", "a")) == [("c",)]
    with pytest.raises(Refusal, match="unlike the first ones"):
        ask(query(f"max({column})"), log(*["9.100"] * 3000, "30.004"), budget=1)


REQUESTS = [
    {"r": {"ms": ms, "n": n, "s": s, "q": str(ms), "l": [ms]}, "o": {"n": s}, "e": e}
    for ms, n, s, e in [(9.4, 9, "b", "boom"), (10.2, 10, "a", {"code": 0.5}), (0.3, 0, "c", None)]
]
REQUESTS = {"t.json": "".join(json.dumps(record) + "\n" for record in REQUESTS)}


@pytest.mark.parametrize(
    "use",
    [
        "max(r ->> 'ms')",
        "max(r ->> '$.n')",
        "max(r -> 'n')",
        "(r -> 'ms') > 9",
        "(r ->> 'ms') = 0",
        "(r ->> 'q') > '9'",
        "max(r -> 'l' ->> 0)",
        "max(r.l ->> 0)",
        "max(json_extract_string(r, '/ms'))",
        "json_extract(r, 'ms') = 0",
        "max(e ->> 'code')",
        "r ->> 'ms' as took, rank() over (order by took)",
    ],
)
def test_jsons_operators_get_the_refusals_of_dots(ask, use):
    with pytest.raises(UsageError, match=r"^(r\.\w+|e\.code) would be .*DOUBLE"):
        ask(f"select {use} from 't.json'", REQUESTS)


def test_jsons_operators_work_where_they_are_right(ask):
    query = """select max((r ->> 'ms')::double), max(r ->> 's'), max(o ->> 'n'), count(r ->> 'ms'),
        count(*) filter ((r ->> 'n') = 9), count(*) filter ((r -> 'n') > 9) from 't.json'"""
    assert ask(query, REQUESTS) == [(10.2, "c", "c", 3, 1, 1)]


@pytest.mark.parametrize(
    ("values", "least"),
    [
        (["1.5s", "900ms", "250µs", "1m3s", "0.3ms"], timedelta(microseconds=250)),
        (["$1,200.00", "$5.00", "-$30"], -30),
        (["5%", "100 %", "N/A"], 5),
        (["9.5", "10", "-"], 9.5),
    ],
)
def test_the_advice_works(ask, values, least):
    files = {"t.json": "".join(json.dumps({"v": value}) + "\n" for value in values)}
    with pytest.raises(UsageError) as caught:
        ask("select min(v) from 't.json'", files)
    advice = re.search(r"write (.*)", caught.value.message)[1]
    assert ask(f"select min({advice}) from 't.json'") == [(least,)]


@pytest.mark.parametrize("value", ["250ns", "-1m30s"])
def test_no_cast_is_advised_that_would_misread_a_duration(ask, value):
    with pytest.raises(UsageError, match="regexp_extract"):
        ask("select max(d) from read_logfmt('t')", {"t": f"d=1s\nd={value}\n"})


@pytest.mark.parametrize(
    "values",
    ["9 days 00:00:01|10 days 01:00:00", "1 day, 9:00:00|1 day, 10:00:00", "9-01:00:00|10-01:00:00",
     "PT9S|PT2M", "9:30.5|10:01.2", "99:00:00|100:00:00", "9 MB/s|10 MB/s", "9Mbps|10Mbps",
     "9 kg|10 kg", "9 req/s|10 req/s", "9°C|10°C", "USD 9.00|USD 10.00", "9 EUR|10 EUR",
     "12/2025|01/2026", "Q4 2025|Q1 2026"],
)  # fmt: skip
def test_amounts_in_other_spellings_are_not_ordered(ask, values):
    files = {"t.json": "".join(json.dumps({"v": value}) + "\n" for value in values.split("|"))}
    with pytest.raises(UsageError, match="v would be compared as text"):
        ask("select max(v) from 't.json'", files)


@pytest.mark.parametrize("values", ["web9|web10", "200 OK|403 Forbidden", "USD 8.00|USD 9.00"])
def test_names_with_digits_and_amounts_of_one_shape_are_ordered(ask, values):
    files = {"t.json": "".join(json.dumps({"v": value}) + "\n" for value in values.split("|"))}
    assert ask("select max(v) from 't.json'", files) == [(max(values.split("|")),)]


def test_yes_and_no_are_compared_only_as_written_or_as_booleans(ask):
    files = {"t.csv": "id,ok,mixed\n1,Yes,yes\n2,No,Yes\n"}
    query = "select count(*) from (select ok as x, mixed from 't.csv') where {}".format
    for test in ("x = 'yes'", "x <> 'true'", "x in ('1', 'No')", "mixed = 'yes'"):
        with pytest.raises(UsageError, match=r"would be compared as text.*true or false"):
            ask(query(test), files)
    for test in ("x = 'Yes'", "x = true", "x", "lower(x) = 'yes'", "x ilike 'yes'"):
        assert ask(query(test)) == [(1,)], test
