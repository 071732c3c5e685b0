"""The parts of a plan: relations, their places and sizes, and how their rows cross a shuffle.

Pieces are Parquet files. Parquet would round a few of DuckDB's types, such as the HUGEINT of an
integer sum, so those travel as text. Every column is cast back to its own type on arrival.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sshmr.query.binder import Column
from sshmr.worker.sql.quoting import name

AS_WRITTEN = "as it was written"  # the note of a step whose joins are left to DuckDB
_QUOTED = r"""("[^"]*"|'[^']*')"""  # the name of a field, or a value of an ENUM
_END = r"(?=[,)\[]|$)"
_LOSSY = re.compile(rf"{_QUOTED}|\b(?:U?HUGEINT|BIGNUM|INTERVAL|TIME WITH TIME ZONE){_END}")
_IMPOSSIBLE = re.compile(rf"\bUNION\(|\b(?:AGGREGATE_STATE|STRUCT|TUPLE|TYPE){_END}")


class Rewrite(enum.Flag):
    """The optimisations. A query gives the same result with any of them off."""

    NONE = 0
    DISTRIBUTE = enum.auto()  # take a SELECT apart, and shuffle its rows by key
    FILTER = enum.auto()  # filter before a join, or before the tables are gathered
    PRUNE = enum.auto()  # parse and ship only the columns that are used
    COMBINE = enum.auto()  # aggregate and remove duplicates before the shuffle
    TOP = enum.auto()  # ship only each task's top rows
    REORDER = enum.auto()  # join in the order of the sizes
    FETCH = enum.auto()  # compute small relations while planning, and send them to every host
    KEYS = enum.auto()  # filter one side of a join by the keys of the other
    SUBQUERY = enum.auto()  # bring a subquery's rows to the tasks that need them
    SALT = enum.auto()  # spread a join's commonest keys over several tasks
    RANGES = enum.auto()  # sort the result in ranges
    FILES = enum.auto()  # leave out the files whose paths fail a condition
    ONE_HOST = enum.auto()  # let one DuckDB answer where one host has all the files
    ALL = (1 << 13) - 1


class Place(enum.Enum):
    MAPS = enum.auto()  # each map task has some of the rows
    PARTITIONS = enum.auto()  # each reduce task has some of the rows
    SINGLE = enum.auto()  # one reduce task has all the rows
    ANYWHERE = enum.auto()  # any task can compute all the rows for itself


class Undistributable(Exception):
    """The planner cannot take this SELECT apart, so it is gathered. The text says what it has."""


class Size(NamedTuple):
    rows: float
    unfiltered: float  # the rows before any condition
    is_guess: bool = False  # so the rows may be far fewer

    @property
    def share(self) -> float:
        return self.rows / max(1.0, self.unfiltered)

    def filtered(self) -> Size:
        return Size(self.rows / 4, self.unfiltered, is_guess=True)

    def grouped(self) -> Size:
        return Size(self.rows / 10, self.unfiltered / 10, is_guess=True)

    def limited(self, most: int) -> Size:
        return Size(most, self.unfiltered) if most < self.rows else self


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

    @property
    def column(self) -> str | None:
        """The column, if the term is nothing else."""
        return next((column for column in self.uses if name(column) == self.sql), None)

    @property
    def lookups(self) -> list[Lookup]:
        return [relation for relation in self.subqueries if isinstance(relation, Lookup)]


Pairs = list[tuple[Term, Term]]  # that are equal wherever two relations' rows meet


@dataclass(eq=False)
class Relation:
    name: str
    columns: list[Column]
    place: Place
    size: Size
    keys: tuple[str, ...] = field(default=(), kw_only=True)  # whose hash gave the partitions
    note: str = field(default="", kw_only=True)  # for --explain

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def is_spread(self) -> bool:
        return self.place in (Place.MAPS, Place.PARTITIONS)

    @property
    def reads(self) -> list[Relation]:
        """The relations that it reads, once for each time."""
        return []

    def terms(self) -> dict[str, Term]:
        return {column: Term.of(column) for column in self.names}

    def subquery(self, items: str) -> Term:
        return Term(f"(SELECT {items} FROM {self.name})", subqueries=(self,))


class Scan(Relation):
    """The rows of a table's files."""


@dataclass(eq=False)
class Fetched(Relation):
    """Rows that were computed during the planning, and that every host gets."""

    file: str
    distinct: Mapping[str, int]  # about how many values each column has
    tables: frozenset[str]  # that its rows depend on


@dataclass(eq=False)
class Lookup(Relation):
    """Stands for a subquery's rows until the step that reads them has a place."""

    source: Relation
    pairs: Pairs  # of the query around it, and of these rows
    is_membership: bool = False  # as in x IN (…), whose answer depends on NULLs and on emptiness


@dataclass(eq=False)
class Shuffled(Relation):
    """Another relation's rows, after a shuffle. With none of the choices, one task gets all."""

    source: Relation
    by: list[Term] = field(default_factory=list)  # whose hash gives the partition
    partition: Term | None = None  # or the partition itself
    to_all: bool = False  # or every partition gets a copy

    @property
    def reads(self) -> list[Relation]:
        return [self.source]


@dataclass(eq=False)
class Cte(Relation):
    """A common table expression: SELECT `items` `clauses`.

    Without items, `clauses` is a whole query, which is not pruned.
    """

    inputs: list[Relation]
    items: dict[str, Term] | None
    clauses: Term
    pinned: frozenset[str] = frozenset()  # items that decide how many rows there are
    placed: Mapping[str, Relation] = field(default_factory=dict)  # for its lookups, by their names
    conditions: list[Term] | None = None  # its WHERE, if it works on each row by itself

    @property
    def reads(self) -> list[Relation]:
        subqueries = Term.join("", [self.clauses, *(self.items or {}).values()]).subqueries
        return [*self.inputs, *(self.placed.get(one.name, one) for one in subqueries)]


def in_order(root: Relation, across_shuffles: bool = True) -> list[Relation]:
    """Returns `root` and all that it depends on, each after what it reads."""
    ordered: dict[Relation, None] = {}

    def add(relation: Relation) -> None:
        if relation not in ordered:
            for source in relation.reads if across_shuffles or isinstance(relation, Cte) else ():
                add(source)
            ordered[relation] = None

    add(root)
    return list(ordered)


def select_sql(items: Mapping[str, Term], clauses: Term) -> str:
    listed = (
        term.sql if term.sql == name(column) else f"{term.sql} AS {name(column)}"
        for column, term in items.items()
    )
    return f"SELECT {', '.join(listed) or 'true'} {clauses.sql}".rstrip()


def can_carry(type_name: str) -> bool:
    return not _IMPOSSIBLE.search(re.sub(_QUOTED, "", type_name))


def packing(columns: Sequence[Column]) -> str:
    """The select list that writes a piece. A row needs a column, even if it is only counted."""
    items = []
    for index, column in enumerate(columns):
        carried = _LOSSY.sub(lambda match: match[1] or "VARCHAR", column.type)
        value = name(column.name)
        items.append(f"{value if carried == column.type else f'{value}::{carried}'} AS c{index}")
    return ", ".join(items) or "true AS c0"


def no_rows(columns: Sequence[Column]) -> str:
    items = ", ".join(f"NULL::{type_} AS {name(column)}" for column, type_ in columns)
    return f"SELECT {items or 'true'} WHERE false"
