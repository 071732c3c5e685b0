"""Seeded random tables, and queries over them whose result is defined."""

import random
from itertools import pairwise

import duckdb

_COLUMNS = """
    i AS id,
    CASE WHEN r(i, 1) % 9 > 0 THEN (r(i, 2) % 7)::INTEGER END AS k,
    CASE WHEN r(i, 3) % 9 > 0
        THEN ['a', 'B', 'b', '', 'it''s', 'é', 'NULL', e'x\ty', 'c\\d'][r(i, 4) % 9 + 1] END AS s,
    CASE WHEN r(i, 5) % 7 > 0 THEN 9007199254740993 + r(i, 6) % 1000 END AS big,
    CASE WHEN r(i, 7) % 7 > 0 THEN ((r(i, 8) % 2000 - 1000) / 100)::DECIMAL(9, 2) END AS d,
    CASE WHEN r(i, 9) % 7 > 0 THEN (r(i, 10) % 64 - 32) / 4 END AS f,
    CASE WHEN r(i, 11) % 9 > 0
        THEN TIMESTAMPTZ '2026-03-28 22:00:00+00' + to_minutes(r(i, 12) % 3000) END AS at_,
    CASE WHEN r(i, 13) % 5 > 0 THEN range(r(i, 14) % 4) END AS l,
    CASE WHEN r(i, 15) % 5 > 0 THEN {x: r(i, 16) % 3, y: 'y' || r(i, 17) % 2} END AS o
"""
TABLES = ("a", "b", "c")


def write_tables(seed, folders):
    """Spreads three tables unevenly over the folders. Returns a DuckDB that has them as views."""
    rng, database = random.Random(seed), duckdb.connect(config={"threads": 1})
    for table, rows in zip(TABLES, (300, 120, 12), strict=True):
        salt = rng.randrange(1 << 30)
        database.execute(f"CREATE OR REPLACE MACRO r(i, n) AS (hash(i, n, {salt}) >> 8)::BIGINT")
        database.execute(f"CREATE TABLE {table} AS SELECT {_COLUMNS} FROM range({rows}) t(i)")
        edges = sorted([0, rows, *(rng.randrange(rows) for _ in range(2))])
        edges.insert(1, edges[rng.randrange(2)])  # an empty file
        for index, (low, high) in enumerate(pairwise(edges)):
            path = folders[index * len(folders) // 4] / f"{table}{index}.parquet"
            database.execute(f"COPY (FROM {table} WHERE id >= {low} AND id < {high}) TO '{path}'")
    return database


def over_files(query):
    return query.format(**{table: f"'{table}*.parquet'" for table in TABLES})


def over_views(query):
    return query.format(**{table: table for table in TABLES})


class Generator:
    """Every relation that it makes has the columns id, k, s, big, d, f, at_, l and o."""

    def __init__(self, seed):
        self._rng = random.Random(seed)
        self._aliases = 0

    def _one(self, *choices):
        choice = self._rng.choice(choices)
        return choice() if callable(choice) else choice

    def _some(self, make, least=1, most=3):
        return list(dict.fromkeys(make() for _ in range(self._rng.randint(least, most))))

    def _maybe(self, chance, make):
        return make() if self._rng.random() < chance else ""

    def _alias(self):
        self._aliases += 1
        return f"t{self._aliases}"

    def _key(self, tables):
        t = self._one(*tables)
        return self._one(
            f"{t}.k", f"{t}.k", f"{t}.s", f"{t}.k % 2", f"lower({t}.s)", f"{t}.o.x", f"{t}.o",
            f"{t}.l", f"date_trunc('day', {t}.at_)", f"{t}.d > 0", f"{t}.f", f"{t}.s.upper()",
            f"to_hours({t}.k)", f"{t}.big::HUGEINT * 3 % 5", f"hour({t}.at_) // 6",
        )  # fmt: skip

    def _condition(self, tables, depth=0):
        t, u = self._one(*tables), self._one(*tables)
        simple = [
            f"{t}.k > 2", f"{t}.s LIKE '%b%'", f"{t}.d < {u}.f", f"{t}.k IS NULL",
            f"({t}.k = 1 OR {u}.f > 0)", f"{t}.at_ < '2026-03-30'", f"{t}.id % 3 <> 1",
            f"{t}.id < 0", f"len({t}.l) > 1",
            f"{u}.id IS NOT NULL", f"len(list_filter({t}.l, lambda v: v < {u}.k)) > 0",
        ]  # fmt: skip
        if depth > 1 or self._rng.random() < 0.65:
            return self._one(*simple)
        other, x = self._relation(depth + 1), self._alias()
        where = self._condition([x], depth + 2)
        return self._one(
            f"{t}.k IN (SELECT k FROM {other} {x} WHERE {where})",
            f"{t}.id NOT IN (SELECT k FROM {other} {x} WHERE {where})",
            f"{t}.d > (SELECT avg(d) FROM {other} {x})",
            f"EXISTS (SELECT * FROM {other} {x} WHERE {x}.k = {t}.k AND {where})",
            f"{t}.f >= (SELECT max(f) - 2 FROM {other} {x} WHERE {x}.s = {t}.s)",
            f"NOT EXISTS (FROM {other} {x} WHERE {x}.id = {t}.k AND {x}.s <> {u}.s AND {where})",
            f"({t}.k IN (SELECT id + 3 FROM {other} {x} WHERE {where})) IS NULL",
            f"({t}.k NOT IN (SELECT k FROM {other} {x} WHERE {x}.id = {u}.id) OR {t}.d > 5)",
            f"(SELECT count(*) FROM {other} {x} WHERE {x}.big = {t}.big AND {where}) < 1",
            f"{t}.k < (SELECT count(DISTINCT s) FROM {other} {x} WHERE {x}.f < {t}.d)",
            f"{t}.id <> (SELECT id FROM {other} {x} WHERE {x}.k = {t}.k ORDER BY id LIMIT 1)",
            f"{t}.d >= ALL (SELECT f FROM {other} {x} WHERE {where})",
            f"({t}.k IN (SELECT k FROM {other} {x} WHERE {where}) OR 1 IN (SELECT k FROM {{c}}))",
        )

    def _aggregate(self, tables):
        t = self._one(*tables)
        call = self._one(
            "count(*)", f"count({t}.s)", f"sum({t}.big)", f"sum({t}.d)", f"sum({t}.f)",
            f"avg({t}.big)", f"avg({t}.d)", f"min({t}.s)", f"max({t}.at_)", f"max({t}.o)",
            f"count(DISTINCT {t}.s)", f"sum(DISTINCT {t}.k)", f"median({t}.f)", f"var_pop({t}.f)",
            f"quantile_disc({t}.big, 0.9)", f"bool_or({t}.k > 5)", f"count_if({t}.d > 0)",
            f"arg_max({t}.s, {t}.s)", f"arg_min({t}.k, {t}.k::VARCHAR)", f"covar_pop({t}.f, {t}.k)",
            f"list({t}.k ORDER BY {t}.k)", f"approx_count_distinct({t}.id)", f"bit_xor({t}.id)",
            f"string_agg(DISTINCT {t}.s, '|' ORDER BY {t}.s)",
            f"max({t}.at_ - TIMESTAMPTZ '2026-01-01')",
            f"regr_count({t}.f, {t}.d)", f"max({t}.id, 2)", f"avg({t}.at_)",
        )  # fmt: skip
        return call + self._maybe(0.15, lambda: f" FILTER ({self._condition(tables, 2)})")

    def _window(self, tables):
        keys = self._some(lambda: self._key(tables), 0, 2)
        over = f"PARTITION BY {', '.join(keys)} " if keys else ""
        t = self._one(*tables)
        return self._one(
            f"rank() OVER ({over}ORDER BY {t}.d DESC)",
            f"dense_rank() OVER ({over}ORDER BY {t}.s NULLS FIRST)",
            f"sum({t}.big) OVER ({over}ORDER BY {t}.f)",
            f"count(*) OVER ({over})",
        )

    def _relation(self, depth):
        table = "{" + self._one(*TABLES) + "}"
        if depth > 1 or self._rng.random() < 0.65:
            return table
        inner, t = self._relation(depth + 1), self._alias()
        return "(" + self._one(
            lambda: f"SELECT * FROM {inner} {t} WHERE {self._condition([t], depth + 1)}",
            f"FROM {inner} ORDER BY ALL LIMIT 40",
            f"FROM {inner} UNION ALL FROM {table}",
            f"FROM {inner} UNION FROM {table}",
            f"FROM {inner} EXCEPT ALL FROM {table} WHERE k > 1",
            f"FROM {inner} INTERSECT FROM {table}",
            f"SELECT * REPLACE (k + 1 AS k) FROM {inner}",
            f"SELECT COLUMNS(*) FROM {inner}",
            f"SELECT DISTINCT ON (k, s) * FROM {inner} ORDER BY id, big, d, f, at_, l, o",
            f"FROM {inner} QUALIFY rank() OVER (PARTITION BY k ORDER BY id) <= 3",
            f"WITH w AS (FROM {inner}) FROM w WHERE k < 3 UNION ALL FROM w WHERE k > 1",
            "SELECT min(id) AS id, k, s, max(big) AS big, sum(d) AS d, sum(f) AS f,"
            f" max(at_) AS at_, max(l) AS l, max(o) AS o FROM {inner} GROUP BY ALL",
        ) + ")"  # fmt: skip

    def _from(self):
        tables, links = [self._alias()], []
        clause, joins = f"{self._relation(0)} {tables[0]}", self._one(0, 0, 1, 1, 2, 3, 4, 5)
        for number in range(joins):
            left, t = self._one(*tables), self._alias()
            kind = self._one("", "", "CROSS", "CROSS", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI")
            unique = (
                f"{left}.id = {t}.id",
                f"{left}.k = {t}.id",
                f"({left}.k = {t}.id AND {t}.d > 0 OR {left}.k = {t}.id AND {left}.f < 0)",
            )
            on = (
                self._one(*unique)
                if number > 1 or (number and kind == "CROSS")
                else self._one(
                    *unique,
                    f"{t}.f = {left}.d",
                    f"{left}.k = {t}.k AND {left}.s IS NOT DISTINCT FROM {t}.s",
                    f"{left}.id + 1 = {t}.id",
                    f"{left}.id BETWEEN {t}.id AND {t}.id + 1",
                    f"{left}.id::VARCHAR = {t}.id",
                )
            )
            on += self._maybe(0.3, lambda both=(left, t): f" AND {self._condition(both, 2)}")
            clause += f" {kind} JOIN {self._relation(1)} {t}"
            if kind == "CROSS":
                links.append(on)
            else:
                clause += f" ON {on}"
            if kind not in ("SEMI", "ANTI"):
                tables.append(t)
        clause += self._maybe(0.1, lambda: f", unnest({tables[0]}.l) u(item)")
        where = links + self._some(lambda: self._condition(tables), 0, 2)
        return tables, f"FROM {clause}" + (f" WHERE {' AND '.join(where)}" if where else "")

    def query(self):
        """The query, with {a} for the table a, and whether its rows have a defined order."""
        tables, source = self._from()
        keys = self._some(lambda: self._key(tables), 0, 3)
        kind = self._one("rows", "groups", "groups", "distinct", "windows")
        items, rest = keys or [f"{tables[0]}.*"], ""
        if kind == "groups":
            items = keys + self._some(lambda: self._aggregate(tables))
            listed = ", ".join(keys)
            if keys:
                numbers = ", ".join(str(n + 1) for n in range(len(keys)))
                rest = "GROUP BY " + self._one("ALL", listed, numbers, f"ROLLUP ({listed})")
            rest += self._maybe(0.2, lambda: " HAVING count(*) > 2")
            items += [self._maybe(0.15, lambda: "rank() OVER (ORDER BY count(*))") or "1"]
        elif kind == "windows":
            items = items + self._some(lambda: self._window(tables), 1, 2)
            rest = self._maybe(0.3, lambda: f"QUALIFY {self._window(tables)} <= 3")
        text = (
            f"SELECT {'DISTINCT ' if kind == 'distinct' else ''}{', '.join(items)} {source} {rest}"
        )
        is_ordered = self._rng.random() < 0.4 and not any(f in text for f in ("var_", "avg("))
        if is_ordered:
            text += " ORDER BY ALL " + self._one("", "DESC", "DESC NULLS FIRST")
            text += self._one("", " LIMIT 5", " LIMIT 7 OFFSET 3", " LIMIT 10%")
        return text, is_ordered
