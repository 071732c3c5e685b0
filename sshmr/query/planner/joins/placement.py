"""Decides which rows move for joins: makes their sides small, orders them, and places each.

    FROM a, b, c WHERE a.k = c.k AND b.j = c.j   ->   FROM (c JOIN a ON …) JOIN b ON …

Of all parts that an equality links, the two with the smallest result are joined next. Parts that
only other conditions link come after those, and a cross product comes last of all.
"""

import math
from collections.abc import Callable, Mapping, Set
from itertools import combinations
from typing import NamedTuple

from sshmr.query import syntax
from sshmr.query.planner import relations
from sshmr.query.planner.builder import Builder
from sshmr.query.planner.ordering import distinct_in_place
from sshmr.query.planner.relations import Fetched, Place, Relation, Rewrite, Size, Term
from sshmr.query.syntax import Tree

WIDENING = 10  # how much worse it is to add a small table's columns before a shuffle than after

Part = frozenset[int]  # the tables that have been joined
Key = dict[int, Tree]  # expressions that must all be equal, by their tables
SELECTIVE = 0.5  # the share of its rows that a side may have kept, if its keys are to filter
KEYS_PER_ROW = 4  # how many more keys than whole rows are worth sending

# For two sides: the equalities by which the first may filter the second.
Links = Callable[[int, int], list[Tree]]
# Each kind of join whose result is the union of its results for any parts of the left side.
BY_LEFT_ROW = ("INNER", "LEFT", "SEMI", "ANTI")
SALTS_PER_PARTITION = 4
WORTH_A_SAMPLE = 5  # times the rows that count as few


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
            first = self._mergeable.get(columns[0]) or {min(parts[0]): sides[0]}
            second = self._mergeable.get(columns[1]) or {min(parts[1]): sides[1]}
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


def shrink(
    builder: Builder, given: list[Relation], links: Links, stays: int | None = None
) -> list[Relation]:
    """Returns the sides, each fetched, filtered or as it was. One that `stays` lends only keys.

        FROM sales JOIN returns USING (ticket) JOIN days USING (day) WHERE year = 2026

    The days of 2026 are fetched. They are few of all days, so their keys filter `sales` on its
    maps. That may leave it small enough to be fetched in turn, and to filter `returns`. A side that
    is too large may still have few keys, and then only those are fetched.
    """
    sides, tried = list(given), set[Relation]()

    def large() -> list[int]:
        return [n for n, side in enumerate(sides) if side.place is not Place.ANYWHERE]

    def share(source: int, keys: Size, target: int) -> float:
        """Returns about how many of the target's rows the keys would let through."""
        count = len(links(source, target)) if Rewrite.KEYS in builder.rewrites else 0
        # Several columns together are taken to tell the target's rows apart.
        of_target = keys.rows / max(1.0, sides[target].size.unfiltered) if count > 1 else 1
        return min(keys.share, of_target) if count else 1

    def filter_others(source: int, keys: Relation, targets: list[int]) -> None:
        for target in targets:
            if (kept := share(source, keys.size, target)) <= SELECTIVE:
                size, on = sides[target].size, links(source, target)
                sides[target] = join(builder, JoinKind("SEMI"), sides[target], keys, on)
                sides[target].size = size._replace(rows=size.rows * kept)

    for number, side in enumerate(given):
        if side.place is Place.ANYWHERE:
            filter_others(number, side, large())
    while waiting := [number for number in large() if sides[number] not in tried]:
        number = min(waiting, key=lambda n: sides[n].size.rows)
        tried.add(side := sides[number])
        # Computing a side with shuffles of its own pays only if it spares another's first one.
        others = [n for n in large() if n != number and Place.MAPS in (side.place, sides[n].place)]
        if not others:
            continue
        largest = max(others, key=lambda n: sides[n].size.rows)
        room = sides[largest].size.rows
        if number != stays and (small := builder.fetch(side, builder.most_rows(room))):
            sides[number] = small
            filter_others(number, small, large())
        elif side.place is Place.MAPS and share(number, side.size, largest) <= SELECTIVE:
            columns = syntax.mentioned_names(links(number, largest))
            keys = distinct_in_place(builder, builder.keep(side, columns))
            keys.size = side.size
            most = KEYS_PER_ROW * builder.most_rows(room / KEYS_PER_ROW)
            if room > 2 * side.size.rows and (few := builder.fetch(keys, most)):
                filter_others(number, few, [largest])
    return sides


class JoinKind(NamedTuple):
    word: str
    asof: bool = False
    merged: Mapping[str, Term] = {}  # the USING columns of a full join


def join(
    builder: Builder, kind: JoinKind, left: Relation, right: Relation, conditions: list[Tree]
) -> Relation:
    """Finds the place of one join.

        FROM big JOIN small ON …            ->  where big's rows are, with a copy of small
        FROM big JOIN other ON big.k = …    ->  in each partition, after both are shuffled by k
        FROM big JOIN other ON big.x < …    ->  in each partition of big, with a copy of other

    A key with a large share of the left rows would leave one task with most of the work. Its rows
    get a salt, which spreads them, and its rows on the right are repeated for every salt.

        ON big.k = other.k                  ->  ON big.k = other.k AND big.salt = other.salt
    """
    items = left.terms()
    if kind.word not in ("SEMI", "ANTI"):
        items.update({**right.terms(), **kind.merged})
    on, by_left_row = list(map(builder.term, conditions)), kind.word in BY_LEFT_ROW
    is_product = not on and min(left.size.rows, right.size.rows) > 1
    note = "a cross product, since no condition links its two sides" if is_product else ""
    placed: dict[str, Relation] = {}
    if (needs := Term.join("", on)).lookups:
        why = "for a subquery in the condition of an outer join"
        left, placed = builder.beside(builder.single(left, why), needs, may_move=False)
        right = builder.whole(right, why)
    elif right.place is Place.ANYWHERE and by_left_row:
        pass
    elif (left.is_spread or right.is_spread) and (
        pairs := builder.hash_keys(left, right, builder.pairs(conditions, right))
    ):
        if by_left_row and (hot := _hot_keys(builder, left, [first for first, _ in pairs])):
            left = _salt(builder, left, "row_number() OVER () % {}", [a for a, _ in pairs], hot)
            right = _salt(builder, right, "unnest(range({}))", [b for _, b in pairs], hot)
            salts = Term.of(left.names[-1]), Term.of(right.names[-1])
            pairs, on = [*pairs, salts], [*on, Term.format("{} = {}", *salts)]
            note = "with its commonest keys spread over several tasks"
        left, right = builder.colocated(left, right, pairs)
    elif left.is_spread and by_left_row and builder.partitions > 1:
        left, right = builder.partitioned(left), builder.replicated(right)
    else:
        why = "for a join without a key" if builder.partitions > 1 else "since the input is small"
        left, right = builder.whole(left, why), builder.whole(right, why)
    words = Term(f"{left.name} {'ASOF ' if kind.asof else ''}{kind.word} JOIN {right.name}")
    clauses = Term.format("FROM {} ON {}", words, Term.join(" AND ", on or [Term("true")]))
    step = builder.step([left, right], items, clauses)
    step.placed, step.note = placed, note
    step.keys = left.keys if by_left_row and {*left.keys} <= {*items} else ()
    step.size = step.size if kind.word in ("INNER", "FULL") else left.size
    return step


def _hot_keys(builder: Builder, side: Relation, keys: list[Term]) -> Relation | None:
    """Returns the hashes of the keys that have over half of one task's share of a sample."""
    hashed = Term.format("hash({})", Term.join(", ", keys))
    origins = (r for r in reversed(relations.in_order(side)) if r.place is Place.MAPS)
    origin = next((r for r in origins if hashed.uses <= set(r.names)), None)
    is_large = side.size.rows >= builder.most_rows(0) * WORTH_A_SAMPLE
    if not (Rewrite.SALT in builder.rewrites and origin and is_large):
        return None
    sample = builder.whole(builder.project(origin, {"hash": hashed}), "")
    is_hot = f"count(*) > greatest(20, sum(count(*)) OVER () / {2 * builder.partitions})"
    hot = builder.select(sample, None, Term(f"GROUP BY hash QUALIFY {is_hot}"))
    found = builder.fetch(hot, 2 * builder.partitions, is_sample=True)
    return found if found and found.size.rows else None


def _salt(builder: Builder, side: Relation, how: str, keys: list[Term], hot: Relation) -> Relation:
    """Adds a last column, which `how` computes from the number of salts that the row's key has."""
    count = SALTS_PER_PARTITION * builder.partitions
    hashes = Term(f"(FROM {hot.name})", subqueries=(hot,))
    salts = Term.format(f"if(hash({{}}) IN {{}}, {count}, 1)", Term.join(", ", keys), hashes)
    salted = builder.extend(side, {builder.fresh("salt"): Term.format(how, salts)})
    salted.keys = ()  # or its rows would stay in their partitions
    return salted
