"""Finds the place of one join.

    FROM big JOIN small ON …            ->  where big's rows are, with a copy of small
    FROM big JOIN other ON big.k = …    ->  in each partition, after both are shuffled by k
    FROM big JOIN other ON big.x < …    ->  in each partition of big, with a copy of other

A key that has a large share of the left rows would leave one task with most of the work. Its rows
get a salt, which spreads them, and its rows on the right are repeated for every salt.

    ON big.k = other.k                  ->  ON big.k = other.k AND big.salt = other.salt
"""

from collections.abc import Mapping
from typing import NamedTuple

from sshmr.query.planner.builder import Builder
from sshmr.query.planner.relations import Pairs, Place, Relation, Rewrite, Term, in_order
from sshmr.query.syntax import Tree

# Each kind of join whose result is the union of its results for any parts of the left side.
BY_LEFT_ROW = ("INNER", "LEFT", "SEMI", "ANTI")
SALTS_PER_PARTITION = 4
WORTH_A_SAMPLE = 5  # times the rows that count as few


class JoinKind(NamedTuple):
    word: str
    asof: bool = False
    merged: Mapping[str, Term] = {}  # the USING columns of a full join


def join(
    builder: Builder, kind: JoinKind, left: Relation, right: Relation, conditions: list[Tree]
) -> Relation:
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
            left, right, salts = _salted(builder, left, right, pairs, hot)
            pairs, on = [*pairs, salts], [*on, Term.format("{} = {}", *salts)]
            note = "with its commonest keys spread over several tasks"
        left, right = builder.colocated(left, right, pairs)
    elif left.is_spread and by_left_row and builder.partitions > 1:
        left, right = builder.partitioned(left), builder.replicated(right)
    else:
        why = "for a join without a key" if builder.partitions > 1 else "since the input is small"
        left, right = builder.whole(left, why), builder.whole(right, why)
    place = right.place if left.place is Place.ANYWHERE else left.place
    words = Term(f"{left.name} {'ASOF ' if kind.asof else ''}{kind.word} JOIN {right.name}")
    clauses = Term.format("FROM {} ON {}", words, Term.join(" AND ", on or [Term("true")]))
    step = builder.step([left, right], items, clauses, place)
    step.placed, step.note = placed, note
    step.keys = left.keys if by_left_row and {*left.keys} <= {*items} else ()
    step.size = step.size if kind.word in ("INNER", "FULL") else left.size
    return step


def _hash_of(keys: list[Term]) -> Term:
    return Term.format("hash({})", Term.join(", ", keys))


def _hot_keys(builder: Builder, side: Relation, keys: list[Term]) -> Relation | None:
    """Returns the hashes of the keys that have over half of one task's share of a sample."""
    hashed = _hash_of(keys)
    origins = (r for r in reversed(in_order(side)) if r.place is Place.MAPS)
    origin = next((r for r in origins if hashed.uses <= set(r.names)), None)
    is_large = side.size.rows >= builder.most_rows(0) * WORTH_A_SAMPLE
    if not (Rewrite.SALT in builder.rewrites and origin and is_large):
        return None
    sample = builder.whole(builder.project(origin, {"hash": hashed}), "")
    is_hot = f"count(*) > greatest(20, sum(count(*)) OVER () / {2 * builder.partitions})"
    hot = builder.select(sample, None, Term(f"GROUP BY hash QUALIFY {is_hot}"))
    found = builder.fetch(hot, 2 * builder.partitions, is_sample=True)
    return found if found and found.size.rows else None


def _salted(
    builder: Builder, left: Relation, right: Relation, pairs: Pairs, hot: Relation
) -> tuple[Relation, Relation, tuple[Term, Term]]:
    def salts(keys: list[Term]) -> Term:
        count = SALTS_PER_PARTITION * builder.partitions
        hashes = Term(f"(FROM {hot.name})", subqueries=(hot,))
        return Term.format(f"if({{}} IN {{}}, {count}, 1)", _hash_of(keys), hashes)

    drawn, every = builder.fresh("salt"), builder.fresh("salt")
    one = Term.format("row_number() OVER () % {}", salts([first for first, _ in pairs]))
    each = Term.format("unnest(range({}))", salts([second for _, second in pairs]))
    left, right = builder.extend(left, {drawn: one}), builder.extend(right, {every: each})
    left.keys = right.keys = ()  # or they would stay in their partitions
    return left, right, (Term.of(drawn), Term.of(every))
