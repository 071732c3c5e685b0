"""Makes the sides of joins small before anything is shuffled, by computing the smallest first.

    FROM sales JOIN returns USING (ticket) JOIN days USING (day) WHERE year = 2026

The days of 2026 are fetched. They are few of all days, so their keys filter `sales` on its maps.
That may leave it small enough to be fetched in turn, and to filter `returns`. A side that is too
large may still have few keys, and then only those are fetched.
"""

from collections.abc import Callable

from sshmr.query.planner.builder import Builder
from sshmr.query.planner.joins.placement import JoinKind, join
from sshmr.query.planner.ordering import distinct_in_place
from sshmr.query.planner.relations import Place, Relation, Rewrite, Size
from sshmr.query.syntax import Tree, mentioned_names

SELECTIVE = 0.5  # the share of its rows that a side may have kept, if its keys are to filter
KEYS_PER_ROW = 4  # how many more keys than whole rows are worth sending

# For two sides: the equalities by which the first may filter the second.
Links = Callable[[int, int], list[Tree]]


def shrink(
    builder: Builder, given: list[Relation], links: Links, stays: int | None = None
) -> list[Relation]:
    """Returns the sides, each fetched, filtered or as it was. One that `stays` lends only keys."""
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
            columns = mentioned_names(links(number, largest))
            keys = distinct_in_place(builder, builder.keep(side, columns))
            keys.size = side.size
            most = KEYS_PER_ROW * builder.most_rows(room / KEYS_PER_ROW)
            if room > 2 * side.size.rows and (few := builder.fetch(keys, most)):
                filter_others(number, few, [largest])
    return sides
