"""JSON and Parquet tables."""

import gzip
import json
from datetime import date
from decimal import Decimal

import duckdb
import pytest

from sshmr.errors import UsageError
from sshmr.worker.errors import BadInput, Refusal

RECORDS = [
    {"id": 2**53 + 1, "s": 'a"\\\né', "day": "2026-01-02", "o": {"x": 1, "l": [1.5]}, "mixed": 1},
    {"s": "7", "a/b~": True, "o": {"l": [], "y": {"z": "w"}}, "mixed": "1", "id": None},
]
ROWS = [
    (2**53 + 1, 'a"\\\né', date(2026, 1, 2), {"x": 1, "l": [1.5], "y": None}, "1", None),
    (None, "7", None, {"x": None, "l": [], "y": {"z": "w"}}, "1", True),
]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
        json.dumps(RECORDS * 3000),
        json.dumps(RECORDS * 3000, indent=1),
        "".join(json.dumps(record, indent=2) + "\n" for record in RECORDS),
        gzip.compress(LINES.encode() * 3000),
    ],
    ids=["lines", "array", "indented array", "indented values", "gzip"],
)
def test_every_layout_gives_the_same_rows(ask, content):
    rows = ask("from read_json('t')", {"t": content}, cuts=3, budget=1)
    assert rows == ROWS * (len(rows) // 2)
    assert len(rows) in (2, 6000)


@pytest.mark.parametrize(
    "late",
    [{"id": 1.5}, {"id": "1"}, {"s": 1}, {"new": 1}, {"o": {"x": 0.5}}, {"o": {"new": 1}},
     {"o": {"l": ["1"]}}, {"o": [1]}],
    ids=str,
)  # fmt: skip
def test_a_value_past_the_sample_is_never_changed_or_dropped(ask, late):
    with pytest.raises(Refusal) as caught:
        ask("from 't.json'", {"t.json": LINES * 500 + json.dumps(late)}, budget=1)
    assert caught.value.details["input"].endswith("line 1,001")


def test_lines_that_are_not_objects(ask):
    files = {"t.json": b'{"a": "\xff"}\nbanner\n\n[1]\n{"a": "x"}\n{"a": "cut'}
    with pytest.raises(BadInput, match="not a JSON object") as caught:
        ask("select count(*) from 't.json'", files)
    assert caught.value.details["input"].endswith("line 2")
    assert ask("from 't.json'", skip_bad=True) == [("\\xff",), ("x",)]
    assert ask.last.readers[0].skipped["bad_records"] == 3


def test_a_comment_above_a_document_is_named_as_the_cause(ask):
    with pytest.raises(BadInput, match="not a JSON object") as caught:
        ask("select s from 't.json'", {"t.json": "// export\n" + json.dumps(RECORDS, indent=1)})
    assert "comment or title above" in caught.value.details["next"]


def as_lines(values):
    return {"t.json": "".join(json.dumps({"m": value}) + "\n" for value in values)}


@pytest.mark.parametrize("budget", [None, 1])
def test_an_object_with_many_keys_is_a_map(ask, tmp_path, budget):
    files = as_lines({f"k{n}": {"ms": 2.4, "s": "a"}} for n in range(900))
    query = """select count(*) filter (m.k1.ms > 2), count(*) filter (m['k800'].ms = 2),
        max(m.k1.s), sum(cardinality(m)), max(m ->> '$.k2.s'), min(typeof(m)) from '{}'"""
    rows = ask(query.format("t.json"), files, budget=budget)
    assert rows == duckdb.sql(query.format(tmp_path / "t.json")).fetchall()


@pytest.mark.parametrize("budget", [None, 1])
def test_deep_objects(ask, budget):
    value = [{"day": "31 Jan 2026"}]
    for _ in range(20):
        value = {"a": value, "b": 1}
    query = f"select max(m{'.a' * 20}[1].day) from 't.json'"
    assert ask(query, as_lines([value] * 100), budget=budget) == [(date(2026, 1, 31),)]


def test_each_key_of_a_map_counts_for_its_type(ask):
    files = as_lines({f"k{n}": 2.5 if n == 1999 else 2} for n in range(2000))
    assert ask("select max(m.k1999) from 't.json'", files) == [(2.5,)]
    with pytest.raises(Refusal, match="unlike the first ones"):
        ask("from 't.json'", as_lines([*({f"k{n}": 2} for n in range(2000)), {"k": "a"}]), budget=1)


def test_a_map_with_values_of_several_kinds(ask):
    files = as_lines([{f"k{n}": f"word{n}" if n else 2.4 for n in range(300)}])
    assert ask("select m.k1, m.k0::double from 't.json'", files) == [("word1", 2.4)]
    assert ask("select json_type(m.k0) from 't.json'") == [("DOUBLE",)]
    for test in ("m.k0 = 2", "max(m['k0'])"):
        with pytest.raises(UsageError, match=r"^m would be .* several kinds"):
            ask(f"select {test} from 't.json'")


def test_nested_keys_that_differ_only_in_case(ask):
    files = as_lines([{"ms": 0.4, "Host": "a"}, {"ms": 2.4, "host": "b"}])
    query = "select coalesce(m.host, m.host_1) from 't.json' where m.ms > 2"
    assert ask(query, files) == [("b",)]
    assert ask("select m ->> 'host' from 't.json'") == [(None,), ("b",)]
    for field in ("m.host", "m['host']"):
        with pytest.raises(UsageError, match="the keys Host and host"):
            ask(f"select {field} from 't.json'")


def test_values_of_several_kinds_stay_json_for_its_functions(ask):
    rows = ask("select json_type(m), m from 't.json'", as_lines(["1", 1, {"k": 2.4}]))
    assert rows == [("VARCHAR", '"1"'), ("UBIGINT", "1"), ("OBJECT", '{"k":2.4}')]
    assert ask("select max(m.k::double) from 't.json'") == [(2.4,)]
    for test in ("m.k > 2", "m.k = 2", "m.k is null and m like '1%'"):
        with pytest.raises(UsageError, match=r"m would be converted.*stay JSON"):
            ask(f"from 't.json' where {test}")


def test_a_cut_array_is_refused(ask):
    with pytest.raises(BadInput, match="never closed"):
        ask("from 't.json'", {"t.json": '[{"a": 1},\n{"a": 2}'})


def test_given_columns(ask):
    query = (
        "from read_json('t', columns = {id: 'decimal(20,1)', o: 'struct(x int)', absent: 'date'})"
    )
    assert ask(query, {"t": LINES}) == [
        (Decimal(2**53 + 1), {"x": 1}, None),
        (None, {"x": None}, None),
    ]


@pytest.mark.parametrize(
    ("given", "good", "bad"),
    [
        ("int[]", [1, None], [1.5]),
        ("int[][]", [[1], []], [["x"]]),
        ("struct(c decimal(4,1), d json)", {"c": 1.5, "d": "1"}, {"c": 1.25}),
        ('struct("a b" int[])[]', [{"a b": [2]}], [{"a b": 2}]),
        ("map(text, bigint)", {"k": 1}, {"k": 0.5}),
    ],
)
def test_a_given_nested_type_changes_no_value(ask, tmp_path, given, good, bad):
    query = f"from read_json('{tmp_path}/t.json', columns = {{m: '{given}'}})"
    rows = ask(query, as_lines([good]))
    assert rows == duckdb.sql(query).fetchall()
    with pytest.raises(BadInput, match="would be rounded"):
        ask(query, as_lines([good, bad]))
    assert ask(query, skip_bad=True) == rows


@pytest.mark.parametrize("used", ["a", "a, b, c", '"é_x"', "o.k", "l[1].k"])
def test_a_key_that_is_used_and_repeated_is_a_bad_record(ask, used):
    good = '{"a": "a", "é_x": 1, "b": 1, "c": 1, "o": {"k": 1, "a": 1}, "l": [{"k": 1}]}\n'
    bad = '{"a":"x","a":"y","é_x":1,"\\u00e9_x":2,"b":2,"o":{"k":1,"k":2},"l":[{"k":1,"k":2}]}\n'
    with pytest.raises(BadInput, match="has a key twice") as caught:
        ask(f"select {used} from 't.json'", {"t.json": good + bad})
    assert caught.value.details["input"].endswith("line 2")
    assert len(ask(f"select {used} from 't.json'", skip_bad=True)) == 1
    assert ask("select b from 't.json'") == [(1,), (2,)]


def test_a_repeated_key_is_found_among_many(ask):
    line = ", ".join(f'"k{n}": {n}' for n in [*range(20), 7])
    with pytest.raises(BadInput, match="has a key twice"):
        ask("from 't.json'", {"t.json": f"{{{line}}}\n"})


def test_jsons_operators_give_a_time_as_duckdb_does(ask, tmp_path):
    texts = ["13/02/2026", "Sun, 01 Mar 2026 10:00:00 GMT", "2026-03-01 10:00:00,5", "13-02-2026"]
    fields = {f"k{n}": text for n, text in enumerate([*texts, "2026-03-01T10:00:00"])}
    taken = ", ".join(f"m ->> '{key}'" for key in fields)
    query = f"select {taken} from '{tmp_path}/t.json'"
    assert ask(query, as_lines([fields])) == duckdb.sql(query).fetchall()
    assert ask("select m.k0 from 't.json'") == [(date(2026, 2, 13),)]


def write_parquet(folder, **queries):
    for name, query in queries.items():
        duckdb.execute(f"COPY ({query}) TO '{folder}/{name}.parquet' (ROW_GROUP_SIZE 2048)")


def test_parquet_files_are_cut_by_rows_and_matched_by_name(ask, tmp_path):
    write_parquet(
        tmp_path, a="select range as n from range(10000)", b="select 'x' as s, 0.5::double as N"
    )
    rows = ask(
        "select count(*), count(distinct n), sum(n), max(s) from '*.parquet'", cuts=7, tasks=2
    )
    assert rows == [(10_001, 10_001, 49_995_000.5, "x")]
    assert sum(reader.records for reader in ask.last.readers) == 10_001


@pytest.mark.parametrize("tasks", [1, 2])
def test_a_column_that_is_binary_in_only_some_files(ask, tmp_path, tasks):
    write_parquet(tmp_path, a=r"select unnest(['é\x41', null]) as v", b=r"select '\xff'::blob as v")
    rows = ask("from '*.parquet' order by v", tasks=tasks)
    assert rows == [("é\\x41".encode(),), (b"\xff",), (None,)]


def test_parquet_that_would_be_rounded_or_is_damaged(ask, tmp_path):
    write_parquet(tmp_path, a="select 9007199254740993 as n", b="select 0.5::double as n")
    with pytest.raises(BadInput, match="may be rounded"):
        ask("from '*.parquet'")
    with pytest.raises(BadInput, match="cannot be read as Parquet") as caught:
        ask("from '*.parquet'", {"c.parquet": "PAR1 this is no table PAR1"})
    assert caught.value.details["input"].endswith("c.parquet")


def test_half_a_surrogate_pair_is_named(ask):
    with pytest.raises(BadInput, match="half of a surrogate pair"):
        ask("from 't.json'", as_lines(["😀", "a\udcffb"]))
    with pytest.raises(BadInput, match="not a JSON object"):
        ask("from 't.json'", {"t.json": '{"m": 1}\n{"m": "\\ud83d\\ude00\n'})
