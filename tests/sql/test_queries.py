"""Every plan gives what one DuckDB gives over all the rows."""

# ruff: noqa: E501

import duckdb
import pytest

from sshmr.errors import UsageError
from sshmr.query import syntax
from sshmr.query.planner.relations import Rewrite
from tests.sql.chain import Chain, assert_same_rows
from tests.sql.generator import Generator, over_files, over_views, write_tables

# What DuckDB's dialect allows, and random queries would not find.
QUERIES = """
select k + 1 as j, j * 2 as m, count(*) from {a} where j > 2 group by j having m < 12
select k % 2 as k, sum(id) as id from {a} group by k having id > 3000 and k > 1
select -id as id, k from {a} order by id + 0 limit 5
select lower(s) as s, count(*) as n from {a} group by 1 order by lower(s), n
select k as id, id as k from {a} order by id, k limit 9
select id, s from {a} order by d, id limit 4
select o.x, o.y.upper(), count(*) from {a} group by o
select o.*, unnest(o), columns('^[kd]$') from {a} where k = 1
select t, t.k, struct_pack(s, t.id), #2 from {c} t
select max(columns(*)) from {a}
select * exclude (l, o) rename (k as j) from {c}
select * from {b} x full join {c} y using (id, k)
select * from {b} x right join {c} y using (id) join {a} z using (id)
select * from (select id, k from {b}) natural join (select id, s from {c})
select x.id, y.id, z.id from {c} x, {c} y, {b} z where x.k = z.id and y.k = z.k
select x.id, y.id from {b} x asof left join {c} y on x.k = y.k and x.id >= y.id
select x.id, y.id from (from {c} order by id) x positional join (from {b} order by id desc) y
select id, n from {c} x, lateral (select count(*) as n from {b} y where y.k = x.k) where id > 2
select w, i, count(*) from {a}, unnest(string_split(s, 'b')) with ordinality u(w, i) group by all
select count(*) from (select unnest(l), id from {a})
select k, s, grouping(k, s), count(*), avg(d), count(distinct f) from {a} group by cube (k, s)
select count(*), sum(big), avg(d), count_if(k > 1), approx_count_distinct(s) from {a} where id < 0
select k, first(id), last(id), list(id), string_agg(s), mode(k), histogram(s) from {a} group by k
select geomean(id + 1), wavg(f, id), percentile_cont(0.3) within group (order by d) from {a}
select 1 from {a} having count(*) > 5
select 'x' as c, count(*) from {a} where id < 0 group by all
select sum(sum(big)) over w, lag(k) over w from {a} group by k window w as (order by k)
select id from {a} qualify row_number() over (partition by k order by d, id) = 2
select distinct on (k) k, id from {a} order by k, d desc, id
select s collate nocase = 'b', count(distinct s collate nocase) from {a} group by all
select union_value(n := k) as u, 'a'::enum('b', 'a'), null, (k, s), count(*) from {a} group by all
select k::bit, to_months(k), (at_::timetz)::varchar, sum(big)::bignum + 1 > 0 from {a} group by all
select k, d from {c} union all by name select s, id as k from {c} union all select 1, 2, 'x'
select k from {a} except select 1.0 union select 9.5 order by 1
with t(p, q) as (select id, k from {a}), u as (with t as (from t where q = 1) from t) from u
with recursive r(n) as (select 1 union select id from {c}, r where id = n + 1) from r
with t as (select random() as r, id from {c}) select count(*) from t x join t y using (r)
select count(distinct u) from (select uuid() as u from range(1)), {a}
select count(*) from (from {a} using sample 10 rows)
select k, count(*) from {a} join (values (1, 'x'), (2, 'y')) v(k, name) using (k) group by k
select n, count(id) from range(9) t(n) left join {a} on k = n group by n
select id, (select max(id) from {b}), k = any (select k from {c}), k > all (select 2) from {c}
select id from {a} order by id limit (select count(*) from {c}) offset 2
from (select k, s, id from {a}) pivot (sum(id) for s in ('a', 'b'))
unpivot (select id, k, f from {c}) on k, f
select column_name, max, null_percentage from (summarize select id, s from {a})
select column_name, column_type from (describe from {a})
select count(distinct now()), max(current_date = today()), e'a\\r\\nb' from {a}
select * from (select id, id, k as id from {c}) where id_1 > 3
select x.id, y.id from {b} x join by (type single) {c} y on x.id = y.id
from (select id from {b}) x join by (type mark) (select k from {c}) y on x.id = y.k
select y.id from {c} x join by (type right_anti) {b} y on x.id = y.id
select x.id, y.id from {c} x join {b} y nearest 1 by distance abs(x.id * 7.1 - y.id)
select t.k from {a} t union select id from {c} order by t.k
select x.k + 1 from {a} x union all select id from {c} order by x.k + 1 limit 40
with t as (from {a}) from histogram(t, k)
with t as (from {a}) select count(*), max(s) from query_table('t')
with t as (from {c}), u as (with t as (from {b}) from query('select count(*) from t')) from u
select x.id, y.id from {b} x asof join {c} y using (k, id)
select id, y.* from {b} x left join lateral (select d as e from {a} where k = x.k order by id limit 2) y on true
select count(*) from (select s as user from {a}) where exists (from {c} where s = user)
select k, sum(id) from {a} x group by k having sum(id) in (select id * 100 from {b}) or k in (select k from {c})
select k, (select max(id) from {b} y where y.k = x.k), sum((k in (select id from {c}))::int) from {a} x group by k
select id, k in (select k from {b} where id < 0), null in (select k from {b}), (id, k) in (select id, k from {b}) from {a}
select id from {a} x where exists (select k, count(*) from {b} where s = x.s group by k having count(*) > 2)
select id from {a} x where exists (select max(id) from {b} where s = x.s and false)
select id from {a} x where exists (from {b} where k = x.k offset 16)
select id from {a} x where id in (select id from {b} y where y.k in (select k from {c} z where z.s = x.s))
select id, d / sum(d) over (), count(*) filter (k > 2) over (), count(distinct s) over () from {a}
select median(f), mad(k), entropy(s), histogram(k), count(*), avg(d), count(distinct k), max_by(s, id) from {a}
select k, quantile_cont(f, [0.1, 0.5]) filter (id > 9), sum(id) from {a} group by rollup (k)
with t as (select k, sum(f / 3) as total from {a} group by k) from t where total = (select max(total) from t)
with t as (from {a} limit 20) select count(*) from t where id in (select id from t)
select x.id, y.id, z.id from {a} x, {b} y, {c} z where x.id = z.id and y.id = z.id and x.k = z.id
select x.id, y.id from {a} x left join {b} y on x.k = y.k and y.id in (select id from {c})
select count(*), sum(y.id) from (select *, 1 as one from {a}) x left join {b} y on x.one = y.k
select s, f, id from {a} order by s desc nulls first, -f, id
select k, count(*) from {a} group by k union all select k, id from {b} union all select 1, 2 order by all
select unnest(l) as e, count(*) from {a} group by unnest(l)
select x.id, y.id from {c} x left join {c} y on x.k = y.k and y.id in (select id from {b} where k = x.k)
select x.id, y.id from {c} x full join {c} y on x.id = y.k and y.id > (select min(id) from {b})
select x.id, y.id from {b} x join {c} y on (x.k = y.k and x.id < 9 and y.id > 3) or (x.k = y.k and x.id > 50 and y.id < 7)
select x.id, e from {a} x left join lateral (select unnest(x.l) as e) on true
select x.id, e from {a} x join lateral (select unnest(x.l) as e) on e > x.k
select k, count(*) from (select * from {a} using sample 100 percent (bernoulli)) group by k
select count(*) from {a} tablesample 100 percent (bernoulli) join {c} using (k)
select count(*), sum(p) from {c} t(p, q) where p in (select id from {b} limit 100000)
select k as j, list_transform([1, 2], lambda e: e + j) from {c}
select k + 1 as j, k + 2 as j, id from {c}
select id, k from {c} order by columns('^(k|id)$')
select id, k from {c} order by columns(* exclude (k))
select distinct id from {c} order by -id
select id as z, k as z from {c} order by id
select 1 as one, 'x' as two from {a} group by all
select k + (select max(k) from {c}) as j, count(*) from {a} group by all
select id from {c} x where exists (from {b} y where y.k = x.k and y.id in (select id from {a}))
select id, (select count(*) from {b} y where y.k = x.k and y.id > (select avg(id) from {c})) from {c} x
select id from {c} x where exists (from (select k from {b} where id in (select id from {a})) y where y.k = x.k)
select k, arg_max(id, (id, s)), arg_min(s, id::bignum) from {a} group by k
select k, arg_max(id, id::uhugeint), max_by(id, id::bit) from {a} group by k
select id::uhugeint as u from {b} union select id::uhugeint from {c}
select id::bit as u from {b} except select id::bit from {c}
select unnest(o), count(*) over () from {a}
select count(*) from {a}, {c} where false
select (select 1 from {a} where false), count(*) from {c}
select id from (select id, id from {c})
(select id, k from {b}) union (select id, k from {c}) order by id, k limit 1
from (select id, k, s from {a} order by id limit 30) offset 2
from (select id, k, s from {a} order by id desc) limit 3
from (select id, k, s from {a} order by id desc limit 30) limit 3 offset 4
with x as (select id, k from {a} order by id desc) select k from x where k > 1 limit 3
(select id, k from {a} order by id desc) limit 3
(select id, k from {a} order by id desc) limit 10%
(select distinct id, k from {a}) order by id limit 3
select 42
""".strip().split("\n")
QUERIES.append(f"select sum({' + '.join(['k'] * 300)}) as deep from {{a}}")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    return folder, write_tables(1, [folder])


def check(data, query, is_ordered, plans):
    folder, database = data
    expected = database.execute(over_views(query)).fetchall()
    with Chain(over_files(query), folder) as chain:
        for plan in plans:
            assert_same_rows(chain.rows(**plan), expected, is_ordered, f"{query}\n{plan}")
    if "(select" not in query.lower():  # or a column is named after the subquery's text
        assert chain.columns == [column[0] for column in database.description]


@pytest.mark.parametrize("query", QUERIES)
def test_the_dialect(data, query):
    check(data, query, "order by" in query.rpartition(")")[2], [{}, {"most": 100}])


@pytest.mark.parametrize("again", ["offset 2", "limit 1", "order by k"])
@pytest.mark.parametrize("outer", ["{}", "from ({})", "select 1 in ({})"])
def test_clauses_that_duckdb_would_print_as_one_are_refused(data, outer, again):
    query = outer.format(f"(select k from {{a}} order by id limit 30) {again}")
    with pytest.raises(UsageError, match="a second time"), Chain(over_files(query), data[0]):
        pass


@pytest.mark.parametrize("seed", range(36))
def test_random_queries_with_each_rewrite_on_and_off(data, seed):
    query, is_ordered = Generator(seed).query()
    each = [rewrite for rewrite in Rewrite if rewrite.value.bit_count() == 1]
    without_one = {
        "rewrites": Rewrite.ALL ^ each[seed % len(each)],
        "partitions": 1 + seed % 4 // 2,
        "most": 30,
    }
    check(data, query, is_ordered, [{"most": (0, 20, 1000)[seed % 3]}, without_one])


def test_the_planner_knows_every_aggregate_and_volatile_function(data):
    database = data[1]

    def named(condition):
        query = f"select function_name from duckdb_functions() where internal and {condition}"
        return {name for (name,) in database.execute(query).fetchall()}

    def macros_over(names):
        calls = "|".join(names)
        return named(rf"""function_type = 'macro' and macro_definition ~ '.*\b({calls})"?\(.*'""")

    windows = "row_number rank dense_rank rank_dense percent_rank cume_dist ntile lag lead fill"
    windows += " first_value last_value nth_value"
    assert named("function_type = 'aggregate'") - set(windows.split()) <= syntax.AGGREGATES
    assert macros_over(syntax.AGGREGATES) <= syntax.AGGREGATES
    assert macros_over(syntax.UNNESTING) <= syntax.UNNESTING
    assert (
        named("stability = 'VOLATILE'") | macros_over(syntax.VOLATILE - {"error"})
        <= syntax.VOLATILE
    )


@pytest.mark.parametrize(
    "query",
    [
        "select (select max(a) from '{t}'), a in (from (select b from read_csv('{t}'))) from '{t}'",
        "from (select exists (from '{t}' u where u.a = t.a), _file is null from (select *, 1 as _file from '{t}') t)",
        "with c as (from '{t}') select (select max(a) from c), (select max(a) from c) + 1 from c",
        "select columns(*) + (select max(a) from '{t}') from '{t}'",
    ],
)
def test_a_subquery_names_its_column_as_it_was_written(tmp_path, query):
    (table := tmp_path / "t.csv").write_text("a,b\n1,2\n")
    expected = duckdb.sql(query := query.format(t=table))
    with Chain(query, tmp_path) as chain:
        assert (chain.columns, chain.rows()) == (expected.columns, expected.fetchall())
        assert chain.compile()["stages"][-1]["statements"][-1]["columns"] == expected.columns
