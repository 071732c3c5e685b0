"""A sample never decides an answer, and files without values do not fail a query."""

import json
import random
from datetime import date

import pytest

import sshmr
from sshmr.errors import UsageError
from sshmr.query import job, planning
from sshmr.query.compiler import Compiler
from sshmr.worker.errors import Refusal

FILLER = "x" * 150


def as_json(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_logfmt(records):
    pairs = (
        (f"{k}={json.dumps(str(v), ensure_ascii=False)}" for k, v in r.items() if v is not None)
        for r in records
    )
    return "".join(" ".join(line) + "\n" for line in pairs)


def as_csv(records):
    rows = [records[0], *(record.values() for record in records)]
    return "".join(";".join("" if v is None else str(v) for v in row) + "\n" for row in rows)


WRITERS = {"json": as_json, "logfmt": as_logfmt, "csv": as_csv}


@pytest.fixture(scope="module")
def client():
    with sshmr.connect() as connected:
        yield connected


@pytest.fixture
def sql(client, tmp_path, monkeypatch):
    """Runs a query as a job, with a sample of 16 KiB. T is a table of the records."""
    monkeypatch.setattr(planning, "SAMPLE_BYTES", 1)

    def run(query, kind, records=None, options=""):
        if records is not None:
            (tmp_path / kind).write_text(WRITERS[kind](records))
        return client.sql(query.replace(" T", f" read_{kind}('{tmp_path / kind}'{options})"))

    return run


@pytest.mark.parametrize("kind", ["json", "logfmt"])
@pytest.mark.parametrize(
    ("query", "late"),
    [
        ("select * exclude (msg) from T", {"err": "boom"}),
        ("select * replace (1 as msg) from T", {"err": "boom"}),
        ("select count(*) from T natural join (select 1 as n, 'a' as err)", {"err": "boom"}),
        ("select max(columns('^[ne]')) from T", {"err": "boom"}),
        ("select count(distinct t) from T t", {"err": "boom"}),
        ("select count(*) from (select distinct * from T)", {"err": "boom"}),
        ("select n + 1 as m from T where m = 7", {"M": 7}),
        ("select n % 2 as odd, count(*) from T group by odd, n", {"odd": 7}),
        ("select (select max(x) from T) from (select 1 as x)", {"x": 7}),
        ("select count(*) from T where level = 'error'", {"Level": "error"}),
        ("select count(*) from T where größe = 1", {"GRÖSSE": 1, "Größe": 1}),
    ],
)
def test_a_late_key_that_could_change_the_answer_is_found(ask, kind, query, late):
    records = [{"n": 1, "level": "info", "größe": 1, "msg": FILLER}] * 100 + [late]
    with pytest.raises(Refusal, match="a key that the first lines lack"):
        ask(query.replace(" T", f" read_{kind}('t')"), {"t": WRITERS[kind](records)}, budget=1)


@pytest.mark.parametrize("kind", ["json", "logfmt"])
def test_other_late_keys_and_words_cost_no_second_run(ask, kind):
    records = [{"level": "info", "msg": FILLER}] * 120 + [{"level": "fatal", "hits": 1, "err": "a"}]
    query = f"""select level, count(*) as hits from (from read_{kind}('t'))
        group by level order by hits, level"""
    assert ask(query, {"t": WRITERS[kind](records)}, budget=1) == [("fatal", 1), ("info", 120)]


@pytest.mark.parametrize("kind", ["json", "logfmt"])
def test_a_filter_that_the_sample_would_make_constant(sql, kind):
    records = [{"n": 1, "e": None, "o": None, "msg": FILLER}] * 200
    records.append({"user": "bob", "n": 1.5, "e": "a", "o": 7})
    for test in (
        "user = 'bob'",
        "e is not null",
        "o > 5",
        "n = 1.5",
        "typeof(o) = 'BIGINT' and o = 7",
    ):
        assert len(sql(f"select n from T where {test} limit 5", kind, records).rows) == 1, test


@pytest.mark.parametrize("kind", ["json", "logfmt"])
def test_keys_that_differ_only_in_case(ask, kind):
    files = {"t": WRITERS[kind]([{"level": "info", "n": 1}, {"Level": "error"}])}
    with pytest.raises(UsageError, match="the keys level and Level"):
        ask(f"select count(*) from read_{kind}('t') where Level = 'error'", files)
    query = f"select count(n), min(coalesce(level, Level_1)) from read_{kind}('t')"
    assert ask(query) == [(1, "error")]


def test_later_rows_settle_what_the_first_leave_open(sql):
    early = [{"m": {}, "err": None, "day": "01/02/2026", "msg": FILLER}] * 200
    late = [{"m": {"ms": ms}, "err": {"code": ms}, "day": "24/03/2026"} for ms in (9, 10)]
    assert sql("select max(m.ms), sum(err.code) from T", "json", early + late).rows == [(10, 19)]
    assert sql("select count(*) from T where m.ms = 9", "json").rows == [(1,)]
    assert sql("select count(*) from T where day = '2026-02-01'", "json").rows == [(200,)]
    days = [{"n": None, "day": "01/02/2026"}] * 2000 + [{"n": 2, "day": "24/03/2026"}]
    query = "select min(day), sum(n) from T where day >= '2026-02-02'"
    assert sql(query, "csv", days).rows == [(date(2026, 3, 24), 2)]


def test_a_second_run_reads_the_files_of_the_first(client, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "SAMPLE_BYTES", 1)
    (tmp_path / "a.log").write_text(as_json([{"n": 1, "msg": FILLER}] * 200 + [{"n": 0.5}]))
    (tmp_path / "b.log").write_text(as_json([{"n": 1000}]))
    run_query = job.run_query

    def rotate(why):
        (tmp_path / "b.log").rename(tmp_path / "b.log.1")
        (tmp_path / "b.log").write_text(as_json([{"n": -1}]))

    monkeypatch.setattr(job, "run_query", lambda *arguments: run_query(*arguments, rotate))
    assert client.sql(f"select sum(n) from read_json('{tmp_path}/*.log')").rows == [(1200.5,)]
    assert (tmp_path / "b.log.1").exists()


def test_one_odd_value_does_not_change_how_strings_compare(ask):
    values = ["Failed x", [27, 91], "ok", True, {"code": 5}]
    files = {"t.json": as_json({"m": m, "o": {"m": m}} for m in values)}
    query = """select count(*) filter (m like 'Failed%'), count(*) filter (o.m = 'ok'), min(m)
        from 't.json'"""
    assert ask(query, files) == [(1, 1, "Failed x")]
    query = (
        "select m ->> 'code', o.m.code::int from 't.json' where m is not null and m.code::int = 5"
    )
    assert ask(query) == [("5", 5)]


@pytest.mark.parametrize(
    ("kind", "values", "advice"),
    [
        ("json", ["9.5", "12.25"], "AS DOUBLE"),
        ("json", [9, "N/A", 100], "try_cast"),
        ("json", [9, "100"], "AS DOUBLE"),
        ("json", [9, True, 100], "stay JSON"),
        ("json", ["-1", "-2"], "AS DOUBLE"),
        ("logfmt", ["900ms", "12s", "1m30.5s", "7µs"], "AS INTERVAL"),
        ("logfmt", ["3.10", "3.9"], "stay as written"),
        ("csv", ["900 KB", "1.2 GiB"], "units"),
        ("csv", [10, 20, 30, "timeout", "refused"], "nullstr"),
        ("csv", [*range(300), "timeout", "error", "refused", "unknown", "reset"], "nullstr"),
        ("csv", [9, 100, "N/A", "-", "null", "?", "#DIV/0!"], "nullstr"),
        ("csv", ["9", "1,200.50"], "thousands"),
    ],
)
def test_text_that_stands_for_amounts_is_not_ordered(ask, kind, values, advice):
    files = {"t": WRITERS[kind]([{"id": 1, "v": value} for value in values])}
    with pytest.raises(UsageError, match=f"v would be compared as text.*{advice}"):
        ask(f"select max(v) from read_{kind}('t')", files)


def test_nested_text_is_judged_as_a_column_is(ask):
    files = {"t.json": as_json({"o": {"l": [{"ms": ms}]}} for ms in ("9", "100"))}
    with pytest.raises(UsageError, match=r"o\.l\.ms would be compared as text"):
        ask("select max(o.l[1].ms) from 't.json'", files)


@pytest.mark.parametrize(
    "values",
    [["200", "404"], ["01234", "90210"], ["a", "b", "1"], ["gzip", "none"], ["2xx", "5xx"],
     ["a", "b", "c", "d", "9", "10", "11"], ["1.9.0", "1.10.0"],
     ["192.168.100.101", "192.168.100.9"]],
    ids=str,
)  # fmt: skip
def test_other_text_is_ordered(ask, values):
    files = {"t.json": as_json({"v": value} for value in values)}
    assert ask("select max(v) from 't.json'", files) == [(max(values),)]


@pytest.mark.parametrize("table", ["read_logfmt('t')", r"read_regex('t', 'v=(?P<v>\S+)')"])
@pytest.mark.parametrize(
    ("texts", "values"),
    [
        ("3.10 3.1", None),
        ("1234e56 1234567", None),
        ("0.120 10.500 0", [0.12, 10.5, 0.0]),
        ("2.5 3.0 0.25 1e-05 1.5e10", [2.5, 3.0, 0.25, 1e-5, 1.5e10]),
    ],
)
def test_a_log_keeps_what_a_number_would_change(ask, table, texts, values):
    files = {"t": "".join(f"v={text}\n" for text in texts.split())}
    assert [v for (v,) in ask(f"from {table}", files)] == (values or texts.split())


def test_such_text_is_a_number_where_the_query_computes_with_it(ask):
    assert ask("select sum(v) from read_logfmt('t')", {"t": "v=0.50\nv=1.5\n"}) == [(2.0,)]


def test_a_column_called_filename_has_its_own_type(ask):
    assert ask("select max(filename) as filename from 't.csv'", {"t.csv": "filename\n9\n10\n"}) == [
        (10,)
    ]


ALERTS = {
    "select count(*) from T where level = 'error'": [(0,)],
    "select sum(amount), coalesce(avg(amount), 0) > 5, max(ts) from T": [(None, False, None)],
    "select count(*) from T where amount >= 500 and ts > now() - interval 5 minute": [(0,)],
    """select date_trunc('minute', ts) as minute, lower(level), sum(amount) as amount, count(*) n
        from T where level like 'e%' and hour(ts) > 8 group by all having n > 3 order by 1""": [],
    "select quantile_cont(amount / 1000, 0.99) from T t where t.level in ('a', 'b')": [(None,)],
    "select * exclude (ts), _host from T where level.code > 3 or amount ->> 'a' = 'b'": [],
    "select k, count(amount) from (values ('a')) v(k) left join T on level = k group by k": [
        ("a", 0)
    ],
    "select count(*) from T join (select 5 as amount) using (amount)": [(0,)],
    "select ts - lag(ts) over (partition by level order by ts) > interval 1 minute from T": [],
    "select count(*) from T a join (select 1 as k) b on a.amount = b.k where level = 'x'": [(0,)],
    "select count(*) from T": [(0,)],
}


@pytest.mark.parametrize(
    ("kind", "content"), [("json", ""), ("logfmt", "\n"), ("csv", "ts,level,amount\n")]
)
@pytest.mark.parametrize("query", ALERTS)
def test_a_table_without_rows_gives_the_answer_for_none(ask, kind, content, query):
    assert ask(query.replace(" T", f" read_{kind}('t')"), {"t": content}) == ALERTS[query]


def test_an_empty_source_hides_no_mistake(client):
    table = "read_json(source('true'))"
    query = f"select level, sum(ms) from {table} where ms > 1 group by rollup (level)"
    assert client.sql(query).rows == [(None, None)]
    with pytest.raises(UsageError, match="lowerr"):
        client.sql(f"select level, lowerr(msg) from {table}")


# Each kind of column, as its usual values and then its odd ones.
VALUES = [
    ([1, 20], [1.5, "007", 2**63, "N/A", None, True]),
    ([0.25, 2.5], ["3.10", "1234e56", 7, "12s"]),
    (["0.120", "1.500"], ["0.5", "2"]),
    (["info", "warn"], ["fatal", 9, "100", [27, 91]]),
    (["200", "404"], ["99", "-", "1000"]),
    ([None, "-"], [9, "100", "bob", {"a": 1}]),
    (["01/02/2026", "03/04/2026"], ["24/03/2026", "03/24/2026", "never"]),
    (["2026-03-01 09:15:00"], ["2026-03-01 09:15:00,5", "2026-03-01 09:15:00 +0200", "1 Mar 2027"]),
    ([{}, None], [{"a": 9}, {"a": 10}, "boom", []]),
    ([{"a": 1}, {"a": None}], [{"a": "x"}, {"a": 0.5}, {"A": 2}, {"b": [1]}]),
    ([True, 1], ["yes", 5]),
]
QUERIES = [
    "select max(v), min(v) from T",
    "select v, count(*) from T group by v",
    "select typeof(v), count(v) from T group by all",
    "select distinct * exclude (msg) from T",
    "select count(*) from T where v = '9' or user = 'bob'",
    "select n * 2 as err, count(*) from T where err <> 2 group by n",
    "select max(v.a) from T",
]


@pytest.mark.parametrize("seed", range(len(VALUES)))
def test_the_answer_is_that_of_sampling_everything(sql, seed):
    rng = random.Random(seed)
    usual, odd = VALUES[seed % len(VALUES)]
    kind = "json" if isinstance(usual[0], dict) else rng.choice(list(WRITERS))
    records = [{"n": 1, "v": rng.choice(usual), "msg": FILLER} for _ in range(1000)]
    for value in rng.sample(odd, rng.randint(1, 2)):
        rng.choice(records)["v"] = value if kind == "json" else str(value).replace("'", "")
    if kind != "csv":
        key, value = rng.choice([("user", "bob"), ("err", 5), ("V", "9"), ("other", 1)])
        records.insert(rng.randrange(1000), {key: value})

    def outcome(query, options):
        try:
            table = sql(query, kind, records, options)
        except (UsageError, sshmr.JobFailed):
            return "refused"
        return table.columns, table.types, sorted(map(repr, table.rows))

    for query in rng.sample(QUERIES, 2):
        assert outcome(query, "") == outcome(query, ", sample_size = -1"), query


@pytest.mark.parametrize(
    ("kind", "usual", "late", "test"),
    [
        ("csv", 7, "A7", "v = 'A7'"),
        ("csv", 7, "A7", "v in (select * from (values ('A7')))"),
        ("csv", True, "maybe", "v = 'maybe'"),
        ("logfmt", 7, "A7", "v in ('A7', 'B8')"),
        ("json", "10:00:00", "", "v = ''"),
        ("json", "timed out", {"code": 5}, "(v ->> 'code') = '5'"),
    ],
)
def test_a_query_that_fails_under_guessed_types_starts_again(sql, kind, usual, late, test):
    records = [{"v": value, "msg": FILLER} for value in [usual] * 5000 + [late]]
    assert sql(f"select count(*) from T where {test}", kind, records).rows == [(1,)]


def test_a_failure_stands_if_no_type_changes(sql, monkeypatch):
    compiled, compile_query = [], Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda *a: compiled.append(1) or compile_query(*a))
    with pytest.raises(sshmr.JobFailed, match="Could not convert string 'A7'"):
        sql("select count(*) from T where v = 'A7'", "csv", [{"v": 7, "msg": FILLER}] * 200)
    assert len(compiled) == 1


def test_a_log_is_sampled_only_if_its_text_is_ordered(client, tmp_path, monkeypatch):
    budgets, spec = [], Compiler.sample_spec

    def noted(compiler, table, budget, **options):
        budgets.append(budget)
        return spec(compiler, table, budget, **options)

    monkeypatch.setattr(Compiler, "sample_spec", noted)
    monkeypatch.setattr(planning, "SAMPLE_BYTES", 1)
    (path := tmp_path / "log").write_text("9.100\n" * 5000 + "30.004\n")
    assert client.sql(f"select count(distinct line) from read_lines('{path}')").rows == [(2,)]
    assert budgets == []
    for source in (f"'{path}'", f"source('cat {path}')"):
        with pytest.raises(UsageError, match="line would be compared as text"):
            client.sql(f"select max(line) from read_lines({source})")
    assert budgets == [1, None, None]
