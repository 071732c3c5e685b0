"""Orders inner joins by their conditions and sizes.

    FROM a, b, c WHERE a.k = c.k AND b.j = c.j   ->   FROM (c JOIN a ON …) JOIN b ON …

Of all parts that an equality links, the two with the smallest result are joined next. Parts that
only other conditions link come after those, and a cross product comes last of all.
"""

import math
from collections.abc import Set
from itertools import combinations

from sshmr.query import syntax
from sshmr.query.planner.builder import Builder
from sshmr.query.planner.joins.placement import JoinKind, join
from sshmr.query.planner.joins.shrinking import shrink
from sshmr.query.planner.relations import Fetched, Place, Relation, Rewrite, Size
from sshmr.query.syntax import Tree

WIDENING = 10  # how much worse it is to add a small table's columns before a shuffle than after

Part = frozenset[int]  # the tables that have been joined
Key = dict[int, Tree]  # expressions that must all be equal, by their tables


class JoinGraph:
    def __init__(self, builder: Builder, tables: list[Relation], conditions: list[Tree]) -> None:
        self._builder, self._tables = builder, tables
        self._owners = {c.lower(): n for n, table in enumerate(tables) for c in table.names}
        self._keys: list[Key] = []
        self._others: list[tuple[Part, Tree]] = []
        self._mergeable: dict[str, Key] = {}  # by column: a key whose columns are of one type
        for condition in conditions:
            self._add(condition)

    def _part_of(self, tree: Tree) -> Part:
        return Part(self._owners[n] for n in syntax.mentioned_names(tree) if n in self._owners)

    def _add(self, condition: Tree) -> None:
        is_equality = condition["type"] == "COMPARE_EQUAL"
        sides = [condition["left"], condition["right"]] if is_equality else []
        parts = list(map(self._part_of, sides))
        if [len(part) for part in parts] != [1, 1] or parts[0] == parts[1]:
            self._others.append((self._part_of(condition), condition))
            return
        key = {min(part): side for part, side in zip(parts, sides, strict=True)}
        columns = [syntax.bare_column(side) or "" for side in sides]
        types = {dict(self._tables[n].columns).get(c) for n, c in zip(key, columns, strict=True)}
        if all(columns) and len(types) == 1:  # then a = b and b = c give a = c
            first, second = (
                self._mergeable.get(c) or {n: key[n]} for n, c in zip(key, columns, strict=True)
            )
            if first.keys().isdisjoint(second):
                self._keys = [one for one in self._keys if one is not first and one is not second]
                key = first | second
                self._mergeable.update({side["column_names"][0]: key for side in key.values()})
        self._keys.append(key)

    def _linking(self, first: Set[int], second: Set[int]) -> list[Key]:
        return [key for key in self._keys if key.keys() & first and key.keys() & second]

    def _links(self, source: int, target: int) -> list[Tree]:
        return [syntax.equality(k[target], k[source]) for k in self._linking({source}, {target})]

    def joined(self) -> Relation:
        builder, given = self._builder, self._tables
        self._tables = tables = shrink(builder, given, self._links)
        large = [n for n, table in enumerate(tables) if table.place is not Place.ANYWHERE]
        # A last large table is not shuffled, so the joins themselves filter it soon enough.
        parts = {Part([n]): given[n] if large == [n] else t for n, t in enumerate(tables)}
        sizes = {Part([n]): (given[n] if n in large else t).size for n, t in enumerate(tables)}

        def cost(pair: tuple[Part, Part]) -> tuple[bool, bool, float]:
            rows = self._size(*pair, sizes).rows
            spread = [part for part, relation in parts.items() if relation.is_spread]
            if len(spread) > 1 and sum(part in spread for part in pair) == 1:
                rows *= WIDENING
            is_cheap = self._linking(*pair) or min(sizes[part].rows for part in pair) <= 1
            return not is_cheap, not (is_cheap or self._conditions(*pair)), rows

        while len(parts) > 1:
            pairs = combinations(parts, 2)
            pair = min(pairs, key=cost) if Rewrite.REORDER in builder.rewrites else next(pairs)
            # DuckDB builds its hash table from the right side.
            b, a = sorted(pair, key=lambda p: (parts[p].is_spread, sizes[p].rows))
            left, right = parts.pop(a), parts.pop(b)
            keys = self._linking(a, b)
            on = [syntax.equality(_side(k, a, left), _side(k, b, right)) for k in keys]
            result = join(builder, JoinKind("INNER"), left, right, on + self._conditions(a, b))
            result.size = sizes[a | b] = self._size(a, b, sizes)
            parts = {a | b: result, **parts}
        return next(iter(parts.values()))

    def _conditions(self, first: Part, second: Part) -> list[Tree]:
        """Returns the other conditions that can be tested once these two are joined."""
        both = first | second
        is_last = len(both) == len(self._tables)
        return [
            condition
            for part, condition in self._others
            if (part <= both and part & first and part & second) or (is_last and len(part) < 2)
        ]

    def _size(self, first: Part, second: Part, sizes: dict[Part, Size]) -> Size:
        """Takes each key's values to be equally common."""
        a, b = sizes[first], sizes[second]
        keys = self._linking(first, second)
        values = math.prod(min(map(self._values, key.items())) for key in keys)
        unfiltered = max(a.unfiltered, b.unfiltered)
        rows = a.rows * b.rows / max(1, min(values, unfiltered * len(keys)))
        size = Size(rows, max(rows, unfiltered), a.is_guess or b.is_guess)
        return size.filtered() if self._conditions(first, second) else size

    def _values(self, member: tuple[int, Tree]) -> float:
        """Returns at most how many values the expression has in its unfiltered table."""
        table, column = self._tables[member[0]], syntax.bare_column(member[1])
        if isinstance(table, Fetched) and column and table.size.rows:
            return table.distinct[column] / table.size.share
        return table.size.unfiltered


def _side(key: Key, part: Part, relation: Relation) -> Tree:
    """Of equal expressions, returns one by which the relation is already partitioned."""
    equal = (key[table] for table in sorted(part & key.keys()))
    return min(equal, key=lambda expression: syntax.bare_column(expression) not in relation.keys)
