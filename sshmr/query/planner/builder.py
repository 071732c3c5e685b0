"""Makes relations, and moves their rows to where a step needs them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from sshmr.query import syntax
from sshmr.query.binder import Binder, Column
from sshmr.query.planner import relations
from sshmr.query.planner.relations import Cte, Fetched, Pairs, Place, Relation, Rewrite, Term
from sshmr.query.syntax import Tree, is_volatile

R = TypeVar("R", bound=Relation)

NO_CLAUSES = Term("")
_FAMILIES = (  # of types that are compared in the widest of them
    re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|DOUBLE|FLOAT|DECIMAL\(\d+,\d+\)"),
    re.compile(r"DATE|TIMESTAMP|TIMESTAMP WITH TIME ZONE"),
)
_CONSTANT = relations.Size(10, 1e6)  # a list in the query, which is likely to select few rows


class Builder:
    """DuckDB binds each step, which checks it and tells its types."""

    plan: Callable[[Tree], Relation]  # plans a query within the one in hand

    def __init__(self, binder: Binder, partitions: int, rewrites: Rewrite) -> None:
        self.binder, self.partitions, self.rewrites = binder, partitions, rewrites
        # How many rows are cheaper to send to every host than so many others are to shuffle.
        self.most_rows: Callable[[float], int] = lambda _: 0
        # Computes a relation under a name, if it has at most so many rows, perhaps from a sample.
        self.compute: Callable[[Relation, str, int, bool], Fetched | None] = lambda *_: None
        self.relations: dict[str, Relation] = {}
        self.fixed: set[Relation] = set()  # that must be computed once, so by the job
        self._numbers: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        self._numbers[stem] += 1
        return f"_{stem}{self._numbers[stem]}"

    def add(self, relation: R, sql: str = "") -> R:
        """Its view has only its columns where they can be spelled, which is quicker to bind."""
        view = relations.no_rows(relation.columns) if _is_plain(relation) else sql
        self.binder.declare(relation.name, view)
        self.relations[relation.name] = relation
        return relation

    # Terms

    def referenced(self, tree: Any) -> list[Relation]:
        """Returns the relations that a syntax tree names, once for each mention."""
        names = (n["table_name"] for n in syntax.walk(tree) if syntax.is_table(n, "BASE_TABLE"))
        return [self.relations[name] for name in names if name in self.relations]

    def term(self, expression: Tree) -> Term:
        nodes, subqueries = list(syntax.walk(expression)), self.referenced(expression)
        for node in nodes:
            if node.get("subquery_type") != "ANY" or node["comparison_type"] != "COMPARE_EQUAL":
                continue
            rows = self.relations.get(node["subquery"]["node"].get("rows_of"))
            if isinstance(rows, relations.Lookup) and len(rows.columns) == 1:
                pairs = [(self.term(node["child"]), Term.of(rows.names[0]))]
                subqueries[subqueries.index(rows)] = replace(rows, pairs=pairs, is_membership=True)
        uses = frozenset(n["column_names"][0] for n in nodes if syntax.is_a(n, "COLUMN_REF"))
        return Term(self.binder.render_expression(expression), uses, tuple(subqueries))

    def pairs(self, conditions: Iterable[Tree], right: Relation) -> Pairs:
        """Returns the equalities between `right` and other rows, with its own side last."""
        pairs, own = [], set(right.names)
        for condition in conditions:
            is_equality = condition["type"] in ("COMPARE_EQUAL", "COMPARE_NOT_DISTINCT_FROM")
            if is_equality and not is_volatile(condition):
                sides = self.term(condition["left"]), self.term(condition["right"])
                for other, mine in (sides, sides[::-1]):
                    if mine.uses and other.uses and mine.uses <= own and not other.uses & own:
                        pairs.append((other, mine))
        return pairs

    def types_of(self, source: Relation, terms: Sequence[Term]) -> list[str]:
        types = dict(source.columns)
        if all(term.column in types for term in terms):
            return [types[term.column or ""] for term in terms]
        sql = f"SELECT {Term.join(', ', terms).sql} FROM {source.name}"
        return [column.type for column in self.binder.describe(sql)]

    # Steps

    def query(self, sql: str, inputs: Sequence[Relation], place: Place) -> Cte:
        size = max((relation.size for relation in inputs), default=_CONSTANT)
        columns = self.binder.describe(f"FROM ({sql})")
        step = Cte(self.fresh("step"), columns, place, size, [*inputs], None, Term(sql))
        return self.add(step, sql)

    def step(
        self, inputs: list[Relation], items: Mapping[str, Term], clauses: Term, binds: bool = True
    ) -> Cte:
        """Makes a step where its inputs are. It `binds` clauses that have parts of the user's."""
        sql = relations.select_sql(items, clauses)
        types = dict(column for one in inputs for column in one.columns)
        if not binds and all(term.column in types for term in items.values()):
            columns = [Column(label, types[term.column or ""]) for label, term in items.items()]
        else:
            columns = self.binder.describe(sql)
        if [column.name for column in columns] != list(items):
            raise relations.Undistributable("a struct that is unnested into several columns")
        size = max(relation.size for relation in inputs)
        place = inputs[-1].place if inputs[0].place is Place.ANYWHERE else inputs[0].place
        step = Cte(self.fresh("step"), columns, place, size, [*inputs], {**items}, clauses)
        return self.add(step, sql)

    def select(
        self,
        source: Relation,
        items: Mapping[str, Term] | None = None,
        clauses: Term = NO_CLAUSES,
        conditions: list[Term] | None = None,
    ) -> Cte:
        """Makes a step over one relation, wherever that relation's rows are.

        One that works on each row by itself has `conditions`, if only an empty list.
        """
        items = source.terms() if items is None else items
        terms = Term.join("", [*items.values(), clauses])
        source, placed = self.beside(source, terms, may_move=conditions is not None)
        written = Term.format("FROM {} {}", Term(source.name), clauses)
        step = self.step([source], items, written, binds=bool(clauses.sql))
        renamed = {term.column: column for column, term in items.items()}
        if {*source.keys} <= {*renamed}:
            step.keys = tuple(renamed[key] for key in source.keys)
        step.placed, step.conditions = placed, conditions
        return step

    def project(self, source: Relation, items: Mapping[str, Term]) -> Relation:
        if list(items.items()) == list(source.terms().items()):
            return source
        return self.select(source, items, conditions=[])

    def keep(self, source: Relation, names: Iterable[str]) -> Relation:
        """Drops the other columns. A relation needs one, even if its rows are only counted."""
        wanted = set(map(str.lower, names))
        kept = [column for column in source.names if column.lower() in wanted] or source.names[:1]
        return self.project(source, {column: Term.of(column) for column in kept})

    def extend(self, source: Relation, items: Mapping[str, Term]) -> Relation:
        return self.project(source, {**source.terms(), **items})

    def filter(self, source: Relation, conditions: Sequence[Tree]) -> Relation:
        """Conditions whose subqueries need a shuffle come last, so that fewer rows are shipped."""
        terms = list(map(self.term, conditions))
        for group in [[t for t in terms if not t.lookups], *([t] for t in terms if t.lookups)]:
            if group:
                where = Term.format("WHERE {}", Term.join(" AND ", group))
                source = self.select(source, None, where, group)
                source.size = source.size.filtered()
        return source

    def fetch(self, source: Relation, most: int, is_sample: bool = False) -> Relation | None:
        """Returns the relation as every host will have it, if it proves to be small."""
        if source.place is Place.ANYWHERE and not is_sample:
            return source
        is_hopeless = source.size.rows > most and not (source.size.is_guess or is_sample)
        is_fixed = not is_sample and not self.fixed.isdisjoint(relations.in_order(source))
        if Rewrite.FETCH not in self.rewrites or is_hopeless or is_fixed or not _is_plain(source):
            return None
        fetched = self.compute(self.whole(source, ""), self.fresh("small"), most, is_sample)
        return fetched and self.add(fetched)

    def lookup(self, rows: Relation, pairs: Pairs | None = None) -> Relation:
        name = self.fresh("rows")
        lookup = relations.Lookup(name, rows.columns, rows.place, rows.size, rows, pairs or [])
        return self.add(lookup, f"FROM {rows.name}")

    # Places

    def beside(
        self, source: Relation, term: Term, may_move: bool
    ) -> tuple[Relation, dict[str, Relation]]:
        """Brings the rows of the term's subqueries together with those of `source`.

        Unless it `may_move`, a source in partitions stays in them. The dict has the lookups' rows.
        """
        lookups = {lookup.name: lookup for lookup in term.lookups}
        may_move |= source.place is Place.MAPS
        placed: dict[str, Relation] = {}
        for label, lookup in lookups.items() if Rewrite.SUBQUERY in self.rewrites else ():
            rows = lookup.source
            pairs = self.hash_keys(source, rows, lookup.pairs) if rows.is_spread else []
            if pairs and (may_move or _partitioned_by(source, pairs)):
                source, placed[label] = self.colocated(source, rows, pairs)
                may_move = False
                if lookup.is_membership:  # each task learns whether any row, or any NULL, exists
                    first = Term(f"ORDER BY {pairs[0][1].sql} NULLS FIRST LIMIT 1")
                    both = [placed[label], self.replicated(self.select(rows, None, first))]
                    union = " UNION ALL ".join(f"FROM {one.name}" for one in both)
                    placed[label] = self.query(union, both, Place.PARTITIONS)
        if not (others := [lookups[label] for label in lookups if label not in placed]):
            return source, placed
        if source.is_spread and self.partitions > 1 and Rewrite.SUBQUERY in self.rewrites:
            copies = {one.name: self.replicated(one.source) for one in others}
            return self.partitioned(source), placed | copies
        why = "for a subquery"
        return self.single(source, why), {o.name: self.whole(o.source, why) for o in others}

    def hash_keys(self, left: Relation, right: Relation, pairs: Pairs) -> Pairs:
        """Returns the pairs that can partition the two relations, cast so that they hash alike."""
        keys: Pairs = []
        for first, second in pairs if self.partitions > 1 else ():
            if first.subqueries or second.subqueries or not first.uses <= set(left.names):
                continue
            types = [*self.types_of(left, [first]), *self.types_of(right, [second])]
            if types[0] == types[1]:
                keys.append((first, second))
            elif any(all(map(family.fullmatch, types)) for family in _FAMILIES):
                common = self.binder.value(f"typeof(coalesce(NULL::{types[0]}, NULL::{types[1]}))")
                cast = f"TRY_CAST({{}} AS {common})"
                first = first if types[0] == common else Term.format(cast, first)
                keys.append((first, second if types[1] == common else Term.format(cast, second)))
        return keys

    def colocated(self, left: Relation, right: Relation, pairs: Pairs) -> tuple[Relation, Relation]:
        """Shuffles so that rows with equal keys meet. A side that is so partitioned stays."""
        swapped = _partitioned_by(right, [(second, first) for first, second in pairs])
        pairs = _partitioned_by(left, pairs) or [(b, a) for a, b in swapped] or pairs
        return self.hashed(left, [a for a, _ in pairs]), self.hashed(right, [b for _, b in pairs])

    def whole(self, source: Relation, why: str) -> Relation:
        """Returns `source` in a place that has all of its rows."""
        return self.shuffled(source, Place.SINGLE, note=why) if source.is_spread else source

    def single(self, source: Relation, why: str = "") -> Relation:
        if source.place is not Place.ANYWHERE:
            return self.whole(source, why)
        step = self.step([source], source.terms(), Term(f"FROM {source.name}"), binds=False)
        step.place = Place.SINGLE
        return step

    def grouped(self, source: Relation, keys: Sequence[str], why: str) -> Relation:
        """Returns `source` with all rows that agree in `keys` in the same task."""
        if self.is_grouped(source, keys):
            return source
        if keys and self.partitions > 1:
            return self.hashed(source, [Term.of(key) for key in keys])
        return self.whole(source, "since the input is small" if keys else why)

    def is_grouped(self, source: Relation, keys: Sequence[str]) -> bool:
        return not source.is_spread or (bool(source.keys) and set(source.keys) <= set(keys))

    def hashed(self, source: Relation, by: Sequence[Term]) -> Relation:
        keys = tuple(term.column or "" for term in by)
        if source.keys == keys:
            return source
        return self.shuffled(source, by=list(by), keys=keys if all(keys) else ())

    def partitioned(self, source: Relation) -> Relation:
        """Returns `source` in partitions of any kind."""
        if source.place is Place.PARTITIONS:
            return source
        in_turn = Term(f"row_number() OVER () % {self.partitions}")
        return self.shuffled(source, partition=in_turn, note="dealt out evenly")

    def replicated(self, source: Relation) -> Relation:
        is_everywhere = source.place is Place.ANYWHERE
        return source if is_everywhere else self.shuffled(source, to_all=True, note="copied")

    def shuffled(self, source: Relation, place: Place = Place.PARTITIONS, **how: Any) -> Relation:
        if not _is_plain(source):
            raise relations.Undistributable("a type that cannot be shuffled")
        source = self.single(source) if source.place is Place.ANYWHERE else source
        fields = self.fresh("shuffle"), source.columns, place, source.size, source
        return self.add(relations.Shuffled(*fields, **how))


def _is_plain(relation: Relation) -> bool:
    return all(relations.can_carry(column.type) for column in relation.columns)


def _partitioned_by(source: Relation, pairs: Pairs) -> Pairs:
    """Returns those of the pairs whose first terms gave `source` its partitions, if they did."""
    by_column = {first.column: (first, second) for first, second in pairs}
    return [by_column[key] for key in source.keys] if {*source.keys} <= {*by_column} else []
