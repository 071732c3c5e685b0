"""Finds the files whose paths alone fail a query's conditions, so that they need not be read.

    FROM 'logs/*/*.csv' WHERE day = '2026-01-31'   ->   only the files in day=2026-01-31/

The conditions are tested on a table with one row for each file, as far up the plan as each step
works row by row. A file is needed if its row reaches any other step.
"""

from collections.abc import Sequence
from contextlib import suppress

from sshmr.query.binder import Rejected
from sshmr.query.planner.builder import Builder
from sshmr.query.planner.relations import Cte, Relation, Term, in_order, select_sql
from sshmr.query.tables.base import InputTable
from sshmr.worker.sql.quoting import literal

Places = Sequence[tuple[str, str | None]]  # each file's path and host


def needed_files(builder: Builder, root: Relation, table: InputTable, places: Places) -> set[int]:
    """Returns the numbers of the table's files whose rows can reach the plan's `root`."""
    paths, hosts = (
        ", ".join("NULL" if text is None else literal(text) for text in texts)
        for texts in zip(*places, strict=True)
    )
    rows = f"unnest([{paths}]) AS path, unnest([{hosts}]::VARCHAR[]) AS host"
    listing = Term(f"FROM (SELECT {rows}, unnest(range({len(places)})) AS _number)")
    number = {"_number": Term.of("_number")}
    items = {column: Term(sql) for column, sql in table.per_file.items()} | number
    views, ends = {builder.relations[table.name]: (select_sql(items, listing), set(items))}, [root]
    for relation in in_order(root):
        reads = relation.reads
        if isinstance(relation, Cte) and relation.conditions is not None and reads[0] in views:
            sql, known = views[reads.pop(0)]
            others = set(relation.inputs[0].names) - known
            tests = [c for c in relation.conditions if not (c.uses & others or c.subqueries)]
            where = Term.join(" AND ", tests).sql or "true"
            items = {n: t for n, t in (relation.items or {}).items() if t.column in known} | number
            views[relation] = select_sql(items, Term(f"FROM ({sql}) WHERE {where}")), set(items)
        ends += reads
    if reached := [f"SELECT _number FROM ({views[end][0]})" for end in ends if end in views]:
        with suppress(Rejected):  # the job will say why
            return {row["_number"] for row in builder.binder.rows(" UNION ".join(reached))}
    return set(range(len(places)))
