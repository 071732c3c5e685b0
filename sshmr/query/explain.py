"""`--explain`: a query's tables and stages, with what each stage ships."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from sshmr.job.plan import Plan, PlannedFile
from sshmr.query.tables.base import InputTable
from sshmr.wording import counted, size
from sshmr.worker.sql.model import Statement

_NEEDLESS_QUOTES = re.compile(r"""('[^']*')|"([a-z_][a-z0-9_]*)"(?!")""")


def explain(
    tables: Sequence[tuple[InputTable, Sequence[PlannedFile]]], plan: Plan
) -> Iterator[str]:
    query = plan.settings
    assert query
    for table, files in tables:
        total = size(sum(file.first["size"] for file in files))
        yield f"{table.name} = {table.label}: {counted(len(files), 'file')}, {total}"
        yield f"  reads {', '.join(map(' '.join, table.used)) or 'no column'}"
        if table.name in query["broadcast"]:
            yield "  is small, and is sent to every host"
    stages = query["stages"]
    for number, stage in enumerate(stages):
        if number:
            yield f"reduce {number}: {counted(stage['partitions'], 'partition')}"
        else:
            yield f"map: {counted(len(plan.maps), 'task')}, where the files are"
        for statement in stage["statements"]:
            yield from (f"  {name} = {_plain(sql)}" for name, sql in statement["steps"])
            partitions = stages[number + 1]["partitions"] if statement["shuffle"] else 0
            yield f"  {_destination(statement, partitions)}"
        if stage["carried"]:
            yield f"  passes on {', '.join(stage['carried'])}"


def _destination(statement: Statement, partitions: int) -> str:
    columns = ", ".join(statement["columns"]) or "rows without columns"
    if not statement["shuffle"]:
        return f"writes the result: {columns}"
    where = "gathered in one task"
    if statement["keys"]:
        where = f"shuffled by {_plain(', '.join(statement['keys']))} into {partitions} partitions"
    return f"ships {columns} as {statement['shuffle']}, {where}"


def _plain(sql: str) -> str:
    return _NEEDLESS_QUOTES.sub(lambda match: match[1] or match[2], sql)
