"""`--explain`: a query's tables and stages, with what each stage ships."""

import re
from collections.abc import Iterator, Sequence

from sshmr.job.plan import Plan, PlannedFile
from sshmr.query.tables.base import InputTable
from sshmr.wording import counted, size
from sshmr.worker.sql.model import Query, Statement

_NEEDLESS_QUOTES = re.compile(r"""('[^']*')|"([a-z_][a-z0-9_]*)"(?!")""")


def explain(
    tables: Sequence[tuple[InputTable, Sequence[PlannedFile]]], plan: Plan
) -> Iterator[str]:
    query = plan.settings
    assert query
    for table, files in tables:
        total = size(sum(file.first["size"] for file in files))
        yield f"{table.name} = {table.label}: {counted(len(files), 'file')}, {total}"
        yield f"  reads {', '.join(map(' '.join, table.ever_used.items())) or 'no column'}"
    if plan.pruned_files:
        yield f"{counted(plan.pruned_files, 'file')} left out, whose paths fail the conditions"
    maps = f"map: {counted(len(plan.maps), 'task')}, where the files are"
    if "threads" in query:
        maps = f"map: one DuckDB on {counted(query['threads'], 'slot')}, since one host has all"
    yield from describe_stages(query, maps)


def describe_stages(query: Query, maps: str) -> Iterator[str]:
    for name, small in query["broadcast"].items():
        yield f"{name} = {small['note']}, sent to every host"
    for number, stage in enumerate(stages := query["stages"]):
        yield f"reduce {number}: {counted(stage['partitions'], 'partition')}" if number else maps
        for statement in stage["statements"]:
            for name, sql in statement["steps"]:
                yield f"  {name} = {_plain(sql)}"
                yield from (f"    {note}" for note in [statement["notes"].get(name)] if note)
            partitions = stages[number + 1]["partitions"] if statement["shuffle"] else 0
            yield f"  {_destination(statement, partitions)}"
        if stage["carried"]:
            yield f"  passes on {', '.join(stage['carried'])}"


def _destination(statement: Statement, partitions: int) -> str:
    columns = ", ".join(statement["columns"]) or "rows without columns"
    if not (shuffle := statement["shuffle"]):
        return f"writes the result: {columns}"
    note, keys = statement["notes"].get(shuffle, ""), _plain(", ".join(statement["keys"]))
    where = f"gathered in one task {note}"
    if keys or statement["copies"] > 1:
        where = f"{note or f'shuffled by {keys}'} into {partitions} partitions"
    return f"ships {columns} as {shuffle}, {where}"


def _plain(sql: str) -> str:
    return _NEEDLESS_QUOTES.sub(lambda match: match[1] or match[2], sql)
