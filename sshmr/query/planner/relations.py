"""The plan's building blocks: relations, the places where they are computed, and shuffles."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sshmr.query import syntax
from sshmr.query.binder import Binder, Column
from sshmr.query.planner.carrier import can_carry
from sshmr.query.syntax import Tree
from sshmr.worker.sql.quoting import name


class Rewrite(enum.Flag):
    """The optimisations. A query gives the same result with any of them off."""

    NONE = 0
    DISTRIBUTE = enum.auto()  # take a SELECT apart, and shuffle its rows by key
    FILTER = enum.auto()  # filter before a join, or before the tables are gathered
    PRUNE = enum.auto()  # parse and ship only the columns that are used
    COMBINE = enum.auto()  # aggregate and remove duplicates before the shuffle
    TOP = enum.auto()  # ship only each task's top rows
    ALL = DISTRIBUTE | FILTER | PRUNE | COMBINE | TOP


class Place(enum.Enum):
    MAPS = enum.auto()  # each map task has some of the rows
    PARTITIONS = enum.auto()  # each reduce task has some of the rows
    SINGLE = enum.auto()  # one reduce task has all the rows
    ANYWHERE = enum.auto()  # any task can compute all the rows for itself


class Undistributable(Exception):
    """The planner cannot take this SELECT apart, so it is gathered."""


class Term(NamedTuple):
    """A piece of SQL, with the columns and the relations of subqueries that it uses."""

    sql: str
    uses: frozenset[str] = frozenset()
    subqueries: tuple[Relation, ...] = ()

    @staticmethod
    def of(column: str) -> Term:
        return Term(name(column), frozenset([column]))

    @staticmethod
    def format(template: str, *terms: Term) -> Term:
        return Term.join("", terms)._replace(sql=template.format(*(term.sql for term in terms)))

    @staticmethod
    def join(separator: str, terms: Iterable[Term]) -> Term:
        terms = list(terms)
        return Term(
            separator.join(term.sql for term in terms),
            frozenset().union(*(term.uses for term in terms)),
            tuple(relation for term in terms for relation in term.subqueries),
        )


@dataclass(eq=False)
class Relation:
    name: str
    columns: list[Column]
    place: Place
    # Rows that agree in these columns are in the same partition.
    keys: frozenset[str] = field(default=frozenset(), kw_only=True)
    is_combined: bool = field(default=False, kw_only=True)  # it has partial results, by group

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def is_spread(self) -> bool:
        return self.place in (Place.MAPS, Place.PARTITIONS)

    def terms(self) -> dict[str, Term]:
        return {column: Term.of(column) for column in self.names}


@dataclass(eq=False)
class Scan(Relation):
    """The rows of a table's files."""


@dataclass(eq=False)
class Shuffled(Relation):
    """Another relation's rows, after a shuffle."""

    source: Relation
    by: list[Term]  # with none, all rows go to one task


@dataclass(eq=False)
class Cte(Relation):
    """A common table expression: SELECT `items` `clauses`.

    Without items, `clauses` is a whole query, which is not pruned.
    """

    inputs: list[Relation]
    items: dict[str, Term] | None
    clauses: Term
    pinned: frozenset[str] = frozenset()  # items that decide how many rows there are


class Builder:
    """Makes relations. DuckDB binds each as a view, which checks it and tells its types."""

    def __init__(self, binder: Binder, partitions: int, rewrites: Rewrite) -> None:
        self.binder, self.partitions, self.rewrites = binder, partitions, rewrites
        self.relations: dict[str, Relation] = {}
        self._numbers: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        self._numbers[stem] += 1
        return f"_{stem}{self._numbers[stem]}"

    def referenced(self, tree: Any) -> list[Relation]:
        """The relations that a syntax tree names, once for each mention."""
        names = (n["table_name"] for n in syntax.walk(tree) if syntax.is_table(n, "BASE_TABLE"))
        return [self.relations[name] for name in names if name in self.relations]

    def term(self, expression: Tree) -> Term:
        nodes = syntax.walk(expression, into_queries=False)
        return Term(
            self.binder.render_expression(expression),
            frozenset(node["column_names"][0] for node in nodes if syntax.is_a(node, "COLUMN_REF")),
            tuple(self.referenced(expression)),
        )

    def types_of(self, source: Relation, terms: Sequence[Term]) -> list[str]:
        sql = f"SELECT {Term.join(', ', terms).sql} FROM {source.name}"
        return [column.type for column in self.binder.describe(sql)] if terms else []

    def query(self, sql: str, inputs: Sequence[Relation], place: Place) -> Relation:
        view = self.fresh("step")
        columns = self.binder.create_view(view, sql)
        return self._add(Cte(view, columns, place, list(inputs), None, Term(sql)))

    def step(
        self,
        inputs: Sequence[Relation],
        items: Mapping[str, Term],
        clauses: Term,
        place: Place,
        pinned: Iterable[str] = (),
        keys: frozenset[str] = frozenset(),
    ) -> Relation:
        view = self.fresh("step")
        columns = self.binder.create_view(view, select_sql(items, clauses))
        if [column.name for column in columns] != list(items):
            raise Undistributable  # as where a struct is unnested into several columns
        step = Cte(view, columns, place, list(inputs), dict(items), clauses, frozenset(pinned))
        step.keys = keys
        return self._add(step)

    def select(
        self,
        source: Relation,
        items: Mapping[str, Term] | None = None,
        clauses: Term = Term(""),  # noqa: B008 (immutable)
        pinned: Iterable[str] = (),
    ) -> Relation:
        """A step over one relation, computed wherever that relation's rows are."""
        items = source.terms() if items is None else items
        if not clauses.sql and list(items.items()) == list(source.terms().items()):
            return source
        source = self.beside(source, [*items.values(), clauses])
        renamed = {term.sql: column for column, term in items.items()}
        keys = [renamed.get(name(key)) for key in source.keys]
        kept = frozenset(filter(None, keys)) if all(keys) else frozenset()
        clauses = Term.format("FROM {} {}", Term(source.name), clauses)
        return self.step([source], items, clauses, source.place, pinned, kept)

    def extend(self, source: Relation, items: Mapping[str, Term]) -> Relation:
        return self.select(source, {**source.terms(), **items})

    def filter(self, source: Relation, conditions: Sequence[Term]) -> Relation:
        """Conditions that need no gathered subquery come first, so that fewer rows are shipped."""
        late = [condition for condition in conditions if needs_one_task([condition])]
        for group in ([c for c in conditions if c not in late], late):
            if group:
                source = self.select(
                    source, None, Term.format("WHERE {}", Term.join(" AND ", group))
                )
        return source

    def beside(self, source: Relation, terms: Sequence[Term]) -> Relation:
        """`source`, in a place where the terms' subqueries can be had."""
        return self.single(source) if needs_one_task(terms) else source

    def whole(self, source: Relation) -> Relation:
        """`source`, in a place that has all of its rows."""
        return self._shuffled(source, []) if source.is_spread else source

    def single(self, source: Relation) -> Relation:
        if source.place is Place.ANYWHERE:
            clauses = Term(f"FROM {source.name}")
            return self.step([source], source.terms(), clauses, Place.SINGLE)
        return self.whole(source)

    def grouped(self, source: Relation, keys: Sequence[str]) -> Relation:
        """`source`, with all rows that agree in `keys` in the same task."""
        if self.is_grouped(source, keys):
            return source
        if not keys or self.partitions == 1:
            return self.whole(source)
        shuffled = self._shuffled(source, [Term.of(key) for key in keys])
        shuffled.keys = frozenset(keys)
        return shuffled

    def is_grouped(self, source: Relation, keys: Sequence[str]) -> bool:
        return not source.is_spread or (bool(source.keys) and source.keys <= set(keys))

    def hashed(self, source: Relation, by: Sequence[Term]) -> Relation:
        """Shuffles by hash, so that equal values of two relations meet in the same partition."""
        return self._shuffled(source if source.is_spread else self.single(source), list(by))

    def _shuffled(self, source: Relation, by: list[Term]) -> Relation:
        if not all(can_carry(column.type) for column in source.columns):
            raise Undistributable
        view = self.fresh("shuffle")
        self.binder.create_view(view, f"FROM {source.name}")
        place = Place.PARTITIONS if by else Place.SINGLE
        return self._add(Shuffled(view, source.columns, place, source, by))

    def _add(self, relation: Relation) -> Relation:
        self.relations[relation.name] = relation
        return relation


def needs_one_task(terms: Iterable[Term]) -> bool:
    return any(r.place is not Place.ANYWHERE for term in terms for r in term.subqueries)


def select_sql(items: Mapping[str, Term], clauses: Term) -> str:
    listed = (
        term.sql if term.sql == name(column) else f"{term.sql} AS {name(column)}"
        for column, term in items.items()
    )
    return f"SELECT {', '.join(listed) or 'true'} {clauses.sql}".rstrip()
